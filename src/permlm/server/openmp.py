"""Ending the helper threads of a thread that has no more work.

GNU OpenMP keeps a team of helpers for each thread that has run a model. While the teams outnumber the cores, every
helper sleeps between two operations, and waking it makes a short pass a fifth slower.
"""

import ctypes
import os
import sys
from contextlib import suppress

_SOFT_PAUSE = 1


def end_own_team() -> None:
    """The next pass in this thread starts a new one."""
    if sys.platform == "linux":
        with suppress(OSError, AttributeError):  # this PyTorch has another OpenMP, or an older one
            ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD).omp_pause_resource_all(_SOFT_PAUSE)
