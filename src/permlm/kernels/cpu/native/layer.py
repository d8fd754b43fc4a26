"""A whole layer in one call of C, for inference."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from permlm.kernels.cpu.dropout import is_training
from permlm.kernels.cpu.native.attention import describe, indices_of
from permlm.kernels.cpu.native.layers import ACTIVATIONS, norm_of, weights_of
from permlm.kernels.cpu.native.library import Struct, call, can_take, exactly, is_plain
from permlm.kernels.operands import once_per_layout, operands_of
from permlm.kernels.overrides import activation_name, is_untouched
from permlm.kernels.precision import in_use
from permlm.model.attention import Attention, AttentionLayout, QueryBiases
from permlm.model.cache import KeyValues, LayerCache
from permlm.model.network import Layer
from permlm.model.ranks import HIDDEN

_PARTS = {Layer, Attention, QueryBiases, nn.Linear, nn.LayerNorm, nn.RMSNorm, nn.Identity, nn.Dropout}
_PARTS |= {nn.ReLU, nn.GELU, nn.SiLU}
_NO_WEIGHTS = Struct([None] * 2, [0] * 3)
_OF_CACHE = WeakIdKeyDictionary()  # a layer's `_Described` for each key/value cache, reused at each decoding step


class _Described(NamedTuple):
    packed: bytes  # the struct `Layer` of layer.c
    parts: list[Struct]  # which keep its tensors alive


def whole_layer(
    layer: Layer, x_BQD: Tensor, content_BTD: Tensor, past: KeyValues, layout: AttentionLayout
) -> Tensor | None:
    """None if it cannot do the work. Padding gets states of zero."""
    if in_use() is None or layout.need_weights or not can_take(x_BQD, content_BTD) or not indices_of(layout).is_plain:
        return None
    described = _OF_CACHE.get(past) or _describe(layer, past)
    if described is None:
        return None
    config, (rows, n_queries, _), n_new = layer.config, x_BQD.shape, content_BTD.shape[1]
    if isinstance(past, LayerCache):
        cache, _OF_CACHE[past] = past, described
    else:
        cache = LayerCache(past, layout.keys.ranks.shape[1])
    packing, has_padding = _packing(layout, n_new)
    seen = cache.grow(x_BQD, rows, config.n_key_heads or config.n_heads, n_new, config.head_width)
    if has_padding:  # padding gets an attention weight of 0, but 0 times an uninitialised NaN is NaN
        seen.key[:, :, -n_new:], seen.value[:, :, -n_new:] = 0, 0
    out_BQD = (x_BQD.new_zeros if has_padding else x_BQD.new_empty)(x_BQD.shape)
    states = [exactly(x_BQD, rows, n_queries, config.width), exactly(content_BTD, rows, n_new, config.width), out_BQD]
    shape = rows, config.n_heads, n_queries, config.head_width
    attention = describe(shape, None, operands_of(layer.attention, seen), indices_of(layout))
    call("layer", described.packed, packing, Struct(states), attention)
    return out_BQD


def _describe(layer: Any, past: KeyValues) -> _Described | None:
    attention, config, activation = layer.attention, layer.config, activation_name(layer.activation)
    is_ours = all(type(part) in _PARTS and is_untouched(part, type(part)) for part in layer.modules())
    is_ours = is_ours and not any(map(is_training, layer.modules())) and attention.right_gate is None
    if not (is_ours and all(map(is_plain, [*layer.parameters(), past.distance_key, past.key]))):
        return None
    inner, shared = config.n_heads * config.head_width, (config.n_key_heads or config.n_heads) * config.head_width
    matrices = [attention.query, attention.key, attention.value, attention.output]
    matrices += [layer.expand, layer.gate, layer.contract]
    shapes = [(n_out, config.width) for n_out in (inner, shared, shared)] + [(config.width, inner)]
    shapes += [(config.ff_width, config.width)] * 2 + [(config.width, config.ff_width)]
    if any(matrix and matrix.weight.shape != shape for matrix, shape in zip(matrices, shapes, strict=True)):
        return None
    parts = [weights_of(matrix.weight, matrix.bias) if matrix else _NO_WEIGHTS for matrix in matrices]
    parts += [norm_of(norm, config.width) for norm in (layer.attention_norm, layer.output_norm)]
    parts += [norm_of(norm, config.head_width) for norm in (attention.query_norm, attention.key_norm)]
    parts.append(Struct([], [config.norm_first, ACTIVATIONS.index(activation)]))
    return _Described(b"".join(part.packed() for part in parts), parts)


@once_per_layout
def _packing(layout: AttentionLayout, n_new: int) -> tuple[Struct, bool]:
    """The struct `Packing` of layer.c, and whether it leaves anything out."""
    is_real_BT, n_content = layout.keys.ranks[:, -n_new:] != HIDDEN, layout.n_content
    content_2S = is_real_BT.nonzero().T
    is_query_BQ = (torch.arange(layout.queries.ranks.shape[1]) >= n_content).expand_as(layout.queries.ranks)
    rows_S, columns_S = torch.cat([content_2S, is_query_BQ.nonzero().T], 1).contiguous()
    turns = [None if x is None else x.contiguous() for x in (layout.query_rotation, layout.key_rotation)]
    n_real = content_2S.shape[1]
    sizes = [n_real, len(rows_S), 0 if n_content else n_real, n_new]
    return Struct([rows_S, columns_S, *turns], sizes), n_real < is_real_BT.numel()
