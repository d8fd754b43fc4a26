"""The heads for fine-tuning, on top of the content stream."""

from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor, nn

from permlm.errors import SettingsError
from permlm.model.config import NetworkConfig
from permlm.model.network import Transform, initialise

BLOCKED = -1e30


@dataclass(frozen=True)
class HeadConfig:
    task: str
    # One output for a text, for each option, for each token, or a span of tokens.
    kind: Literal["sequence", "choice", "token", "span"]
    labels: list[str] = field(default_factory=list)
    summary: Literal["last", "first", "mean", "attention"] = "last"
    summary_activation: Literal["tanh", "relu"] = "tanh"  # DistilBERT's is ReLU
    pooler: bool = True  # a layer with that activation lies between the summary and the output
    transform: bool = False  # the states first go through a linear layer, activation and norm, as in ModernBERT
    output_bias: bool = True  # in the last layer of a sequence or choice head
    end_given_start: bool = True  # XLNet's span head; False for BERT's
    offset: float = 0.0  # a regression head works in standard deviations from the training labels' mean
    scale: float = 1.0
    settings: dict[str, Any] = field(default_factory=dict)  # how the task reads its input and decodes its output

    def __post_init__(self) -> None:
        SettingsError.require(self.kind in _HEADS, f"unknown kind of head {self.kind!r}")
        SettingsError.require(
            self.summary in ("last", "first", "mean", "attention"), f"unknown summary {self.summary!r}"
        )
        SettingsError.require(self.labels or self.kind != "token", f"a head to {self.task} needs labels")


class TaskHead(Transform):
    def __init__(self, network: NetworkConfig, config: HeadConfig) -> None:
        super().__init__(network, config.transform)
        self.config, self.dropout = config, nn.Dropout(network.dropout)


class AttentionPool(nn.Module):
    """One learned query attends to the real tokens, with no positions and no residual."""

    def __init__(self, network: NetworkConfig) -> None:
        super().__init__()
        self.n_heads, inner = network.n_heads, network.n_heads * network.head_width
        self.start = nn.Parameter(torch.empty(network.width))
        self.query = nn.Linear(network.width, inner, bias=False)
        self.key = nn.Linear(network.width, inner, bias=False)
        self.value = nn.Linear(network.width, inner, bias=False)
        self.output = nn.Linear(inner, network.width, bias=False)
        self.norm = nn.LayerNorm(network.width, eps=network.norm_eps)

    def forward(self, states_BTD: Tensor, real_BT: Tensor) -> Tensor:
        query_N1H = self.query(self.start).view(self.n_heads, 1, -1)
        key_BNTH, value_BNTH = (
            projection(states_BTD).unflatten(-1, (self.n_heads, -1)).transpose(1, 2)
            for projection in (self.key, self.value)
        )
        scores_BN1T = (query_N1H @ key_BNTH.mT).float() * query_N1H.shape[-1] ** -0.5
        weights_BN1T = scores_BN1T.masked_fill(~real_BT[:, None, None], BLOCKED).softmax(-1)
        return self.norm(self.output((weights_BN1T @ value_BNTH).flatten(1)))


class SequenceHead(TaskHead):
    """A score for each label; or one score, for a number to predict or an option to choose."""

    def __init__(self, network: NetworkConfig, config: HeadConfig) -> None:
        super().__init__(network, config)
        if config.summary == "attention":
            self.attention = AttentionPool(network)
        self.summary = nn.Linear(network.width, network.width) if config.pooler else None
        self.output = nn.Linear(network.width, max(1, len(config.labels)), bias=config.output_bias)

    def pool(self, states_BTD: Tensor, real_BT: Tensor) -> Tensor:
        if self.config.summary == "attention":
            return self.attention(states_BTD, real_BT)
        picked_BT, count_BT = real_BT, real_BT.long().cumsum(1)
        if self.config.summary != "mean":
            picked_BT = real_BT & (count_BT == (1 if self.config.summary == "first" else count_BT[:, -1:]))
        return (states_BTD * picked_BT[..., None]).sum(1) / picked_BT.sum(1, keepdim=True)

    def summarise(self, pooled_BD: Tensor) -> Tensor:
        if self.summary is None:
            return self.features(pooled_BD)
        summary_BD = self.summary(self.features(pooled_BD))
        return summary_BD.tanh() if self.config.summary_activation == "tanh" else summary_BD.relu()

    def score(self, pooled_BD: Tensor) -> Tensor:
        return self.output(self.dropout(self.summarise(pooled_BD))).float() * self.config.scale + self.config.offset

    def forward(self, states_BTD: Tensor, real_BT: Tensor) -> Tensor:
        return self.score(self.pool(states_BTD, real_BT))


class TokenHead(TaskHead):
    def __init__(self, network: NetworkConfig, config: HeadConfig) -> None:
        super().__init__(network, config)
        self.output = nn.Linear(network.width, len(config.labels))

    def forward(self, states_BTD: Tensor) -> Tensor:
        return self.output(self.dropout(self.features(states_BTD))).float()


class SpanHead(TaskHead):
    """XLNet's head for questions: a start, an end given that start, and whether there is an answer at all.

    Checkpoints with BERT's head, whose end ignores the start and which has no answerability, fit it too.
    """

    def __init__(self, network: NetworkConfig, config: HeadConfig) -> None:
        super().__init__(network, config)
        width = network.width
        self.start = nn.Linear(width, 1)
        self.end = nn.Linear(width, 1)
        if config.end_given_start:
            self.end_hidden = nn.Linear(2 * width, width)
            self.end_norm = nn.LayerNorm(width, eps=network.norm_eps)
            self.no_answer_hidden = nn.Linear(2 * width, width)
            self.no_answer = nn.Linear(width, 1, bias=False)

    def start_log_probs(self, states_BTD: Tensor, allowed_BT: Tensor) -> Tensor:
        logits_BT = self.start(self.features(states_BTD))[..., 0].float()
        return logits_BT.masked_fill(~allowed_BT, BLOCKED).log_softmax(-1)

    def end_log_probs(self, states_BTD: Tensor, allowed_BT: Tensor, starts_BS: Tensor) -> Tensor:
        """[B, S, T]: the distribution of the end, for each of S starts."""
        states_BTD = self.features(states_BTD)
        states_BSTD = states_BTD[:, None]
        if self.config.end_given_start:
            start_BSD = states_BTD.gather(1, starts_BS[..., None].expand(-1, -1, states_BTD.shape[2]))
            states_BSTD = self.end_norm(self.given_start(states_BTD, start_BSD).tanh())
        logits_BST = self.end(states_BSTD)[..., 0].float().expand(-1, starts_BS.shape[1], -1)
        return logits_BST.masked_fill(~allowed_BT[:, None], BLOCKED).log_softmax(-1)

    def given_start(self, states_BTD: Tensor, start_BSD: Tensor) -> Tensor:
        return self.end_hidden(torch.cat(torch.broadcast_tensors(states_BTD[:, None], start_BSD[:, :, None]), -1))

    def no_answer_logit(self, states_BTD: Tensor, start_log_probs_BT: Tensor, cls_B: Tensor) -> Tensor:
        """From <cls> and the states averaged by start probability. The true start is not known when predicting."""
        start_BD = (start_log_probs_BT.exp()[..., None] * states_BTD).sum(1)
        cls_BD = states_BTD.gather(1, cls_B[:, None, None].expand(-1, -1, states_BTD.shape[2]))[:, 0]
        hidden_BD = self.no_answer_hidden(torch.cat([start_BD, cls_BD], -1)).tanh()
        return self.no_answer(self.dropout(hidden_BD))[:, 0].float()


_HEADS = {"sequence": SequenceHead, "choice": SequenceHead, "token": TokenHead, "span": SpanHead}


def make_head(network: NetworkConfig, config: HeadConfig) -> TaskHead:
    head = _HEADS[config.kind](network, config)
    initialise(head)
    return head
