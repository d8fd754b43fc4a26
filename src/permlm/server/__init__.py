"""`permlm serve`: HTTP in, results out. A request passes `guard`, then a protocol's route, and then `scheduler`."""
