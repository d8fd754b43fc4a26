"""Ways to make a pretrained network start out well as a permutation model."""

from dataclasses import replace

import torch
from torch import Tensor

from permlm.model.batch import Batch
from permlm.model.layout import AttentionLayout
from permlm.model.ranks import TokenIndex, distances, visible


def with_placeholders(batch: Batch, mask_id: int) -> Batch:
    """For a masked model: give each hidden token a mask token of rank 0 at its position, as MPNet does.

    The first target is then predicted exactly as the masked model would predict it. Only gaps with context after them
    get placeholders. In open-ended text they would tell its length, so a prefix's score would depend on what follows.
    """
    batch = batch.standardised()
    index = batch.index()
    real_BT = torch.ones_like(index.ranks, dtype=torch.bool) if batch.real is None else batch.real
    last_known_B1 = index.positions.masked_fill(index.ranks != 0, -1).amax(1, keepdim=True)
    in_gap_BT = real_BT & (index.ranks > 0) & (index.positions < last_known_B1)
    if not (most := int(in_gap_BT.sum(1).max())):
        return batch
    chosen_BP = in_gap_BT.long().argsort(dim=1, descending=True, stable=True)[:, :most]
    whole = index.then(replace(index.take(chosen_BP), ranks=torch.zeros_like(chosen_BP)))
    tokens_BT = torch.cat([batch.tokens, torch.full_like(chosen_BP, mask_id)], 1)
    real_BT = torch.cat([real_BT, in_gap_BT.gather(1, chosen_BP)], 1)
    return Batch(tokens_BT, whole.ranks, batch.targets, whole.positions, whole.segments, real_BT)


def left_neighbours(query: TokenIndex, keys: TokenIndex, tokens_BK: Tensor) -> tuple[TokenIndex, Tensor, Tensor]:
    """For a decoder: each query moved one position left, whether it may see a token there, and that token.

    Starting as that token, it repeats the decoder's own state there, so from left to right the two are equal.
    """
    query = replace(query, positions=query.positions - 1)
    is_left_BPK = visible(query, keys, window=0)
    return query, is_left_BPK.any(2), tokens_BK.gather(1, is_left_BPK.byte().argmax(2))


def gate_scores(gate_N: Tensor, layout: AttentionLayout) -> Tensor:
    """[B, N, Q, K]: each head's gate at the keys on a query's right, which a decoder has never seen."""
    return gate_N[:, None, None] * (distances(layout.queries, layout.keys) < 0)[:, None]
