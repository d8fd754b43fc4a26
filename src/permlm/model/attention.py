"""Attention, for both streams at once, and the positions that enter it.

    score[i, j] = ((q_i + u)·k_j + (q_i + v)·(R_{i−j} W_r) + (q_i + s)·S_{same segment or not}) / √H

Without relative positions, the score is q_i·k_j / √H alone.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn

from permlm.model.cache import KeyValues
from permlm.model.config import NetworkConfig, make_norm
from permlm.model.ranks import TokenIndex, distances, visible
from permlm.model.rotary import rotate, rotation


@dataclass(frozen=True, eq=False)
class AttentionLayout:
    """The ranks and positions of the queries and keys. It is worked out once, and layers of one kind share it."""

    queries: TokenIndex
    keys: TokenIndex
    max_distance: int
    n_content: int  # the first n_content queries are the content stream's, and the rest the query stream's
    need_weights: bool = False
    window: int | None = None  # the longest distance that is seen
    query_rotation: Tensor | None = None
    key_rotation: Tensor | None = None  # of the new keys only: those in a cache are already rotated

    def visible(self) -> Tensor:
        """[B, 1, Q, K]."""
        return visible(self.queries, self.keys, self.window)[:, None]

    def for_layers(self, config: NetworkConfig) -> list[Self]:
        """A layout for each layer. Local layers get their window, and their own rotary base."""
        far = near = self._rotated(config, config.rotary_base)
        if config.local_layers:
            near = replace(
                self._rotated(config, config.local_rotary_base or config.rotary_base), window=config.local_window
            )
        return [near if number in config.local_layers else far for number in range(config.n_layers)]

    def _rotated(self, config: NetworkConfig, base: float) -> Self:
        if config.positions != "rotary":
            return self
        turns = rotation(self.queries.positions, config.head_width, base, config.rotary_scaling)
        return replace(self, query_rotation=turns, key_rotation=turns[..., : self.n_content, :])

    def without_content(self) -> Self:
        """For the query stream alone."""
        turns = None if self.query_rotation is None else self.query_rotation[..., self.n_content :, :]
        return replace(self, queries=self.queries[:, self.n_content :], n_content=0, query_rotation=turns)


class QueryBiases(nn.Module):
    """u, v and s: what every query asks of content, of distance and of segment, whatever its own token is."""

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.content = nn.Parameter(torch.empty(config.n_heads, config.head_width))
        self.position = nn.Parameter(torch.empty(config.n_heads, config.head_width))
        self.segment = nn.Parameter(torch.empty(config.n_heads, config.head_width))


class Attention(nn.Module):
    def __init__(self, config: NetworkConfig, shared_biases: QueryBiases | None) -> None:
        super().__init__()
        self.config, inner = config, config.n_heads * config.head_width
        shared = (config.n_key_heads or config.n_heads) * config.head_width
        self.query = nn.Linear(config.width, inner, bias=config.attention_bias)
        self.key = nn.Linear(config.width, shared, bias=config.attention_bias)
        self.value = nn.Linear(config.width, shared, bias=config.attention_bias)
        self.output = nn.Linear(inner, config.width, bias=config.attention_output_bias)
        self.query_norm = make_norm(config, config.head_width) if config.query_key_norm else None
        self.key_norm = make_norm(config, config.head_width) if config.query_key_norm else None
        self.right_gate = nn.Parameter(torch.empty(config.n_heads)) if config.right_gate else None
        self.dropout = nn.Dropout(config.dropout)
        if config.relative:
            self.distance = nn.Linear(config.width, inner, bias=False)  # W_r
            self.biases = shared_biases or QueryBiases(config)
            self.segment_keys = nn.Parameter(torch.empty(2, config.n_heads, config.head_width))  # S: same, other

    def forward(
        self, x_BQD: Tensor, content_BTD: Tensor, past: KeyValues, layout: AttentionLayout
    ) -> tuple[Tensor, Tensor | None]:
        result_BNQH, weights_BNQK = self.attend(*self.project(x_BQD, content_BTD, past, layout), layout)
        return self.output(result_BNQH.transpose(1, 2).flatten(2)), weights_BNQK

    def project(
        self, x_BQD: Tensor, content_BTD: Tensor, past: KeyValues, layout: AttentionLayout
    ) -> tuple[Tensor, KeyValues]:
        key_BNTH, value_BNTH = self.keys_and_values(content_BTD)
        seen = past.append_keys(rotate(key_BNTH, layout.key_rotation), value_BNTH)
        query_BNQH = rotate(self.heads(self.query(x_BQD), self.query_norm), layout.query_rotation)
        return query_BNQH, seen.for_heads(self.config.n_heads)

    def keys_and_values(self, content_BTD: Tensor) -> tuple[Tensor, Tensor]:
        """They come from the content stream alone: nothing ever attends to the query stream."""
        return self.heads(self.key(content_BTD), self.key_norm), self.heads(self.value(content_BTD))

    def heads(self, x: Tensor, norm: nn.Module | None = None) -> Tensor:
        x = x.view(*x.shape[:-1], x.shape[-1] // self.config.head_width, self.config.head_width).transpose(-3, -2)
        return x if norm is None else norm(x)

    def attend(self, query_BNQH: Tensor, seen: KeyValues, layout: AttentionLayout) -> tuple[Tensor, Tensor | None]:
        scores_BNQK = self.scores(query_BNQH, seen, layout) * self.config.head_width**-0.5
        scores_BNQK = scores_BNQK if self.right_gate is None else scores_BNQK + gate_scores(self.right_gate, layout)
        visible_B1QK = layout.visible()
        weights_BNQK = scores_BNQK.masked_fill(~visible_B1QK, torch.finfo(scores_BNQK.dtype).min).softmax(-1)
        # If a query may see no key, softmax spreads its weight over all of them, its own token included. Zero those.
        weights_BNQK = weights_BNQK * visible_B1QK
        return self.dropout(weights_BNQK) @ seen.value, weights_BNQK

    def scores(self, query_BNQH: Tensor, seen: KeyValues, layout: AttentionLayout) -> Tensor:
        if seen.distance_key is None:
            return query_BNQH @ seen.key.mT
        queries, keys, biases = layout.queries, layout.keys, self.biases
        content_BNQK = (query_BNQH + biases.content[:, None]) @ seen.key.mT
        position_BNQR = (query_BNQH + biases.position[:, None]) @ seen.distance_key.mT
        index_B1QK = sinusoid_index(distances(queries, keys), layout.max_distance)[:, None]
        scores_BNQK = content_BNQK + position_BNQR.gather(3, index_B1QK.expand_as(content_BNQK))
        if queries.segments is None or keys.segments is None:
            return scores_BNQK
        segment_BNQ2 = (query_BNQH + biases.segment[:, None]) @ self.segment_keys.permute(1, 2, 0)
        same_B1QK = queries.segments[:, None, :, None] == keys.segments[:, None, None, :]
        return scores_BNQK + torch.where(same_B1QK, segment_BNQ2[..., :1], segment_BNQ2[..., 1:])


def sinusoids(max_distance: int, width: int, device: torch.device) -> Tensor:
    """Relative positions: R for the distances +max_distance, …, 0, …, -max_distance."""
    distances_R = (max_distance - torch.arange(2 * max_distance + 1, device=device)).float()
    frequencies = 1 / 10_000 ** (torch.arange(0, width, 2, device=device).float() / width)
    angles = distances_R[:, None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], dim=1)


def sinusoid_index(distance: Tensor, max_distance: int) -> Tensor:
    """The row of R for each distance. A longer one counts as the longest, which is all that `clamp_len` does."""
    return max_distance - distance.clamp(-max_distance, max_distance)


def gate_scores(gate_N: Tensor, layout: AttentionLayout) -> Tensor:
    """[B, N, Q, K]: a learned score for the keys on a query's right, which a decoder never saw in its pretraining."""
    return gate_N[:, None, None] * (distances(layout.queries, layout.keys) < 0)[:, None]
