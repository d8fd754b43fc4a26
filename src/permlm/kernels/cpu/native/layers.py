"""The linear layer and the norm, for inference."""

import math

from torch import Tensor

from permlm.kernels.cpu.native.library import Struct, call, exactly, with_unit_step

_ACTIVATIONS = [None, "relu", "gelu", "gelu_tanh"]  # as in activation.h


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None = None) -> Tensor:
    (*leading, depth), n_out = x.shape, weight.shape[0]
    # Rows that lie a multiple of 4 KB apart compete for the same places in the cache. What has been activated goes
    # into the next product, which takes rows at any distance.
    stride = n_out + 16 if activation and n_out % 1024 == 0 else n_out
    result, x_stride = x.new_empty(*leading, stride), depth
    if not x.is_contiguous():
        x = with_unit_step(x.reshape(-1, depth))
        x_stride = x.stride(0)
    operands = [x, exactly(weight, n_out, depth), exactly(bias, n_out), result]
    sizes = [x_stride, stride, math.prod(leading), n_out, depth]
    call("dense", Struct(operands, [*sizes, _ACTIVATIONS.index(activation)]))
    return result if stride == n_out else result[..., :n_out]


def norm_of_sum(x: Tensor, update: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> Tensor:
    shape, width = x.shape, x.shape[-1]
    operands = [x.contiguous(), exactly(update, *shape), exactly(weight, width), exactly(bias, width)]
    result = x.new_empty(shape)
    call("norm_of_sum", Struct([*operands, result], [x.numel() // width, width], [epsilon]))
    return result
