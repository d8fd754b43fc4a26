"""What a model predicts at each target of an order, and the attention of one head, term by term."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from permlm.errors import require
from permlm.formats.model import Model
from permlm.inference.questions import Question, batch_of, distributions, passes, predicting_states
from permlm.inference.reading import closing, opening
from permlm.model.attention import Attention, relative_scores
from permlm.model.cache import LayerCache
from permlm.model.network import NO_HEAD
from permlm.model.objectives import Objective
from permlm.model.positions import sinusoid_index
from permlm.model.sight import Sight
from permlm.settings import check_number
from permlm.studies.explain.order import Order


@dataclass(frozen=True)
class Inspection:
    objective: Objective
    layer: int  # from 1, as is the head
    head: int
    ids: list[int]  # all that the network read: the text, and the frame of a BERT-family model
    keys: list[str]  # the pieces of those ids
    targets: list[int]  # indices into the ids
    log_probs: list[float]  # of each target's own token
    best: list[list[tuple[str, float]]]  # each target's likeliest pieces, with their probabilities
    visible: np.ndarray  # [targets, keys], as are the weights and each term
    weights: np.ndarray
    terms: dict[str, np.ndarray]  # their sum is the score

    def as_json(self) -> dict[str, Any]:
        predictions = [
            {"token": self.keys[at], "log_prob": own, "best": [{"token": x, "probability": p} for x, p in best]}
            for at, own, best in zip(self.targets, self.log_probs, self.best, strict=True)
        ]
        attention = {"layer": self.layer, "head": self.head, "keys": self.keys, "weights": self.weights.tolist()}
        attention |= {"visible": self.visible.astype(int).tolist()}
        attention |= {"terms": {name: term.tolist() for name, term in self.terms.items()}}
        return {"ids": self.ids, "targets": self.targets, "predictions": predictions, "attention": attention}


@dataclass(frozen=True)
class Inspector:
    model: Model
    layer: int
    head: int
    top: int
    second_segment: int | None  # the position, from 1, at which it starts

    def __post_init__(self) -> None:
        config = self.model.network.config
        require(config.lm_head, NO_HEAD)
        check_number("layer", self.layer, 1, config.n_layers)
        check_number("head", self.head, 1, config.n_heads)
        check_number("top", self.top, 1, min(20, self.model.tokenizer.vocab_size))
        has_segments = config.relative or config.n_segments > 1
        require(self.second_segment is None or has_segments, "this model has no segments: leave out --second-segment")

    @classmethod
    def of(cls, model: Model, layer: int | None, head: int | None, top: int | None, second_segment: int | None) -> Self:
        given = {"layer": layer, "head": head, "top": top}
        defaults = {"layer": model.network.config.n_layers, "head": 1, "top": 3}
        values = defaults | {name: value for name, value in given.items() if value is not None}
        return cls(model, second_segment=second_segment, **values)

    def only_orders(self, text_ids: list[int]) -> list[str]:
        """A clm model has just the one. Any other has no such list."""
        return [",".join(str(n + 1) for n in range(len(text_ids)))] * (self.model.pretraining.objective == "clm")

    def __call__(self, text_ids: list[int], order: Order) -> Inspection:
        model, piece = self.model, self.model.tokenizer.piece
        before = opening(model) * model.framed
        after = closing(model) * (model.pretraining.objective != "clm")
        ids, targets = before + text_ids + after, [len(before) + index for index in order.targets]
        segments = None
        if self.second_segment is not None:
            check_number("second_segment", self.second_segment, 2, len(text_ids))
            segments = (torch.arange(len(ids)) >= len(before) + self.second_segment - 1).long()[None]
        with model.evaluating():
            parts = [
                self._pass(part, segments) for part, _ in passes(model, Question(np.array(ids), np.array(targets)))
            ]
            found = {name: torch.cat([part[name] for part in parts]).float().cpu() for name in parts[0]}
        log_probs_PV, visible, weights = (found.pop(name) for name in ("log_probs", "visible", "weights"))
        likeliest = zip(*log_probs_PV[:, : model.tokenizer.vocab_size].topk(self.top), strict=True)
        return Inspection(
            model.pretraining.objective,
            self.layer,
            self.head,
            ids,
            [piece(token) for token in ids],
            targets,
            log_probs_PV[range(len(targets)), [ids[at] for at in targets]].tolist(),
            [list(zip(map(piece, tokens.tolist()), x.exp().tolist(), strict=True)) for x, tokens in likeliest],
            visible.bool().numpy(),
            (weights * visible).numpy(),
            {name: term.numpy() for name, term in found.items()},
        )

    def _pass(self, question: Question, segments: Tensor | None) -> dict[str, Tensor]:
        """Each tensor has a row for each of the question's targets."""
        model, calls = self.model, []
        attention = model.network.get_submodule(f"layers.{self.layer - 1}.attention")
        assert isinstance(attention, Attention)
        with attention.register_forward_pre_hook(lambda _, arguments: calls.append(arguments)):
            states_BPD, _ = predicting_states(model, replace(batch_of(model, [question]), segments=segments))
        x_BQD, seen, sight, *_ = calls[0]
        # The state that predicts a target: its query stream, its mask token, or the token before it.
        rows = {"plm": sight.n_content + np.arange(len(question.order)), "mlm": question.order}
        rows_P = torch.as_tensor(rows.get(model.pretraining.objective, question.order - 1), device=x_BQD.device)
        found = {name: x[0, self.head - 1, rows_P] for name, x in split_scores(attention, x_BQD, seen, sight).items()}
        visible_PK = sight.visible_BQK[0, rows_P] & (rows_P >= 0)[:, None]
        return found | {"visible": visible_PK, "log_probs": distributions(model, states_BPD[0])}


def split_scores(attention: Attention, x_BQD: Tensor, seen: LayerCache, sight: Sight) -> dict[str, Tensor]:
    """The network's own weights, and its score multiplied out: (q + u)·k + (q + v)·r = q·k + q·r + u·k + v·r."""
    terms = attention.terms(attention.queries(x_BQD), seen, with_segments=sight.other_segment_BQK is not None)
    content_BNQK = terms.content_query @ terms.key.mT
    weights = {"weights": (content_BNQK + relative_scores(terms, sight)).softmax(-1)}
    if terms.distance_key is None:
        return weights | {"content_on_content": content_BNQK}
    scale = attention.config.head_width**-0.5
    u_N1H, v_N1H = scale * attention.biases.content[:, None], scale * attention.biases.position[:, None]
    query_BNQH = terms.content_query - u_N1H
    distance_key_BNQKH = terms.distance_key[:, sinusoid_index(sight.distance_BQK, sight.reach)].transpose(0, 1)
    segment_BNQK = torch.zeros_like(content_BNQK)
    if terms.segment_score is not None and sight.other_segment_BQK is not None:
        segment_BNQK = terms.segment_score[..., None] * sight.other_segment_BQK[:, None]
    return weights | {
        "content_on_content": query_BNQH @ terms.key.mT,
        "content_on_position": (query_BNQH[..., None, :] * distance_key_BNQKH).sum(-1),
        "u_on_content": (u_N1H @ terms.key.mT).expand_as(content_BNQK),
        "v_on_position": (v_N1H[:, None] * distance_key_BNQKH).sum(-1),
        "segment": segment_BNQK,
    }
