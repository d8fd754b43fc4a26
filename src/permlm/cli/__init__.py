"""Flags in, results out. torch is imported late, so that help is instant."""
