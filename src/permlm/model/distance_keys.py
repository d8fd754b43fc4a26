"""R W_r of every layer. It depends on no text, so inference on a CPU keeps it from call to call."""

from collections.abc import Sequence

import torch
from torch import Tensor

from permlm.model.attention import Attention
from permlm.model.dropout import dropout
from permlm.model.positions import sinusoids

_LONGEST_KEPT = 1024  # a reach; at `base` size its keys take 75 MB


def _project(attentions: Sequence[Attention], reach: int, rate: float) -> list[Tensor]:
    weight = attentions[0].distance.weight
    sinusoids_RD = dropout(sinusoids(reach, weight.shape[1], weight.device).to(weight.dtype), rate)
    return [attention.distance_keys(sinusoids_RD) for attention in attentions]


class DistanceKeys:
    def __init__(self) -> None:
        self._kept: dict[int, tuple[Tensor, list[Tensor]]] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy of a network starts with none."""
        return type(self), ()

    def of(self, attentions: Sequence[Attention], reach: int, rate: float) -> list[Tensor]:
        """[N, R, H] for each layer."""
        weights = [attention.distance.weight for attention in attentions]
        is_special = (
            rate or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu") or torch.compiler.is_compiling()
        )
        if is_special or not weights[0].is_cpu or reach >= _LONGEST_KEPT:
            return _project(attentions, reach, rate)
        # Weights can be changed in ways that PyTorch does not count, so their row sums vouch for what is kept.
        sums = torch.cat([weight.sum(1) for weight in weights])
        # Always cut from the same longer reach, so that not even a last bit depends on the calls before.
        longer = 1 << reach.bit_length()
        kept_sums, keys = self._kept.get(longer, (None, []))
        if kept_sums is None or kept_sums.dtype != sums.dtype or not torch.equal(kept_sums, sums):
            keys = _project(attentions, longer, rate)
            self._kept[longer] = sums, keys
        return [key_NRH[:, longer - reach : longer + reach + 1] for key_NRH in keys]
