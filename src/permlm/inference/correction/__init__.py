"""Spelling correction: propose edits, and keep those under which the text is much likelier."""
