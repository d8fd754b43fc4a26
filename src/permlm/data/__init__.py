"""The one reader: a user's file, or rows in memory, become records."""
