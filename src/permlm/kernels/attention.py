"""`Attention.attend`, by the fastest kernel that can do the work. The order is compiled, tiled, fused."""

import torch
from torch import Tensor, nn

from permlm.kernels.cpu import native
from permlm.kernels.cpu.dropout import is_training
from permlm.kernels.cpu.tiled import attend_tiled
from permlm.kernels.cuda.fused import attend_fused
from permlm.kernels.operands import once_per_layout, operands_of, terms_of
from permlm.kernels.overrides import is_untouched
from permlm.model.attention import Attention, AttentionLayout
from permlm.model.cache import KeyValues

Result = tuple[Tensor, Tensor | None]


def attend(self: Attention, query_BNQH: Tensor, seen: KeyValues, layout: AttentionLayout) -> Result:
    if layout.need_weights or not is_untouched(self.dropout, nn.Dropout):  # no kernel keeps the weights
        return Attention.attend(self, query_BNQH, seen, layout)
    if not query_BNQH.is_cpu or torch.compiler.is_compiling():  # the tiles depend on the data, and would not compile
        return fused(self, query_BNQH, seen, layout)
    return compiled(self, query_BNQH, seen, layout)


def compiled(self: Attention, query_BNQH: Tensor, seen: KeyValues, layout: AttentionLayout) -> Result:
    operands = [query_BNQH, *operands_of(self, seen)]
    if self.right_gate is not None:
        return tiled(self, query_BNQH, seen, layout)
    if native.can_attend(operands, layout):
        return native.attend(operands, layout, dropout_rate(self)), None
    if torch.is_autocast_enabled("cpu") and native.is_built():
        with torch.autocast("cpu", enabled=False):  # on a CPU, attention is float32 in every precision
            if native.can_attend(operands := [x.float() for x in operands], layout):
                return native.attend(operands, layout, dropout_rate(self)).to(query_BNQH.dtype), None
    return tiled(self, query_BNQH, seen, layout)


def tiled(self: Attention, query_BNQH: Tensor, seen: KeyValues, layout: AttentionLayout) -> Result:
    if self.right_gate is not None:
        return fused(self, query_BNQH, seen, layout)
    return _finished(attend_tiled(terms_of(self, query_BNQH, seen, layout), layout, dropout_rate(self)), layout)


def fused(self: Attention, query_BNQH: Tensor, seen: KeyValues, layout: AttentionLayout) -> Result:
    terms = terms_of(self, query_BNQH, seen, layout)
    return _finished(attend_fused(terms, layout, dropout_rate(self), self.right_gate), layout)


def dropout_rate(attention: Attention) -> float:
    return attention.dropout.p if is_training(attention.dropout) else 0.0


def _finished(result_BNQH: Tensor, layout: AttentionLayout) -> Result:
    """Zero the result of a query that may see no key: the kernel averaged all keys, its own token included."""
    sees_any_BQ11 = _sees_any(layout)
    if sees_any_BQ11 is None:
        return result_BNQH, None
    return (result_BNQH.transpose(1, 2) * sees_any_BQ11).transpose(1, 2), None


@once_per_layout
def _is_windowed(layout: AttentionLayout) -> bool:
    """Whether a local window may hide any key. On a GPU it is assumed to, since checking would force a sync."""
    if layout.window is None or not layout.keys.positions.is_cpu or torch.compiler.is_compiling():
        return layout.window is not None
    lowest, highest = torch.cat([layout.queries.positions, layout.keys.positions], 1).aminmax()
    return bool(highest - lowest > layout.window)


@once_per_layout
def _sees_any(layout: AttentionLayout) -> Tensor | None:
    """Whether each query sees any key. None if all do, which is checked on a CPU only: a GPU would have to sync."""
    sees_any_BQ = layout.keys.ranks.amin(1, keepdim=True) <= layout.queries.ranks
    if _is_windowed(layout):
        sees_any_BQ = layout.visible()[:, 0].any(2)
    all_do = sees_any_BQ.is_cpu and not torch.compiler.is_compiling() and sees_any_BQ.all()
    return None if all_do else sees_any_BQ[..., None, None]
