"""R W_r of every layer. It depends on no text, so inference on a CPU keeps it from call to call."""

from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from permlm.kernels.cpu.dropout import is_training
from permlm.kernels.overrides import is_untouched
from permlm.kernels.precision import answering_in
from permlm.model.network import Network

_LONGEST_KEPT = 1024  # a distance; at `base` size its keys take 75 MB
_KEPT: WeakKeyDictionary[Network, dict[int, tuple[Tensor, list[Tensor]]]] = WeakKeyDictionary()


def distance_keys(self: Network, max_distance: int) -> list[Tensor]:
    if not _can_keep(self) or max_distance >= _LONGEST_KEPT:
        return Network.distance_keys(self, max_distance)
    # The cache is valid while the weights' row sums are unchanged. PyTorch's version counter misses some changes.
    sums = torch.cat([layer.attention.distance.weight.sum(1) for layer in self.layers])
    # The keys are sliced from those of the next power of two, so that results never depend on earlier calls.
    longer, kept = 1 << max_distance.bit_length(), _KEPT.setdefault(self, {})
    kept_sums, keys = kept.get(longer, (None, []))
    if kept_sums is None or kept_sums.dtype != sums.dtype or not torch.equal(kept_sums, sums):
        with answering_in(None):  # in float32, since all precisions share this cache
            keys = Network.distance_keys(self, longer)
        kept[longer] = sums, keys
    return [key_NRH[:, longer - max_distance : longer + max_distance + 1] for key_NRH in keys]


def _can_keep(network: Network) -> bool:
    if torch.is_grad_enabled() or torch.is_autocast_enabled("cpu") or torch.compiler.is_compiling():
        return False
    if not is_untouched(network.dropout, nn.Dropout) or (is_training(network.dropout) and network.dropout.p):
        return False
    projections = [layer.attention.distance for layer in network.layers]
    return all(is_untouched(x, nn.Linear) and type(x.weight) is nn.Parameter and x.weight.is_cpu for x in projections)
