"""One file for each way in which people lay out their data."""
