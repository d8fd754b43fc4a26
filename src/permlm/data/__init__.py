"""Users' files: decoding, corpora, tables and rows."""
