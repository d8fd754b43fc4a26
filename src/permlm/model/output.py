"""What the network gives."""

from dataclasses import dataclass

from torch import Tensor

from permlm.model.memory import Memory


@dataclass(frozen=True)
class Output:
    content: Tensor | None  # [B, T, D]; None if the batch has targets, unless `with_content` asked for it
    query: Tensor | None  # [B, P, D]; None without targets
    memory: Memory | None = None  # for the next window, if memory was given
    hidden_states: tuple[Tensor, ...] | None = None  # [B, T + P, D]: each layer's input, and then the result
    attentions: tuple[Tensor, ...] | None = None  # [B, N, T + P, M + T] for each layer, before dropout
