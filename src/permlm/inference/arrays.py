"""Embeddings written to .npy files as they are made, in constant memory."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
from numpy.lib.format import write_array_header_1_0

from permlm.inference.embed import Pooling, embed, embed_tokens
from permlm.runtime.batching import in_blocks
from permlm.runtime.model import Model
from permlm.storage import require_unused, staged

_BLOCK_TEXTS = 256


def write_embeddings(model: Model, texts: Iterable[str], path: Path, pooling: Pooling | None) -> int:
    """One vector a text; without pooling one a token, with their offsets in a second file. Gives their number."""
    n_texts = n_vectors = 0
    with ExitStack() as stack:
        add_vectors = stack.enter_context(_growing(path, "<f4", model.network.config.width))
        if pooling is None:
            add_offsets = stack.enter_context(_growing(path.with_suffix(".offsets.npy"), "<i8", 3))
        for block in in_blocks(texts, _BLOCK_TEXTS):
            if pooling is None:
                tokens = embed_tokens(model, block)
                add_offsets(tokens.offsets + np.array([n_texts, 0, 0]))
            add_vectors(vectors := tokens.vectors if pooling is None else embed(model, block, pooling))
            n_texts, n_vectors = n_texts + len(block), n_vectors + len(vectors)
    return n_vectors


@contextmanager
def _growing(path: Path, dtype: str, width: int) -> Iterator[Callable[[np.ndarray], object]]:
    require_unused(path)
    with staged(path) as draft, draft.open("wb") as file:
        # The header is padded for a first dimension of any size, so it can be written again at the end.
        header = {"descr": dtype, "fortran_order": False, "shape": (0, width)}
        write_array_header_1_0(file, header)
        start = file.tell()
        yield lambda rows: file.write(rows.astype(dtype).tobytes())
        n_rows = (file.tell() - start) // (width * np.dtype(dtype).itemsize)
        file.seek(0)
        write_array_header_1_0(file, header | {"shape": (n_rows, width)})
