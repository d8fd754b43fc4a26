"""The counted token vectors that a new embedding starts from."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import close

from permlm.pretraining import cooccurrence
from permlm.pretraining.stream import Stream


def three_classes(length=6000):
    """Tokens 1-4, 5-8 and 9-12 take turns. Tokens 0 and 13 never occur."""
    return 1 + 4 * (np.arange(length) % 3) + np.random.default_rng(0).integers(4, size=length)


def test_at_full_rank_the_vectors_have_the_angles_of_the_plain_matrix(monkeypatch):
    monkeypatch.setattr(cooccurrence, "_BLOCKS", 1)
    tokens = np.random.default_rng(0).zipf(1.5, 300) % 9
    ring, blocks = np.append(tokens, tokens[0]), []
    counts = np.bincount(ring)
    for distance in (1, 2):
        together = np.zeros((9, 9))
        np.add.at(together, (ring[:-distance], ring[distance:]), 1)
        for side in (together, together.T):
            ratio = side / counts[:, None] / (counts**0.75 / np.sum(counts**0.75))
            blocks.append(np.log(ratio.clip(min=1)) / distance**0.5)
    plain = F.normalize(torch.from_numpy(np.hstack(blocks)))
    plain, vectors = plain - plain.mean(0), cooccurrence.token_vectors(Stream(tokens), 9, 12)
    close(vectors @ vectors.T, plain @ plain.T, 1e-4)


@pytest.mark.parametrize("width", [4, 32])
def test_tokens_with_the_same_neighbours_start_alike(width):
    torch.manual_seed(0)
    vectors, classes = cooccurrence.token_vectors(Stream(three_classes()), 14, width), torch.arange(12) // 4
    assert torch.equal(vectors[1:13] @ vectors[1:13].T > 0.2, classes[:, None] == classes)
    assert not vectors[[0, 13]].any()


def test_a_text_of_one_token_gives_no_vectors_and_no_nan():
    assert not cooccurrence.token_vectors(Stream(np.full(500, 3)), 5, 8).any()
