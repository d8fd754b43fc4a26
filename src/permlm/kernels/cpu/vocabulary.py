"""The token embedding, the product with it, and a loss that never holds all of the logits."""

from typing import Any

import torch
from torch import Tensor, nn

from permlm.kernels.cpu.linear import HALVES, linear
from permlm.kernels.overrides import is_untouched
from permlm.kernels.precision import forget_copies, forget_copies_if_training, in_use, rounded_once
from permlm.model.network import VocabularyHead

CHUNK_LOGITS = 2**21
_HUGE = 64  # times the mean size of a state's features
# The form in which each precision looks up embeddings.
TABLES: dict[Any, Any] = HALVES | {torch.int8: Tensor.bfloat16}


def embed(self: nn.Embedding, input: Tensor) -> Tensor:
    forget_copies_if_training(self.weight)
    if in_use() not in TABLES or torch.is_grad_enabled():
        return nn.Embedding.forward(self, input)
    return rounded_once(self.weight, TABLES[in_use()])[input].float()


def forward(self: VocabularyHead, states: Tensor, embedding_VD: Tensor) -> Tensor:
    if self.output is not None:
        return VocabularyHead.forward(self, states, embedding_VD)
    x = self.features(states)
    if in_use() != torch.int8 or torch.is_grad_enabled():
        return linear(x, embedding_VD, self.bias)
    # GPT-2 has a few features so huge that they would magnify int8's rounding. They meet the finer table instead.
    huge = x * (x.abs() > _HUGE * x.abs().mean(-1, keepdim=True))
    logits, columns = linear(x - huge, embedding_VD, self.bias), huge.nonzero()[:, -1].unique()
    if len(columns):
        logits += huge[..., columns] @ rounded_once(embedding_VD, TABLES[torch.int8])[:, columns].float().T
    return logits


def loss(
    self: VocabularyHead, states_BPD: Tensor, embedding_VD: Tensor, labels_BP: Tensor, counted_BP: Tensor
) -> Tensor:
    trains_on_cpu = states_BPD.is_cpu and torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")
    is_ours = is_untouched(self, VocabularyHead) and (self.output is None or is_untouched(self.output, nn.Linear))
    if not trains_on_cpu or not is_ours:
        return VocabularyHead.loss(self, states_BPD, embedding_VD, labels_BP, counted_BP)
    forget_copies(weight_VD := embedding_VD if self.output is None else self.output.weight)
    bias_V = weight_VD.new_zeros(len(weight_VD)) if self.bias is None else self.bias
    return _ChunkedLoss.apply(self.features(states_BPD[counted_BP]), weight_VD, bias_V, labels_BP[counted_BP])


class _ChunkedLoss(torch.autograd.Function):
    """Takes each chunk's gradient while its logits are still in the cache, so that the logits are never kept."""

    @staticmethod
    def forward(ctx: Any, states_PD: Tensor, weight_VD: Tensor, bias_V: Tensor, labels_P: Tensor) -> Tensor:
        loss = states_PD.new_zeros(())
        grad_PD, grad_V = torch.empty_like(states_PD), torch.zeros_like(bias_V)
        grad_VD = torch.zeros_like(weight_VD) if ctx.needs_input_grad[1] else None
        size = max(128, CHUNK_LOGITS // len(bias_V))
        for start in range(0, len(labels_P), size):
            chunk_PD, labels_P1 = states_PD[start : start + size], labels_P[start : start + size, None]
            logits_PV = torch.addmm(bias_V, chunk_PD, weight_VD.T)
            error_PV = logits_PV.softmax(1)
            # log Σ exp = logit − log p for any token. The likeliest is used, as the label's p may have rounded to 0.
            log_total_P = logits_PV.amax(1) - error_PV.amax(1).log()
            loss += (log_total_P - logits_PV.gather(1, labels_P1)[:, 0]).sum()
            error_PV.scatter_add_(1, labels_P1, error_PV.new_full(labels_P1.shape, -1))
            torch.mm(error_PV, weight_VD, out=grad_PD[start : start + size])
            if grad_VD is not None:
                grad_VD.addmm_(error_PV.T, chunk_PD)
            grad_V += error_PV.sum(0)
        ctx.save_for_backward(grad_PD, grad_VD, grad_V)
        return loss

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if saved is None else saved * grad for saved in ctx.saved_tensors), None
