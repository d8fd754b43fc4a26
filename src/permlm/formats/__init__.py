"""Models on disk: our own folder, and one file for each foreign format."""
