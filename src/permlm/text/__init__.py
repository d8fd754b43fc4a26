"""From text to token ids: tokenizers, and the token store."""
