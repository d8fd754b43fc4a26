"""What a Python caller may give to a run in place of a name or a path."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from permlm.data.reader import Source
from permlm.engine.model import Model
from permlm.formats.tensors import checksum
from permlm.model.objectives import Objective


@dataclass(frozen=True)
class InMemory:
    model: Model | None = None  # to start from. The run trains a copy
    valid: Source | None = None
    objective: Objective | None = None
    order: Callable[..., Any] | None = None

    @property
    def model_name(self) -> str | None:
        """It changes with the weights, so that a run is not resumed from others."""
        if self.model is None:
            return None
        return f"the loaded model {checksum({name: x.cpu() for name, x in self.model.weights().items()})[:12]}"


NOTHING = InMemory()


def describe(own: object) -> str:
    """What a resumed run compares of a user's objective or task: its class, and what its `repr` shows."""
    return type(own).__name__ if type(own).__repr__ is object.__repr__ else re.sub(r" at 0x\w+", "", repr(own))
