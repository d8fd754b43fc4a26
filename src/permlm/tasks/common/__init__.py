"""What the tasks share: the `Task` that each one extends, and the fine-tuning run."""
