"""Proofreading: a language proposes edits, and one search weighs them. Start with `corrector.py`."""
