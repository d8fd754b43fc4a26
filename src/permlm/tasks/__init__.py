"""Fine-tuning. A file `name.py` here, with a subclass `Name` of `Task`, is `--task name`."""
