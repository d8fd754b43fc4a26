"""`permlm compare`: the three objectives, trained alike and scored on common ground."""
