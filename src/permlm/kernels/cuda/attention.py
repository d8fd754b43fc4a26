"""Which attention a GPU runs under --compile: ours in Triton for relative positions, and PyTorch's for the rest."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from permlm.kernels.attention import Result, dropout_rate, fused
from permlm.kernels.cuda import graphs
from permlm.kernels.cuda.checks import agrees
from permlm.kernels.operands import terms_of
from permlm.model.attention import Attention, AttentionLayout
from permlm.model.cache import KeyValues
from permlm.model.network import Network
from permlm.model.ranks import TokenIndex

_CHECKED_TOKENS, _CHECKED_DISTANCE = 70, 20  # more than one tile, and some distances are clamped


def checked_attention(network: Network, dtype: torch.dtype) -> Callable[..., Result]:
    if not (network.config.relative and graphs.can_record(network.device)):
        return fused
    dtype = dtype if dtype.is_floating_point else torch.float32  # int8 leaves attention as it is
    devices = [network.device] if network.device.type == "cuda" else []
    with torch.random.fork_rng(devices), torch.inference_mode(False), torch.enable_grad():
        is_sound = agrees("The Triton attention", lambda: _both_ways(network.layers[0].attention, dtype))
    return _in_triton() if is_sound else fused


def _in_triton() -> Callable[..., Result]:
    from permlm.kernels.cuda.relative_operator import attend_relative  # Triton comes only with PyTorch for CUDA

    def attend(self: Attention, query_BNQH: Tensor, seen: KeyValues, layout: AttentionLayout) -> Result:
        if layout.need_weights:
            return Attention.attend(self, query_BNQH, seen, layout)
        return attend_relative(terms_of(self, query_BNQH, seen, layout), layout, dropout_rate(self)), None

    return attend


def _both_ways(attention: Any, dtype: torch.dtype) -> tuple[list[Tensor], list[Tensor]]:
    """The Triton attention's result and gradients on random operands, and the plain attention's."""
    attention, config, device = copy.deepcopy(attention).eval(), attention.config, attention.segment_keys.device
    ranks_BT, segments_BT = torch.randint(9, (2, 2, _CHECKED_TOKENS), device=device)
    positions_BT = torch.arange(_CHECKED_TOKENS, device=device) * torch.tensor([[1], [-1]], device=device)
    keys = TokenIndex(ranks_BT, positions_BT, segments_BT % 2)
    layout = AttentionLayout(keys.strictly_earlier(), keys, _CHECKED_DISTANCE, 0)
    query, key, value, grad = torch.randn(4, 2, config.n_heads, _CHECKED_TOKENS, config.head_width, device=device)
    distance_key = torch.randn(config.n_heads, 2 * _CHECKED_DISTANCE + 1, config.head_width, device=device)

    def through(attend: Callable[..., Result], dtype: torch.dtype) -> list[Tensor]:
        inputs = [x.to(dtype, copy=True).requires_grad_() for x in (query, distance_key, key, value)]
        with torch.autocast(device.type, None if dtype == torch.float32 else dtype, enabled=dtype != torch.float32):
            result = attend(attention, inputs[0], KeyValues(*inputs[1:]), layout)[0]
        return [result, *torch.autograd.grad(result, inputs, grad.to(result.dtype))]

    return through(_in_triton(), dtype), through(Attention.attend, torch.float32)
