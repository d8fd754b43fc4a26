"""Filling gaps, together and in any order. Start with `filler.py`."""
