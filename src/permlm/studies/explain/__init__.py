"""`permlm explain`: an order and its masks, and what a model does with them."""
