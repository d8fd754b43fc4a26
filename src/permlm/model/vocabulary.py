"""From states to the vocabulary, and to the loss. The output matrix is the token embedding, unless it is untied."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from permlm.model.config import NetworkConfig
from permlm.model.parts import Transform


class VocabularyHead(Transform):
    def __init__(self, config: NetworkConfig) -> None:
        super().__init__(config, config.head_transform)
        self.bias = nn.Parameter(torch.empty(config.vocab_size)) if config.head_bias else None
        self.output = None if config.tied_output else nn.Linear(config.width, config.vocab_size, bias=False)

    def forward(self, states: Tensor, embedding_VD: Tensor) -> Tensor:
        if self.output is None:
            return F.linear(self.features(states), embedding_VD, self.bias)
        logits = self.output(self.features(states))
        return logits if self.bias is None else logits + self.bias

    def loss(self, states_BPD: Tensor, embedding_VD: Tensor, labels_BP: Tensor, counted_BP: Tensor) -> Tensor:
        """The cross entropy, summed over the counted targets."""
        logits_PV = self(states_BPD.flatten(0, 1), embedding_VD)
        logits_PV = logits_PV.to(torch.promote_types(logits_PV.dtype, torch.float32))
        return (F.cross_entropy(logits_PV, labels_BP.flatten(), reduction="none") * counted_BP.flatten()).sum()
