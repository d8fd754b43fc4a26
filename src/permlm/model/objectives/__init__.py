"""The ways to predict targets with one network. A file `name.py` here, with a class `Name`, is `--objective name`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import cache
from typing import ClassVar

import numpy as np
from torch import Tensor

from permlm import plugins
from permlm.errors import UnsupportedError
from permlm.model.batch import Batch
from permlm.model.decoding import Decoder, DecodeState
from permlm.model.memory import Memory
from permlm.model.network import Network

# Draws a window's targets, and puts them in a random order together with its separators.
DrawTargets = Callable[[], np.ndarray]
DrawOrder = Callable[[np.ndarray], np.ndarray]


class Objective(ABC):
    """How a batch is posed, what can be scored, and how it decodes. An order lists the targets' indices."""

    sees_right: ClassVar[bool] = True  # of a target
    autoregressive: ClassVar[bool] = True  # one pass scores a whole order, so a cache and memory work
    predicts_every_token: ClassVar[bool] = False  # of a training window
    uses_query_stream: ClassVar[bool] = False
    shift: ClassVar[int] = 0  # a target is predicted from the token so many places before it
    predicts_from: ClassVar[str]  # in words, for `explain`

    def __init__(self, name: str) -> None:
        self.name = name

    @abstractmethod
    def ranks(self, length: int, order: np.ndarray, split: int = 0) -> np.ndarray:
        """With a `split`, the tokens before it see none from there on."""

    def pose(
        self, is_text: np.ndarray, draw_targets: DrawTargets, draw_order: DrawOrder, split: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The ranks and the targets of a training window."""
        targets = draw_targets()
        return self.ranks(len(is_text), draw_order(targets), split), np.sort(targets)

    @abstractmethod
    def target_states(
        self, network: Network, batch: Batch, mask_id: int, memory: Memory | None = None
    ) -> tuple[Tensor, Memory | None]:
        """From clean tokens with their ranks and targets, the state that predicts each target; and the next memory."""

    def can_score(self, length: int, order: np.ndarray) -> bool:
        return self.sees_right or np.array_equal(order, np.arange(length - len(order), length))

    def passes(self, ids: np.ndarray, order: np.ndarray, mask_id: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The ids and targets of each pass through the network that scoring an order takes."""
        yield ids, order

    @abstractmethod
    def decoder(self, network: Network, rows: list[DecodeState], mask_id: int, memory: Memory | None) -> Decoder: ...


@cache
def objective_named(name: str) -> Objective:
    UnsupportedError.require(name in plugins.names_in(plugins.OBJECTIVES), f"unknown objective {name!r}")
    return plugins.class_in(plugins.OBJECTIVES, name)(name)
