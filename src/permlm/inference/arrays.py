"""Embeddings written to .npy files as they are made, in constant memory."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
from numpy.lib.format import write_array_header_1_0

from permlm.engine.batching import in_blocks
from permlm.inference.embed import Embedder
from permlm.storage import new_output, require_unused_file, staged

_BLOCK_TEXTS = 256


def write_embeddings(embedder: Embedder, texts: Iterable[str], path: Path, per_token: bool) -> int:
    """One vector a text; or one a token, with their offsets in a second file. Gives their number."""
    require_unused_file(path)
    width, n_texts, n_vectors = embedder.engine.abilities.width if per_token else embedder.width, 0, 0
    with ExitStack() as stack:
        # The vectors get their name last, so offsets without them are what an unfinished command left.
        add_vectors = stack.enter_context(_growing(stack.enter_context(new_output(path)), "<f4", width))
        if per_token:
            if not _holds_offsets(offsets := path.with_suffix(".offsets.npy")):
                require_unused_file(offsets)
            add_offsets = stack.enter_context(_growing(stack.enter_context(staged(offsets)), "<i8", 3))
        for block in in_blocks(texts, _BLOCK_TEXTS):
            if per_token:
                tokens = embedder.tokens(block)
                add_offsets(tokens.offsets + np.array([n_texts, 0, 0]))
            add_vectors(vectors := tokens.vectors if per_token else embedder.texts(block))
            n_texts, n_vectors = n_texts + len(block), n_vectors + len(vectors)
    return n_vectors


def _holds_offsets(path: Path) -> bool:
    try:
        array = np.lib.format.open_memmap(path, "r")
    except (OSError, ValueError):
        return False
    return array.dtype == "<i8" and array.shape[1:] == (3,)


@contextmanager
def _growing(path: Path, dtype: str, width: int) -> Iterator[Callable[[np.ndarray], object]]:
    with path.open("wb") as file:
        # The header is padded for a first dimension of any size, so it can be written again at the end.
        header = {"descr": dtype, "fortran_order": False, "shape": (0, width)}
        write_array_header_1_0(file, header)
        start = file.tell()
        yield lambda rows: file.write(rows.astype(dtype).tobytes())
        n_rows = (file.tell() - start) // (width * np.dtype(dtype).itemsize)
        file.seek(0)
        write_array_header_1_0(file, header | {"shape": (n_rows, width)})
