"""From states to the vocabulary. The output matrix is the token embedding."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from permlm.model.config import NetworkConfig
from permlm.model.dense import Dense, dense

CHUNK_LOGITS = 2**21


class VocabularyHead(nn.Module):
    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.config = config
        self.bias = nn.Parameter(torch.empty(config.vocab_size))
        if not config.relative:
            self.transform = Dense(config.width, config.width, activation=config.activation)
            self.norm = nn.LayerNorm(config.width, eps=config.norm_eps)

    def _features(self, states: Tensor) -> Tensor:
        if self.config.relative:
            return states
        return self.norm(self.transform(states))

    def forward(self, states: Tensor, embedding_VD: Tensor) -> Tensor:
        return dense(self._features(states), embedding_VD, self.bias)

    def loss(self, states_BPD: Tensor, embedding_VD: Tensor, labels_BP: Tensor, counted_BP: Tensor) -> Tensor:
        """The cross entropy, summed over the counted targets."""
        labels_P, counted_P = labels_BP.flatten(), counted_BP.flatten()
        states_PD = states_BPD.flatten(0, 1)
        on_cpu = states_PD.device.type == "cpu"
        if on_cpu and torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu"):
            features_PD = self._features(states_PD[counted_P])
            return _ChunkedLoss.apply(features_PD, embedding_VD, self.bias, labels_P[counted_P])
        losses_P = F.cross_entropy(self(states_PD, embedding_VD).float(), labels_P, reduction="none")
        return (losses_P * counted_P).sum()


class _ChunkedLoss(torch.autograd.Function):
    """Takes each chunk's gradient while its logits are still in the cache, so that the logits are never kept."""

    @staticmethod
    def forward(ctx: Any, states_PD: Tensor, weight_VD: Tensor, bias_V: Tensor, labels_P: Tensor) -> Tensor:
        loss = states_PD.new_zeros(())
        grad_PD, grad_VD, grad_V = torch.empty_like(states_PD), torch.zeros_like(weight_VD), torch.zeros_like(bias_V)
        size = max(128, CHUNK_LOGITS // len(bias_V))
        for start in range(0, len(labels_P), size):
            chunk_PD, labels_P1 = states_PD[start : start + size], labels_P[start : start + size, None]
            logits_PV = torch.addmm(bias_V, chunk_PD, weight_VD.T)
            error_PV = logits_PV.softmax(1)
            # log Σ exp, read off the likeliest token: the label's own probability may have rounded to zero.
            log_total_P = logits_PV.amax(1) - error_PV.amax(1).log()
            loss += (log_total_P - logits_PV.gather(1, labels_P1)[:, 0]).sum()
            error_PV.scatter_add_(1, labels_P1, error_PV.new_full(labels_P1.shape, -1))
            torch.mm(error_PV, weight_VD, out=grad_PD[start : start + size])
            grad_VD.addmm_(error_PV.T, chunk_PD)
            grad_V += error_PV.sum(0)
        ctx.save_for_backward(grad_PD, grad_VD, grad_V)
        return loss

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *(saved * grad for saved in ctx.saved_tensors), None
