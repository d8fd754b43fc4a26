"""The loss of a student that has a teacher's label for some of its targets, and the true token for all."""

import torch
from torch import Tensor

_LEAST_UNTAUGHT_WEIGHT = 0.2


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
