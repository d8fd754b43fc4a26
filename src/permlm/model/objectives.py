"""Three ways to predict the targets of a batch with one network.

Each takes the clean tokens with their ranks and targets, and gives the state from which each target is predicted.
"""

from dataclasses import replace
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from permlm.model.batch import Batch
from permlm.model.memory import Memory
from permlm.model.network import Network

Objective = Literal["plm", "clm", "mlm"]


def target_states(
    network: Network, objective: Objective, batch: Batch, mask_id: int, memory: Memory | None = None
) -> tuple[Tensor, Memory | None]:
    assert batch.targets is not None
    if objective == "plm":
        # The input stays clean; the query stream keeps each target from its own token.
        output = network(batch, memory)
        return output.query, output.memory
    if objective == "mlm":
        # The answers are taken out of the input, so the targets learn nothing of each other.
        output = network(replace(batch, tokens=batch.tokens.scatter(1, batch.targets, mask_id), targets=None), memory)
        states_BTD = output.content
    else:
        # Each token is predicted from the one fed before it. The first has none, which leaves it the output bias.
        output = network(replace(batch, targets=None), memory)
        states_BTD = F.pad(output.content[:, :-1], (0, 0, 1, 0))
    return torch.take_along_dim(states_BTD, batch.targets[:, :, None], dim=1), output.memory
