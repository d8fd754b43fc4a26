"""Linear layers: the fastest form of each product, and the steps that can be fused with one."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from permlm.kernels.cpu import native
from permlm.kernels.overrides import is_untouched
from permlm.kernels.precision import answering_in, forget_copies_if_training, in_use, rounded_once
from permlm.kernels.quantisation import int8_matrix, linear_in_int8
from permlm.model.adapters import AdaptedLinear
from permlm.model.attention import AttentionLayout
from permlm.model.cache import KeyValues
from permlm.model.heads import SpanHead
from permlm.model.network import Layer

FEW_ROWS = 256
_MATRIX_UNIT_ROWS = 16
HALVES = {torch.bfloat16: Tensor.bfloat16, torch.float16: Tensor.half}
Result = tuple[Tensor, Tensor | None]


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    forget_copies_if_training(weight)
    if _trains_in_int8():
        is_trained = weight.requires_grad or (bias is not None and bias.requires_grad)
        return F.linear(x, weight, bias) if is_trained else _FrozenInt8.apply(x, weight, bias)
    if native.can_take(x, weight, bias) and not _has_faster_halves(x):
        return native.linear(x, weight, bias)
    if (dtype := in_use()) == torch.int8:
        return linear_in_int8(x, rounded_once(weight, int8_matrix), bias)
    if dtype not in HALVES:
        return _few_rows(x, weight, bias)
    bias = None if bias is None else rounded_once(bias, HALVES[dtype])
    result = F.linear(x.to(dtype), rounded_once(weight, HALVES[dtype]), bias)
    return result if torch.is_autocast_enabled(x.device.type) else result.float()


def roundings(dtype: torch.dtype, device: torch.device) -> list[Callable[[Tensor], Any]]:
    """The forms in which `linear` will ask for a matrix."""
    if dtype not in native.ROUNDINGS or device.type != "cpu" or not native.is_built():
        return [int8_matrix if dtype == torch.int8 else HALVES[dtype]]
    return [native.ROUNDINGS[dtype]] + [Tensor.bfloat16] * (dtype == torch.bfloat16 and native.has_matrix_unit())


def _trains_in_int8() -> bool:
    return in_use() == torch.int8 and torch.is_grad_enabled()


class _FrozenInt8(torch.autograd.Function):
    """A frozen matrix W is rounded once as it is, for the states, and once as Wᵀ, for their gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight  # not through `save_for_backward`: the rounded copies are looked up by its identity
        return linear(x, weight, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        with answering_in(torch.int8):
            return linear(grad, rounded_once(ctx.weight, _transposed), None), None, None


def _transposed(weight: Tensor) -> Tensor:
    return weight.T.contiguous()


def _has_faster_halves(x: Tensor) -> bool:
    """Whether to leave a product in bf16 to PyTorch."""
    return in_use() == torch.bfloat16 and x.shape[:-1].numel() > _MATRIX_UNIT_ROWS and native.has_matrix_unit()


def layer(self: Layer, x_BQD: Tensor, content_BTD: Tensor, past: KeyValues, layout: AttentionLayout) -> Result:
    out_BQD = None if _has_faster_halves(x_BQD) else native.whole_layer(self, x_BQD, content_BTD, past, layout)
    return Layer.forward(self, x_BQD, content_BTD, past, layout) if out_BQD is None else (out_BQD, None)


def _few_rows(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`. With few rows, as in generation, a CPU computes W xᵀ up to twice as fast as x Wᵀ."""
    is_special = not x.is_cpu or torch.compiler.is_compiling() or type(weight) not in (Tensor, nn.Parameter)
    if is_special or torch.jit.is_tracing() or not 0 < (n_rows := x.shape[:-1].numel()) <= FEW_ROWS:
        return F.linear(x, weight, bias)
    n_out, n_in = weight.shape
    if n_rows == 1:  # one vector would get one thread, so each thread is given a part of W
        parts = math.gcd(n_out, torch.get_num_threads())
        result = torch.bmm(weight.reshape(parts, -1, n_in), x.reshape(1, 1, n_in).expand(parts, 1, n_in).mT)
    elif n_rows > 4 and n_rows % 8:  # the routine takes eight at a time, and is slow with any that are left over
        result = torch.mm(weight, F.pad(x.reshape(n_rows, n_in), (0, 0, 0, -n_rows % 8)).T).T[:n_rows].contiguous()
    else:
        result = torch.mm(weight, x.reshape(n_rows, n_in).T).T.contiguous()
    result = result.view(*x.shape[:-1], n_out)
    return result if bias is None else result.add_(bias)


def forward(self: nn.Linear, input: Tensor) -> Tensor:
    return linear(input, self.weight, self.bias)


def adapted(self: AdaptedLinear, input: Tensor) -> Tensor:
    """Under autocast the input is cast once for both products. The second is added as it is made."""
    in_halves = input.is_cpu and torch.is_autocast_enabled("cpu")
    if not ((in_halves or _trains_in_int8()) and is_untouched(self.lora_up, nn.Linear)):
        return AdaptedLinear.forward(self, input)
    x = input.to(torch.get_autocast_dtype("cpu") if in_halves else input.dtype).flatten(0, -2)
    result = (F.linear if in_halves else linear)(x, self.weight, self.bias)
    return result.addmm_(self.lora_down(x), self.lora_up.weight.to(x.dtype).T).view(*input.shape[:-1], -1)


def feed_forward(self: Layer, x_BQD: Tensor) -> Tensor:
    """In bf16, the wide activations need not go back to float32 between the two products."""
    if not (native.can_take(x_BQD) and _has_faster_halves(x_BQD)):
        return Layer.feed_forward(self, x_BQD)
    with torch.autocast("cpu", torch.bfloat16):
        return Layer.feed_forward(self, x_BQD.bfloat16()).float()


def add_and_norm(self: Layer, x_BQD: Tensor, update_BQD: Tensor, norm: Any) -> Tensor:
    if native.can_take(x_BQD, update_BQD) and is_untouched(norm, nn.LayerNorm) and native.can_take(*norm.parameters()):
        return native.norm_of_sum(x_BQD, update_BQD, norm)
    return Layer.add_and_norm(self, x_BQD, update_BQD, norm)


def given_start(self: SpanHead, states_BTD: Tensor, start_BSD: Tensor) -> Tensor:
    """The matrix reads [state, start's state]. Split in two, its first half is applied once for all starts."""
    if not is_untouched(self.end_hidden, nn.Linear):
        return SpanHead.given_start(self, states_BTD, start_BSD)
    own_DD, start_DD = self.end_hidden.weight.chunk(2, dim=1)
    return states_BTD[:, None] @ own_DD.T + (start_BSD @ start_DD.T + self.end_hidden.bias)[:, :, None]
