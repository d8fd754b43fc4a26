"""The inputs of the attention kernels, and the helpers that they share."""

from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from permlm.model.attention import Attention, AttentionLayout
from permlm.model.cache import KeyValues
from permlm.model.ranks import TokenIndex

T = TypeVar("T")


class Terms(NamedTuple):
    """The operands of one attention. The three kinds of query are already divided by √H."""

    content_query: Tensor  # [B, N, Q, H]: q + u
    key: Tensor  # [B, N, K, H]
    value: Tensor  # [B, N, K, H]
    position_query: Tensor | None = None  # [B, N, Q, H]: q + v
    distance_key: Tensor | None = None  # [N, R, H]: R W_r
    segment_score: Tensor | None = None  # [B, N, Q]: what a key gains by lying in another segment


def terms_of(attention: Attention, query_BNQH: Tensor, seen: KeyValues, layout: AttentionLayout) -> Terms:
    scale, query_BNQH = attention.config.head_width**-0.5, query_BNQH.contiguous()
    if seen.distance_key is None:
        return Terms(query_BNQH * scale, seen.key, seen.value)

    def biased(bias_NH: Tensor) -> Tensor:
        """(q + bias) / √H, in one pass."""
        return torch.add((bias_NH * scale).to(query_BNQH.dtype).unsqueeze(1), query_BNQH, alpha=scale)

    biases = attention.biases
    terms = Terms(biased(biases.content), seen.key, seen.value, biased(biases.position), seen.distance_key)
    if layout.queries.segments is None:
        return terms
    # Softmax ignores what all keys share, so only the difference of the two segment keys counts.
    difference_NH1 = (attention.segment_keys[1] - attention.segment_keys[0])[:, :, None]
    return terms._replace(segment_score=(biased(biases.segment) @ difference_NH1)[..., 0])


def operands_of(attention: Attention, seen: KeyValues) -> list[Tensor]:
    """Keys and values; with relative positions also R W_r, u, v, s and the segment keys."""
    if seen.distance_key is None:
        return [seen.key, seen.value]
    learned = attention.biases.content, attention.biases.position, attention.biases.segment, attention.segment_keys
    return [seen.key, seen.value, seen.distance_key, *learned]


def new_heads(like_BNTH: Tensor) -> Tensor:
    """An empty [B, N, T, H] that is stored as [B, T, N, H], so that the projections can use it without a copy."""
    rows, heads, n_tokens, width = like_BNTH.shape
    return like_BNTH.new_empty(rows, n_tokens, heads, width).transpose(1, 2)


def other_segment(queries: TokenIndex, keys: TokenIndex) -> Tensor | None:
    """[B, 1, Q, K]: whether a key lies in another segment than its query."""
    if queries.segments is None or keys.segments is None:
        return None
    return queries.segments[:, None, :, None] != keys.segments[:, None, None, :]


def once_per_layout(derive: Callable[..., T]) -> Callable[..., T]:
    """Cache a function's result for as long as its layout lives, so that all layers share it."""
    derived: WeakKeyDictionary[AttentionLayout, T] = WeakKeyDictionary()

    @wraps(derive)
    def shared(layout: AttentionLayout, *same_in_all_layers: Any) -> T:
        if torch.compiler.is_compiling():  # the compiler fuses it into the work that reads it
            return derive(layout, *same_in_all_layers)
        if layout not in derived:
            derived[layout] = derive(layout, *same_in_all_layers)
        return derived[layout]

    return shared
