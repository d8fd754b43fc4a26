"""A fast GPU path is compared with the plain one at its first use. If they differ, the plain one runs."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from permlm.messages import note

_TOLERANCE = 0.05  # as a share of a result's norm: well above rounding in bf16, and far below a wrong formula


def agrees(what: str, both: Callable[[], tuple[Sequence[Tensor], Sequence[Tensor]]]) -> bool:
    """`both` gives the fast path's results and the plain one's."""
    try:
        found, expected = ([x.detach().float().nan_to_num(0, 0, 0) for x in side] for side in both())
        errors = torch.stack([(x - y).norm() for x, y in zip(found, expected, strict=True)])
        lengths = torch.stack([x.norm() for x in expected])
        # A gradient that is zero in theory is all rounding, so it is measured against the others.
        cause = "" if (errors <= _TOLERANCE * lengths + 1e-3 * lengths.median()).all() else "its results differ"
    except Exception as error:  # a compiler, a driver or a capture can raise anything
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    if cause:
        note(f"{what} did not pass its check here ({cause}), so the plain path runs in its place")
    return not cause
