"""Attention with relative positions, in Triton. The weights exist only a tile at a time, as in FlashAttention.

The scores of all distances are one ordinary matrix product, from which each tile picks its own. That product is made
again in the backward pass, so nothing of size queries × keys is kept in between. No kernel uses atomic sums, so every
run gives the same bits.

Tensors are contiguous, with rows and heads as one first axis. An index is [B, 3, tokens]: ranks, positions, segments.
"""

import triton
import triton.language as tl

TILE_QUERIES = tl.constexpr(64)
TILE_KEYS = tl.constexpr(64)
_UNSEEN = tl.constexpr(2**31 - 1)


@triton.jit
def _tile_at(start, tokens, n_tokens, H: tl.constexpr, PADDED_H: tl.constexpr):
    """The addresses of some tokens' vectors, and which of them exist."""
    features = tl.arange(0, PADDED_H)[None, :]
    return start + tokens[:, None] * H + features, (tokens[:, None] < n_tokens) & (features < H)


@triton.jit
def _load(start, tokens, n_tokens, H: tl.constexpr, PADDED_H: tl.constexpr):
    addresses, exists = _tile_at(start, tokens, n_tokens, H, PADDED_H)
    return tl.load(addresses, exists, 0.0)


@triton.jit
def _store(start, tokens, n_tokens, values, H: tl.constexpr, PADDED_H: tl.constexpr):
    addresses, exists = _tile_at(start, tokens, n_tokens, H, PADDED_H)
    tl.store(addresses, values.to(start.dtype.element_ty), exists)


@triton.jit
def _index(start, tokens, n_tokens, spare_rank):
    exists = tokens < n_tokens
    ranks = tl.load(start + tokens, exists, spare_rank)
    return ranks, tl.load(start + n_tokens + tokens, exists, 0), tl.load(start + 2 * n_tokens + tokens, exists, 0)


@triton.jit
def _product(left, right):
    """In full float32, not TensorFloat-32. The setting does not affect bf16 and fp16."""
    return tl.dot(left, right, input_precision="ieee")


@triton.jit
def _scores(query, key, by_distance, by_segment, query_index, key_index, i, j, Q, K, max_distance):
    """One tile's scores, with minus infinity at hidden keys; each one's row of R; and which are in another segment."""
    query_ranks, query_positions, query_segments = _index(query_index, i, Q, -_UNSEEN)
    key_ranks, key_positions, key_segments = _index(key_index, j, K, _UNSEEN)
    visible = key_ranks[None, :] <= query_ranks[:, None]
    distances = query_positions[:, None] - key_positions[None, :]
    rows = max_distance - tl.minimum(tl.maximum(distances, -max_distance), max_distance)
    is_other = query_segments[:, None] != key_segments[None, :]
    scores = _product(query, tl.trans(key))
    scores += tl.load(by_distance + i[:, None] * (2 * max_distance + 1) + rows, visible, 0.0).to(tl.float32)
    scores += tl.where(is_other, tl.load(by_segment + i, i < Q, 0.0).to(tl.float32)[:, None], 0.0)
    return tl.where(visible, scores, -float("inf")), rows, is_other


@triton.jit
def _dropout(seed, head, i, j, K, rate):
    """0 or 1 / (1 - rate), from a hash of each weight's place, so that the backward pass finds the same."""
    bits = tl.randint(tl.load(seed), head.to(tl.int32)).to(tl.uint32) + (i[:, None] * K + j[None, :]).to(tl.uint32)
    bits = (bits ^ (bits >> 16)) * 0x7FEB352D
    bits = (bits ^ (bits >> 15)) * 0x2C1B3C6D
    bits = (bits ^ (bits >> 16)) >> 8
    return tl.where(bits.to(tl.float32) >= rate * 16777216.0, 1 / (1 - rate), 0.0)


@triton.jit
def forward(
    queries, keys, values, by_distance, by_segment, query_index, key_index, seed, results, log_totals,
    rate, N, Q, K, max_distance, H: tl.constexpr, PADDED_H: tl.constexpr, DROPS: tl.constexpr,
):  # fmt: skip
    head, i = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE_QUERIES + tl.arange(0, TILE_QUERIES)
    by_distance, by_segment = by_distance + head * Q * (2 * max_distance + 1), by_segment + head * Q
    query_index, key_index = query_index + head // N * 3 * Q, key_index + head // N * 3 * K
    query = _load(queries + head * Q * H, i, Q, H, PADDED_H)
    highest, total = tl.full([TILE_QUERIES], -1e30, tl.float32), tl.zeros([TILE_QUERIES], tl.float32)
    result = tl.zeros([TILE_QUERIES, PADDED_H], tl.float32)
    for first in range(0, K, TILE_KEYS):
        j = first + tl.arange(0, TILE_KEYS)
        key, value = _load(keys + head * K * H, j, K, H, PADDED_H), _load(values + head * K * H, j, K, H, PADDED_H)
        scores, _rows, _other = _scores(
            query, key, by_distance, by_segment, query_index, key_index, i, j, Q, K, max_distance
        )
        higher = tl.maximum(highest, tl.max(scores, 1))
        weights, rescale = tl.exp(scores - higher[:, None]), tl.exp(highest - higher)
        highest, total = higher, total * rescale + tl.sum(weights, 1)
        if DROPS:
            weights *= _dropout(seed, head, i, j, K, rate)
        result = result * rescale[:, None] + _product(weights.to(value.dtype), value)
    total = tl.where(total > 0, total, 1.0)  # a query with nothing to see gets zeros
    _store(results + head * Q * H, i, Q, result / total[:, None], H, PADDED_H)
    tl.store(log_totals + head * Q + i, highest + tl.log(total), i < Q)


@triton.jit
def _through_softmax(scores, grad, value, log_totals, shares, seed, head, i, j, Q, K, rate, DROPS: tl.constexpr):
    """The weights after dropout, and the scores' gradient. `shares` has each query's Σ(result ⊙ its gradient)."""
    weights = tl.exp(scores - tl.load(log_totals + head * Q + i, i < Q, 0.0)[:, None])
    kept = weights
    if DROPS:
        kept *= _dropout(seed, head, i, j, K, rate)
    return kept, kept * _product(grad, tl.trans(value)) - weights * tl.load(shares + head * Q + i, i < Q, 0.0)[:, None]


@triton.jit
def backward_keys(
    queries, keys, values, by_distance, by_segment, query_index, key_index, seed, grads, log_totals, shares,
    key_grads, value_grads,
    rate, N, Q, K, max_distance, H: tl.constexpr, PADDED_H: tl.constexpr, DROPS: tl.constexpr,
):  # fmt: skip
    head, j = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE_KEYS + tl.arange(0, TILE_KEYS)
    by_distance, by_segment = by_distance + head * Q * (2 * max_distance + 1), by_segment + head * Q
    query_index, key_index = query_index + head // N * 3 * Q, key_index + head // N * 3 * K
    key, value = _load(keys + head * K * H, j, K, H, PADDED_H), _load(values + head * K * H, j, K, H, PADDED_H)
    key_grad, value_grad = tl.zeros([TILE_KEYS, PADDED_H], tl.float32), tl.zeros([TILE_KEYS, PADDED_H], tl.float32)
    for first in range(0, Q, TILE_QUERIES):
        i = first + tl.arange(0, TILE_QUERIES)
        query, grad = _load(queries + head * Q * H, i, Q, H, PADDED_H), _load(grads + head * Q * H, i, Q, H, PADDED_H)
        scores, _rows, _other = _scores(
            query, key, by_distance, by_segment, query_index, key_index, i, j, Q, K, max_distance
        )
        kept, back = _through_softmax(scores, grad, value, log_totals, shares, seed, head, i, j, Q, K, rate, DROPS)
        value_grad += _product(tl.trans(kept.to(grad.dtype)), grad)
        key_grad += _product(tl.trans(back.to(query.dtype)), query)
    _store(key_grads + head * K * H, j, K, key_grad, H, PADDED_H)
    _store(value_grads + head * K * H, j, K, value_grad, H, PADDED_H)


@triton.jit
def backward_queries(
    queries, keys, values, by_distance, by_segment, query_index, key_index, seed, grads, log_totals, shares,
    query_grads, distance_grads, segment_grads,
    rate, N, Q, K, max_distance, H: tl.constexpr, PADDED_H: tl.constexpr, DROPS: tl.constexpr,
):  # fmt: skip
    """`distance_grads` starts as zeros. No two keys that a query sees may share a position.

    Then only the first and the last row of R, which stand for all longer distances, can serve several keys.
    """
    head, i = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE_QUERIES + tl.arange(0, TILE_QUERIES)
    last_row = 2 * max_distance
    kind: tl.constexpr = distance_grads.dtype.element_ty
    by_distance, by_segment = by_distance + head * Q * (last_row + 1), by_segment + head * Q
    query_index, key_index = query_index + head // N * 3 * Q, key_index + head // N * 3 * K
    own_rows = distance_grads + (head * Q + i) * (last_row + 1)
    query, grad = _load(queries + head * Q * H, i, Q, H, PADDED_H), _load(grads + head * Q * H, i, Q, H, PADDED_H)
    query_grad, segment_grad = tl.zeros([TILE_QUERIES, PADDED_H], tl.float32), tl.zeros([TILE_QUERIES], tl.float32)
    first_grad, last_grad = tl.zeros([TILE_QUERIES], tl.float32), tl.zeros([TILE_QUERIES], tl.float32)
    for first in range(0, K, TILE_KEYS):
        j = first + tl.arange(0, TILE_KEYS)
        key, value = _load(keys + head * K * H, j, K, H, PADDED_H), _load(values + head * K * H, j, K, H, PADDED_H)
        scores, rows, is_other = _scores(
            query, key, by_distance, by_segment, query_index, key_index, i, j, Q, K, max_distance
        )
        _kept, back = _through_softmax(scores, grad, value, log_totals, shares, seed, head, i, j, Q, K, rate, DROPS)
        query_grad += _product(back.to(key.dtype), key)
        segment_grad += tl.sum(tl.where(is_other, back, 0.0), 1)
        first_grad += tl.sum(tl.where(rows == 0, back, 0.0), 1)
        last_grad += tl.sum(tl.where(rows == last_row, back, 0.0), 1)
        tl.store(own_rows[:, None] + rows, back.to(kind), (scores > -float("inf")) & (rows > 0) & (rows < last_row))
    _store(query_grads + head * Q * H, i, Q, query_grad, H, PADDED_H)
    tl.store(segment_grads + head * Q + i, segment_grad.to(segment_grads.dtype.element_ty), i < Q)
    tl.store(own_rows, first_grad.to(kind), i < Q)
    tl.store(own_rows + last_row, last_grad.to(kind), i < Q)
