"""Finding the compiled library, and telling where it can stand in for PyTorch."""

import ctypes
import os
import struct
from collections.abc import Sequence
from importlib.util import find_spec

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils._python_dispatch import is_in_torch_dispatch_mode


def load() -> ctypes.CDLL | None:
    wish, spec = os.environ.get("PERMLM_NATIVE"), find_spec("permlm.model.native._kernels")
    # The kernels use AVX2. Where a processor has wider vectors, PyTorch uses those, so there they run only by wish.
    suited = ["AVX2", "AVX512"] if wish == "1" else ["AVX2"]
    if wish == "0" or spec is None or torch.backends.cpu.get_cpu_capability() not in suited:
        return None
    try:
        return ctypes.CDLL(spec.origin)
    except OSError:  # built on a system with newer libraries
        return None


LIBRARY = load()


def can_take(*tensors: Tensor | None) -> bool:
    """Only plain float32 inference on a CPU. Whatever records or transforms PyTorch's operations would miss ours."""
    if LIBRARY is None or torch.is_grad_enabled() or torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    if torch.is_autocast_enabled("cpu") or is_in_torch_dispatch_mode():
        return False
    return all(tensor is None or _is_plain(tensor) for tensor in tensors)


def _is_plain(x: Tensor) -> bool:
    return (
        type(x) in (Tensor, nn.Parameter)
        and (x.is_cpu and x.dtype == torch.float32 and x.layout == torch.strided and x.numel() > 0)
        and torch.func.debug_unwrap(x, recurse=False) is x
        and forward_ad.unpack_dual(x).tangent is None
    )


def call(name: str, tensors: Sequence[Tensor | None], longs: Sequence[int], *doubles: float) -> None:
    """Run a kernel. Each takes a struct of pointers, then longs, then doubles."""
    assert LIBRARY is not None
    pointers = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
    fields = struct.pack(f"{len(pointers)}P{len(longs)}l{len(doubles)}d", *pointers, *longs, *doubles)
    if not getattr(LIBRARY, name)(fields, torch.get_num_threads()):
        raise MemoryError
