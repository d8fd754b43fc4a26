"""A model that is ready to run: network, tokenizer and head, with its device, precision and batching."""

from permlm.engine.determinism import settle_vector_maths

settle_vector_maths()
