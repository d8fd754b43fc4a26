"""Using a model on text: score, fill, generate and embed."""
