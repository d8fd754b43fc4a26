"""Token vectors from which tokens occur together, for the embedding to start from.

Gradient descent meets a rare token only now and then, so most of a short run goes to learning which tokens are alike.
Counting finds that in seconds: take each token's positive pointwise mutual information with the tokens one and two
places to either side, and keep that matrix's strongest directions.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from permlm.pretraining.stream import Stream

_MOST_TOKENS, _BLOCKS = 4_000_000, 256  # of a longer text, so many are counted, in blocks at even distances
_DISTANCES = (1, 2)
_ITERATIONS = 3


def token_vectors(stream: Stream, vocab_size: int, width: int) -> Tensor:
    """[V, D], centred and of about unit length. `torch.manual_seed` governs their orientation."""
    rows, columns, values = _mutual_information(stream.sample(_MOST_TOKENS, _BLOCKS), vocab_size)
    matrix = _Sparse(rows, columns, values, vocab_size)
    transposed = _Sparse(columns, rows, values, 2 * len(_DISTANCES) * vocab_size)

    # Subspace iteration. Unlike single singular vectors, what it gives does not jump with the last bit of a sum.
    rank = min(width, vocab_size)
    basis_VK = torch.randn(vocab_size, rank)
    for _ in range(_ITERATIONS):
        basis_VK = torch.linalg.qr(matrix.times(transposed.times(basis_VK)).double())[0].float()
    contexts_CK = transposed.times(basis_VK).double()
    squares_K, axes_KK = torch.linalg.eigh(contexts_CK.T @ contexts_CK)
    strengths_K = squares_K.where(squares_K > 1e-8 * squares_K[-1], 0) ** 0.5  # the singular values
    turn_KD = torch.linalg.qr(torch.randn(width, rank))[0].T
    vectors_VD = basis_VK @ (axes_KK * strengths_K @ axes_KK.T).float() @ turn_KD

    occurs_V1 = torch.from_numpy(np.bincount(rows, minlength=vocab_size) > 0)[:, None]
    vectors_VD = F.normalize(vectors_VD, eps=1e-3) * occurs_V1
    return (vectors_VD - vectors_VD.sum(0) / occurs_V1.sum().clamp(min=1)) * occurs_V1


def _mutual_information(tokens: np.ndarray, vocab_size: int) -> tuple[np.ndarray, ...]:
    """The rows, columns and values of the positive entries. Each side and distance has a block of columns."""
    counts = np.bincount(tokens, minlength=vocab_size)
    chance = counts**0.75 / np.sum(counts**0.75)  # flattened, or a rare neighbour would count for too much
    entries: list[tuple[np.ndarray, ...]] = []
    for distance in _DISTANCES:
        pairs, together = np.unique(tokens[:-distance] * vocab_size + tokens[distance:], return_counts=True)
        left, right = np.divmod(pairs, vocab_size)
        for token, neighbour in ((left, right), (right, left)):
            values = np.log(together / counts[token] / chance[neighbour]) / distance**0.5
            kept, block = values > 0, len(entries) * vocab_size
            entries.append((token[kept].astype(np.int32), (block + neighbour[kept]).astype(np.int32), values[kept]))
    return tuple(np.concatenate(part) for part in zip(*entries, strict=True))


class _Sparse:
    def __init__(self, rows: np.ndarray, columns: np.ndarray, values: np.ndarray, n_rows: int) -> None:
        order, sizes = torch.from_numpy(rows).argsort(stable=True), np.bincount(rows, minlength=n_rows)
        self.columns, self.values = torch.from_numpy(columns)[order], torch.from_numpy(values).float()[order]
        self.starts = torch.from_numpy(sizes.cumsum() - sizes).int()

    def times(self, dense: Tensor) -> Tensor:
        return F.embedding_bag(
            self.columns, dense.contiguous(), self.starts, mode="sum", per_sample_weights=self.values
        )
