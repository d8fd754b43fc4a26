"""Frozen models whose predictions serve as labels: a masked model's in gaps, and a decoder's from left to right.

A teacher gives `taught_BP`, the targets that it can label, and a distribution over the student's tokens for each.
"""

import math
from itertools import accumulate

import torch
from torch import Tensor

from permlm.engine.model import Model
from permlm.model.batch import Batch, pad
from permlm.text.tokenizer import Tokenizer

_TAUGHT_STEPS = 3  # of each gap; each costs a pass
_LEAST_CONTEXT = 2  # tokens; with fewer, a decoder expects the start of a web page, and not of a sentence
_MOST_GROWTH = 1.15  # of a row in another tokenizer's tokens; one row full of digits would pad all the others
_LEAST_UNTAUGHT_WEIGHT = 0.2


class MaskedTeacher:
    """It predicts from the same tokens as the student sees. One pass labels all the targets of one rank."""

    def __init__(self, model: Model) -> None:
        self.model = model

    @torch.no_grad()
    def teach(self, inputs: Batch, counted_BP: Tensor) -> tuple[Tensor, Tensor]:
        model, ranks_BT, targets_BP = self.model, inputs.ranks, inputs.targets
        assert ranks_BT is not None and targets_BP is not None
        ranks_BP = ranks_BT.gather(1, targets_BP)
        taught_BP = counted_BP & (ranks_BP >= 1) & (ranks_BP <= _TAUGHT_STEPS)
        steps_S11 = torch.arange(1, _TAUGHT_STEPS + 1, device=ranks_BT.device)[:, None, None]
        tokens_SBT = inputs.tokens.where(ranks_BT < steps_S11, model.tokenizer.special.mask)
        states_SBTD = model.network(Batch(tokens_SBT.flatten(0, 1))).content.unflatten(0, tokens_SBT.shape[:2])
        rows_P, columns_P = taught_BP.nonzero()[:, 0], targets_BP[taught_BP]
        return taught_BP, model.log_probs(states_SBTD[ranks_BT[rows_P, columns_P] - 1, rows_P, columns_P]).exp()


class DecoderTeacher:
    """It labels the rows that run from left to right, and has the student's tokenizer."""

    def __init__(self, model: Model) -> None:
        self.model = model

    @torch.no_grad()
    def teach(self, inputs: Batch, counted_BP: Tensor) -> tuple[Tensor, Tensor]:
        assert inputs.ranks is not None and inputs.targets is not None
        forwards_B1 = (inputs.ranks.diff() >= 0).all(1, keepdim=True)
        return self._teach(inputs.tokens, inputs.targets, counted_BP & forwards_B1)

    def _teach(self, tokens_BT: Tensor, targets_BP: Tensor, taught_BP: Tensor) -> tuple[Tensor, Tensor]:
        ranks_BT = torch.arange(tokens_BT.shape[1], device=tokens_BT.device).expand_as(tokens_BT)
        states_BPD, _ = self.model.target_states(Batch(tokens_BT, ranks_BT, targets_BP))
        return taught_BP, self.model.log_probs(states_BPD[taught_BP]).exp()


class ForeignTeacher(DecoderTeacher):
    """A decoder with a tokenizer of its own, which reads the student's text in its own tokens.

    It labels a target only where both tokenizers cut out the same piece, and says which of the pieces that both have
    was likely there. How likely all other pieces are is learned from the true tokens.
    """

    def __init__(self, model: Model, student: Model) -> None:
        super().__init__(model)
        self.surfaces, self.vocab_size = student.tokenizer.surfaces, student.network.config.vocab_size
        self.shared = _shared_pieces(model.tokenizer, student.tokenizer)
        self.own_S, self.students_S = model.send(
            torch.tensor(list(self.shared.items()), dtype=torch.long).view(-1, 2)
        ).T

    def _teach(self, tokens_BT: Tensor, targets_BP: Tensor, taught_BP: Tensor) -> tuple[Tensor, Tensor]:
        ids, places = zip(*map(self._reread, tokens_BT.tolist()), strict=True)
        own_BP = self.model.send(pad(places)).gather(1, targets_BP)
        taught_BP, own_PV = super()._teach(self.model.send(pad(ids)), own_BP, taught_BP & (own_BP > _LEAST_CONTEXT))
        shared_PS = torch.nn.functional.normalize(own_PV[:, self.own_S], p=1)
        return taught_BP, own_PV.new_zeros(len(own_PV), self.vocab_size).index_add(1, self.students_S, shared_PS)

    def _reread(self, tokens: list[int]) -> tuple[list[int], list[int]]:
        """The teacher's ids for a row, and the place among them of each of the student's tokens, or 0."""
        tokenizer, limit = self.model.tokenizer, self.model.network.config.position_limit
        pieces = ["", *(self.surfaces[token] or "\n" for token in tokens[1:])]
        ids, offsets = tokenizer.tokenize("".join(pieces))
        ids = [tokenizer.special.cls, *ids][: math.ceil(_MOST_GROWTH * len(tokens))][:limit]
        places = {(offsets[place - 1][1], self.shared.get(ids[place])): place for place in range(1, len(ids))}
        return ids, [places.get(key, 0) for key in zip(accumulate(map(len, pieces)), tokens, strict=True)]


def _shared_pieces(teacher: Tokenizer, student: Tokenizer) -> dict[int, int]:
    """The student's id for each of the teacher's. Tokenizers group digits, spaces and bytes too differently."""
    students = {
        text: token
        for token, text in enumerate(student.surfaces)
        if text.strip() and "\ufffd" not in text and not any(map(str.isdigit, text))
    }
    return {token: students[text] for token, text in enumerate(teacher.surfaces) if text in students}


Teacher = MaskedTeacher | DecoderTeacher


def distillation_loss(
    log_probs_PV: Tensor, truth_P: Tensor, taught_P: Tensor, labels_SV: Tensor, share: float
) -> Tensor:
    """The summed cross entropy. `labels_SV` has a row for each taught target, and is `share` of its label.

    A true token is a far noisier label than a distribution, so at full weight the few untaught targets would drown
    the others. They count only as much as the true token does in a taught target.

    A teacher with another tokenizer knows only some tokens, and the true token is untaught whenever it is not among
    them. So the choice between known and unknown tokens gets the same low weight, or the unknown ones would grow rare.
    """
    untaught_weight = max(1 - share, _LEAST_UNTAUGHT_WEIGHT)
    true_P, log_probs_SV = log_probs_PV.gather(1, truth_P[:, None])[:, 0], log_probs_PV[taught_P]
    taught_S = share * (labels_SV * log_probs_SV).sum(1) + (1 - share) * true_P[taught_P]
    known_S = log_probs_SV.masked_fill(labels_SV == 0, -torch.inf).logsumexp(1)
    return -(taught_S - (1 - untaught_weight) * known_S).sum() - untaught_weight * true_P[~taught_P].sum()
