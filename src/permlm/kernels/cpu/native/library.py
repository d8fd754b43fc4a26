"""Finding the compiled library, telling where it can stand in for PyTorch, and calling it."""

import ctypes
import os
import struct
from collections.abc import Sequence
from importlib.util import find_spec
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from permlm.kernels.precision import in_use
from permlm.lazy import LazyTensor, loaded


def load() -> ctypes.CDLL | None:
    """The build for the widest vectors that this processor has."""
    wish, capability = os.environ.get("PERMLM_NATIVE"), torch.backends.cpu.get_cpu_capability()
    narrow = _open("_kernels") if wish != "0" and capability in ("AVX2", "AVX512") else None
    if narrow is None or capability == "AVX2" or wish == "avx2":
        return narrow
    # Early AVX-512 processors lack VNNI. There PyTorch may beat our AVX2 build, which runs only with PERMLM_NATIVE=1.
    return (_open("_kernels_avx512") if narrow.has_avx512() else None) or (narrow if wish == "1" else None)


def _open(name: str) -> ctypes.CDLL | None:
    spec = find_spec(f"permlm.kernels.cpu.native.{name}")
    try:
        return None if spec is None else ctypes.CDLL(spec.origin)
    except OSError:  # built on a system with newer libraries
        return None


LIBRARY = load()


def can_take(*tensors: Tensor | None, with_gradients: bool = False) -> bool:
    """Only plain float32 on a CPU, and not under tracing, compiling or autocast, which cannot see into a C call."""
    if LIBRARY is None or (torch.is_grad_enabled() and not with_gradients) or torch.compiler.is_compiling():
        return False
    if torch.jit.is_tracing() or torch.is_autocast_enabled("cpu") or is_in_torch_dispatch_mode():
        return False
    return all(map(is_plain, tensors))


def is_built() -> bool:
    return LIBRARY is not None


def has_bf16() -> bool:
    return LIBRARY is not None and bool(LIBRARY.has_bf16())


def has_matrix_unit() -> bool:
    """With Intel's AMX, PyTorch multiplies in bf16 far faster than any vector instructions do."""
    return LIBRARY is not None and bool(LIBRARY.has_matrix_unit())


def is_plain(x: Tensor | None, dtype: torch.dtype = torch.float32) -> bool:
    if type(x) is LazyTensor:  # a matrix, of which the kernels read only the rounded copy
        return x.is_cpu and in_use() in (torch.bfloat16, torch.int8)
    return x is None or (
        type(x) in (Tensor, nn.Parameter)
        and (x.is_cpu and x.dtype == dtype and x.layout == torch.strided and x.numel() > 0)
        and torch.func.debug_unwrap(x, recurse=False) is x
        and forward_ad.unpack_dual(x).tangent is None
    )


class Struct(NamedTuple):
    """A kernel's argument, with its fields in this order. It keeps its tensors alive."""

    pointers: Sequence[Tensor | None]
    longs: Sequence[int] = ()
    doubles: Sequence[float] = ()

    def packed(self) -> bytes:
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in self.pointers]
        layout = f"{len(addresses)}P{len(self.longs)}l{len(self.doubles)}d"
        return struct.pack(layout, *addresses, *self.longs, *self.doubles)


def call(name: str, *structs: Struct | bytes) -> None:
    packed = (struct if isinstance(struct, bytes) else struct.packed() for struct in structs)
    if not getattr(LIBRARY, name)(*packed, torch.get_num_threads()):
        raise MemoryError


def exactly(x: Tensor | None, *shape: int) -> Tensor | None:
    """Kernels are given bare addresses, so a wrong shape has to be caught before."""
    if x is None:
        return None
    if x.shape != shape:
        raise RuntimeError(f"a tensor of shape {[*x.shape]} does not fit where {[*shape]} is needed")
    return loaded(x).contiguous()


def with_unit_step(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()
