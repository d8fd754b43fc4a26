"""A model that is ready to answer. Jobs send requests to its `Engine`, which alone runs the network for them."""

from permlm.engine.determinism import settle_vector_maths

settle_vector_maths()
