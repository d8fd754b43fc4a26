"""Left-to-right modelling: every token given all that stand before it."""

from dataclasses import replace

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from permlm.model.batch import Batch
from permlm.model.decoding import CachedDecoder, Decoder, DecodeState
from permlm.model.memory import Memory
from permlm.model.network import Network
from permlm.model.objectives import DrawOrder, DrawTargets, Objective


class Clm(Objective):
    sees_right = False
    predicts_every_token = True
    shift = 1
    predicts_from = "the state of the token before the target"

    def ranks(self, length: int, order: np.ndarray, split: int = 0) -> np.ndarray:
        return np.arange(length)

    def pose(
        self, is_text: np.ndarray, draw_targets: DrawTargets, draw_order: DrawOrder, split: int
    ) -> tuple[np.ndarray, np.ndarray]:
        return np.arange(len(is_text)), np.flatnonzero(is_text)

    def target_states(
        self, network: Network, batch: Batch, mask_id: int, memory: Memory | None = None
    ) -> tuple[Tensor, Memory | None]:
        targets_BP = batch.targets
        assert targets_BP is not None
        if memory is None and batch.real is not None:  # a row's last token predicts nothing, so it counts as padding
            batch = replace(batch, real=batch.real & F.pad(batch.real[:, 1:], (0, 1)))
        output = network(replace(batch, targets=None), memory)
        # The first token has none before it, which leaves it the output bias.
        states_BTD = F.pad(output.content[:, :-1], (0, 0, 1, 0))
        return states_BTD.take_along_dim(targets_BP[:, :, None], 1), output.memory

    def decoder(self, network: Network, rows: list[DecodeState], mask_id: int, memory: Memory | None) -> Decoder:
        return CachedDecoder(network, [replace(row, ranks=row.positions) for row in rows], memory, with_query=False)
