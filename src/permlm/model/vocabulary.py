"""From states to the vocabulary, and to the loss. The output matrix is the token embedding."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from permlm.model.config import NetworkConfig
from permlm.model.layer import ACTIVATIONS


class VocabularyHead(nn.Module):
    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.config = config
        self.bias = nn.Parameter(torch.empty(config.vocab_size))
        if config.head_transform:
            self.transform = nn.Linear(config.width, config.width)
            self.activation = ACTIVATIONS[config.activation]()
            self.norm = nn.LayerNorm(config.width, eps=config.norm_eps)

    def features(self, states: Tensor) -> Tensor:
        return self.norm(self.activation(self.transform(states))) if self.config.head_transform else states

    def forward(self, states: Tensor, embedding_VD: Tensor) -> Tensor:
        return F.linear(self.features(states), embedding_VD, self.bias)

    def loss(self, states_BPD: Tensor, embedding_VD: Tensor, labels_BP: Tensor, counted_BP: Tensor) -> Tensor:
        """The cross entropy, summed over the counted targets."""
        logits_PV = self(states_BPD.flatten(0, 1), embedding_VD)
        logits_PV = logits_PV.to(torch.promote_types(logits_PV.dtype, torch.float32))
        return (F.cross_entropy(logits_PV, labels_BP.flatten(), reduction="none") * counted_BP.flatten()).sum()
