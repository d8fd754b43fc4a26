"""Relative attention, for both streams at once.

    score[i, j] = ((q_i + u)·k_j + (q_i + v)·(R_{i−j} W_r) + (q_i + s)·S_{same segment or not}) / √H

With absolute positions only q_i·k_j is left.
"""

from typing import Literal

import torch
from torch import Tensor, nn

from permlm.model import native
from permlm.model.cache import LayerCache, appended
from permlm.model.config import NetworkConfig
from permlm.model.dense import Dense
from permlm.model.dropout import dropout
from permlm.model.fused import attend_fused
from permlm.model.positions import sinusoid_index
from permlm.model.sight import Sight, Terms
from permlm.model.tiled import attend_tiled

Kernel = Literal["plain", "tiled", "fused"] | None  # None takes the fastest that can do the work


def relative_scores(terms: Terms, sight: Sight) -> Tensor:
    """All of the score but its content term, with hidden keys pushed far down."""
    scores_BNQK = torch.zeros_like(sight.visible_BQK[:, None], dtype=terms.value.dtype)
    if terms.position_query is not None and terms.distance_key is not None:
        position_BNQR = terms.position_query @ terms.distance_key.mT
        index_BNQK = sinusoid_index(sight.distance_BQK, sight.reach)[:, None].expand(-1, sight.n_heads, -1, -1)
        scores_BNQK = position_BNQR.gather(3, index_BNQK)
    if terms.segment_score is not None and sight.other_segment_BQK is not None:
        scores_BNQK = scores_BNQK + terms.segment_score[..., None] * sight.other_segment_BQK[:, None]
    # Finite, so that a query with nothing to see gives no NaN before its result is zeroed.
    return scores_BNQK.masked_fill(~sight.visible_BQK[:, None], torch.finfo(scores_BNQK.dtype).min / 2)


def attend_plain(terms: Terms, sight: Sight, rate: float) -> Tensor:
    """The formula as it is written. The other kernels are tested against this one."""
    scores_BNQK = terms.content_query @ terms.key.mT + relative_scores(terms, sight)
    return dropout(scores_BNQK.softmax(-1), rate) @ terms.value


KERNELS = {"plain": attend_plain, "tiled": attend_tiled, "fused": attend_fused}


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
        self.config = config
        inner, with_bias = config.n_heads * config.head_width, not config.relative
        self.query = Dense(config.width, inner, bias=with_bias)
        self.key = Dense(config.width, inner, bias=with_bias)
        self.value = Dense(config.width, inner, bias=with_bias)
        self.output = Dense(inner, config.width, bias=with_bias)
        if config.relative:
            self.distance = Dense(config.width, inner, bias=False)  # W_r
            self.biases = shared_biases or QueryBiases(config)
            self.segment_keys = nn.Parameter(torch.empty(2, config.n_heads, config.head_width))  # same, other

    def _heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.config.n_heads, self.config.head_width)).transpose(-3, -2)

    def distance_keys(self, sinusoids_RD: Tensor) -> Tensor:
        return self._heads(self.distance(sinusoids_RD)).contiguous()

    def queries(self, x_BQD: Tensor) -> Tensor:
        return self._heads(self.query(x_BQD))

    def remember(self, content_BTD: Tensor, past: LayerCache) -> LayerCache:
        """Add keys and values. They come from the content stream alone: nothing ever attends to the query stream."""
        key_BNKH, value_BNKH = self._heads(self.key(content_BTD)), self._heads(self.value(content_BTD))
        if past.key is not None and past.value is not None:
            key_BNKH, value_BNKH = appended(past.key, key_BNKH), appended(past.value, value_BNKH)
        return LayerCache(key_BNKH, value_BNKH, past.distance_key)

    def terms(self, query_BNQH: Tensor, seen: LayerCache, with_segments: bool) -> Terms:
        assert seen.key is not None and seen.value is not None
        scale, query_BNQH = self.config.head_width**-0.5, query_BNQH.contiguous()
        if not self.config.relative:
            return Terms(query_BNQH * scale, seen.key, seen.value)

        def asking(bias_NH: Tensor) -> Tensor:
            """(q + bias) / √H, in one pass."""
            return torch.add((bias_NH * scale).to(query_BNQH.dtype)[:, None], query_BNQH, alpha=scale)

        terms = Terms(
            asking(self.biases.content), seen.key, seen.value, asking(self.biases.position), seen.distance_key
        )
        if not with_segments:
            return terms
        # Softmax ignores what all keys share, so only the difference of the two segment keys counts.
        difference_NH1 = (self.segment_keys[1] - self.segment_keys[0])[:, :, None]
        return terms._replace(segment_score=(asking(self.biases.segment) @ difference_NH1)[..., 0])

    def _learned(self) -> list[Tensor]:
        if not self.config.relative:
            return []
        return [self.biases.content, self.biases.position, self.biases.segment, self.segment_keys]

    def forward(self, x_BQD: Tensor, seen: LayerCache, sight: Sight, kernel: Kernel, rate: float) -> Tensor:
        query_BNQH = self.queries(x_BQD)
        operands = [query_BNQH, *(part for part in seen if part is not None), *self._learned()]
        if kernel is None and native.can_attend(operands, sight):
            result_BNQH = native.attend(operands, sight, rate)
        else:
            attend = KERNELS[kernel or ("tiled" if x_BQD.is_cpu else "fused")]
            result_BNQH = attend(self.terms(query_BNQH, seen, sight.other_segment_BQK is not None), sight, rate)
        result_BQD = result_BNQH.transpose(1, 2).flatten(2)
        if sight.sees_any_BQ1 is not None:
            # A query with nothing to see has averaged over hidden keys, its own token among them.
            result_BQD = result_BQD * sight.sees_any_BQ1
        return self.output(result_BQD)
