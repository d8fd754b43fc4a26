"""Keeping freed memory for the next pass.

glibc hands activations back to the system as soon as they are freed. The next pass then faults every page in again,
which on a CPU can take a quarter of its time. Other C libraries, and a threshold that the user set, are left alone.
"""

import ctypes
import os
import platform

FOR_INFERENCE, FOR_TRAINING = 2**28, 2**31 - 1  # bytes
FOR_SHARDS = 2**18  # gathered matrices would leave holes in the heap, as large as the whole model

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_ON_HEAP = 2**25  # glibc's own upper limit


def keep_freed_memory(n_bytes: int) -> None:
    if libc := _glibc():
        libc.mallopt(_M_MMAP_THRESHOLD, min(n_bytes, _LARGEST_ON_HEAP))
        libc.mallopt(_M_TRIM_THRESHOLD, n_bytes)
    release_freed_memory()


def release_freed_memory() -> None:
    if libc := _glibc():
        libc.malloc_trim(0)


def _glibc() -> ctypes.CDLL | None:
    is_ours_to_set = platform.libc_ver()[0] == "glibc" and "MALLOC_TRIM_THRESHOLD_" not in os.environ
    return ctypes.CDLL(None) if is_ours_to_set else None
