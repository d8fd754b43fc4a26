"""Permutation modelling: each target given the context, and the targets before it in the order."""

import numpy as np
from torch import Tensor

from permlm.model.batch import Batch, with_placeholders
from permlm.model.decoding import CachedDecoder, Decoder, DecodeState
from permlm.model.memory import Memory
from permlm.model.network import Network
from permlm.model.objectives import Objective
from permlm.model.ranks import ranks_of


class Plm(Objective):
    uses_query_stream = True
    predicts_from = "a target's query stream"

    def ranks(self, length: int, order: np.ndarray, split: int = 0) -> np.ndarray:
        return ranks_of(length, order, split)

    def target_states(
        self, network: Network, batch: Batch, mask_id: int, memory: Memory | None = None
    ) -> tuple[Tensor, Memory | None]:
        # The input stays clean; the query stream keeps each target from its own token.
        output = network(with_placeholders(batch, mask_id) if network.config.placeholders else batch, memory)
        return output.query, output.memory

    def decoder(self, network: Network, rows: list[DecodeState], mask_id: int, memory: Memory | None) -> Decoder:
        rows = [row.with_placeholders(mask_id) for row in rows] if network.config.placeholders else rows
        return CachedDecoder(network, rows, memory, with_query=True)
