"""What a Python caller may give to a run in place of a name or a path."""

from dataclasses import dataclass

from permlm.data.reader import Source
from permlm.engine.model import Model
from permlm.formats.tensors import checksum


@dataclass(frozen=True)
class InMemory:
    model: Model | None = None  # to start from. The run trains a copy
    valid: Source | None = None

    @property
    def model_name(self) -> str | None:
        """It changes with the weights, so that a run is not resumed from others."""
        if self.model is None:
            return None
        return f"the loaded model {checksum({name: x.cpu() for name, x in self.model.weights().items()})[:12]}"


NOTHING = InMemory()
