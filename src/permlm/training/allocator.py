"""Keeping freed memory for the next step.

glibc hands a step's activations back to the system as soon as they are freed. The next step then faults every page
in again, which on a CPU takes a tenth of its time. Other C libraries are left as they are.
"""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_ON_HEAP = 2**25  # glibc's own upper limit


def keep_freed_memory(keep: bool) -> None:
    """Switched off, it leaves the thresholds that glibc reaches by itself under large tensors."""
    if platform.libc_ver()[0] != "glibc" or "MALLOC_TRIM_THRESHOLD_" in os.environ:
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_ON_HEAP)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1 if keep else 2 * _LARGEST_ON_HEAP)
    if not keep:
        libc.malloc_trim(0)
