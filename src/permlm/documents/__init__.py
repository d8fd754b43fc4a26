"""Proofreading whole documents: finding the prose in a file, and putting the edits back into it."""
