"""Compiled kernels for CPUs.

They are built at installation where that is possible, and PyTorch does their work wherever `can_take` or
`can_attend` says no.
"""

from permlm.kernels.cpu.native.attention import attend, can_attend
from permlm.kernels.cpu.native.layer import whole_layer
from permlm.kernels.cpu.native.layers import ROUNDINGS, linear, norm_of_sum
from permlm.kernels.cpu.native.library import can_take, has_matrix_unit, is_built

__all__ = [
    "ROUNDINGS",
    "attend",
    "can_attend",
    "can_take",
    "has_matrix_unit",
    "is_built",
    "linear",
    "norm_of_sum",
    "whole_layer",
]
