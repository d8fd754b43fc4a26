"""From a token store to batches, and the run that learns from them."""
