"""What a model predicts at each target of an order, and the attention of one head, term by term."""

from dataclasses import dataclass, replace
from threading import get_ident
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from permlm.engine.abilities import Abilities
from permlm.engine.model import Model
from permlm.engine.modes import answering
from permlm.engine.requests import ScoringRequest
from permlm.engine.scoring import batch_of, passes
from permlm.errors import UnsupportedError
from permlm.kernels.operands import other_segment, terms_of
from permlm.messages import arg
from permlm.model.attention import Attention, AttentionLayout, gate_scores, sinusoid_index
from permlm.model.cache import KeyValues
from permlm.model.objectives import Objective
from permlm.model.ranks import distances
from permlm.settings import check_number
from permlm.studies.explain.order import Order


@dataclass(frozen=True)
class Inspection:
    objective: Objective
    layer: int  # from 1, as is the head
    head: int
    ids: list[int]  # all that the network read: the text, and the frame of a BERT-family model
    keys: list[str]  # the texts of those ids, and then any placeholders
    targets: list[int]  # indices into the ids
    log_probs: list[float]  # of each target's own token
    best: list[list[tuple[str, float]]]  # each target's likeliest tokens, with their probabilities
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
        self.model.network.require_head()
        check_number("layer", self.layer, 1, config.n_layers)
        check_number("head", self.head, 1, config.n_heads)
        check_number("top", self.top, 1, min(20, self.model.tokenizer.vocab_size))
        if self.second_segment is not None and not config.has_segments:
            raise UnsupportedError(f"this model has no segments: leave out {arg('second_segment')}")

    @classmethod
    def of(cls, model: Model, layer: int | None, head: int | None, top: int | None, second_segment: int | None) -> Self:
        given = {"layer": layer, "head": head, "top": top}
        defaults = {"layer": model.network.config.n_layers, "head": 1, "top": 3}
        values = defaults | {name: value for name, value in given.items() if value is not None}
        return cls(model, second_segment=second_segment, **values)

    def only_orders(self, text_ids: list[int]) -> list[str]:
        """A clm model has just the one. Any other has no such list."""
        return [] if Abilities.of(self.model).fills_gaps else [",".join(str(n + 1) for n in range(len(text_ids)))]

    def tokens_of(self, text: str) -> list[str]:
        """A token that holds only some of a character's bytes is shown as that character, and a mark."""
        ids, offsets = self.model.tokenizer.tokenize(text)
        shown = zip(map(self._text_of, ids), (text[start:end].strip() for start, end in offsets), strict=True)
        return [f"{typed}…" if "\ufffd" in own and "\ufffd" not in typed else own for own, typed in shown]

    def _text_of(self, token: int) -> str:
        """Without the space before it, unless it is nothing else."""
        tokenizer = self.model.tokenizer
        text = tokenizer.piece(token) if token in tokenizer.special.all else tokenizer.continuation([token])
        return text.lstrip(" ") or " "

    def __call__(self, text_ids: list[int], order: Order) -> Inspection:
        model = self.model
        abilities = Abilities.of(model)
        before, after = abilities.window_opening, abilities.gap_closing
        ids, targets = before + text_ids + after, [len(before) + index for index in order.targets]
        segments = None
        if self.second_segment is not None:
            check_number("second_segment", self.second_segment, 2, len(text_ids))
            segments = (torch.arange(len(ids)) >= len(before) + self.second_segment - 1).long()[None]
        with answering(model):
            parts = [
                self._pass(part, segments) for part in passes(model, ScoringRequest(np.array(ids), np.array(targets)))
            ]
            found = {name: torch.cat([part[name] for part in parts]).float().cpu() for name in parts[0]}
        log_probs_PV, seen, weights = (found.pop(name) for name in ("log_probs", "visible", "weights"))
        likeliest = zip(*log_probs_PV[:, : model.tokenizer.vocab_size].topk(self.top), strict=True)
        placeholders = [model.tokenizer.special.mask] * (seen.shape[1] - len(ids))
        return Inspection(
            model.objective,
            self.layer,
            self.head,
            ids,
            [*map(self._text_of, before), *order.tokens, *map(self._text_of, after + placeholders)],
            targets,
            log_probs_PV[range(len(targets)), [ids[at] for at in targets]].tolist(),
            [list(zip(map(self._text_of, tokens.tolist()), x.exp().tolist(), strict=True)) for x, tokens in likeliest],
            seen.bool().numpy(),
            (weights * seen).numpy(),
            {name: term.numpy() for name, term in found.items()},
        )

    def _pass(self, request: ScoringRequest, segments: Tensor | None) -> dict[str, Tensor]:
        """Each tensor has a row for each of the request's targets."""
        model, calls = self.model, dict[int, Any]()  # by thread, since others may be running the same layer
        attention = model.network.layers[self.layer - 1].attention
        with attention.register_forward_pre_hook(lambda _, arguments: calls.update({get_ident(): arguments})):
            states_BPD, _ = model.target_states(replace(batch_of(model, [request]), segments=segments))
        x_BQD, content_BTD, past, layout = calls[get_ident()]
        # The state that predicts a target: its query stream, its mask token, or the token before it.
        rows = request.order - model.objective.shift
        if model.objective.uses_query_stream:
            rows = layout.n_content + np.arange(len(request.order))
        rows_P = torch.as_tensor(rows, device=x_BQD.device)
        query_BNQH, seen = attention.project(x_BQD, content_BTD, past, layout)
        terms = split_scores(attention, query_BNQH, seen, layout)
        found = {name: x[0, self.head - 1, rows_P] for name, x in terms.items()}
        visible_PK = layout.visible()[0, 0, rows_P] & (rows_P >= 0)[:, None]
        return found | {"visible": visible_PK, "log_probs": model.log_probs(states_BPD[0])}


def split_scores(
    attention: Attention, query_BNQH: Tensor, seen: KeyValues, layout: AttentionLayout
) -> dict[str, Tensor]:
    """The network's own weights, and its score multiplied out: (q + u)·k + (q + v)·r = q·k + q·r + u·k + v·r."""
    scale = attention.config.head_width**-0.5
    _, weights_BNQK = attention.attend(query_BNQH, seen, replace(layout, need_weights=True))
    assert weights_BNQK is not None
    found = {"weights": weights_BNQK, "content_on_content": scale * query_BNQH @ seen.key.mT}
    if attention.right_gate is not None:
        found["right_gate"] = gate_scores(attention.right_gate, layout)
    if seen.distance_key is None:
        return found
    u_N1H, v_N1H = scale * attention.biases.content[:, None], scale * attention.biases.position[:, None]
    index_BQK = sinusoid_index(distances(layout.queries, layout.keys), layout.max_distance)
    distance_key_BNQKH = seen.distance_key[:, index_BQK].transpose(0, 1)
    segment_BNQ = terms_of(attention, query_BNQH, seen, layout).segment_score
    other_B1QK, segment_BNQK = other_segment(layout.queries, layout.keys), torch.zeros_like(weights_BNQK)
    if segment_BNQ is not None and other_B1QK is not None:
        segment_BNQK = segment_BNQ[..., None] * other_B1QK
    return found | {
        "content_on_position": (scale * query_BNQH[..., None, :] * distance_key_BNQKH).sum(-1),
        "u_on_content": (u_N1H @ seen.key.mT).expand_as(weights_BNQK),
        "v_on_position": (v_N1H[:, None] * distance_key_BNQKH).sum(-1),
        "segment": segment_BNQK,
    }
