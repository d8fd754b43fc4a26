"""Turning gradients into an update: parameter groups, loss scaling, clipping, and AdamW or Muon."""

import re
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from permlm.engine.model import Model
from permlm.training.config import TrainingConfig
from permlm.training.muon import Muon
from permlm.training.state_files import SavedState

ADAMW_SHARE = 0.3  # of Muon's rate, for the weights that Muon leaves to AdamW
MAX_GRADIENT_NORM = 1.0
_SCALER = "optimizer/scaler"


class Optimizer:
    def __init__(self, model: Model, config: TrainingConfig) -> None:
        self.parameters = {name: weight for name, weight in model.modules().named_parameters() if weight.requires_grad}
        grouped = defaultdict(list)
        for name, parameter in self.parameters.items():
            is_matrix = parameter.ndim == 2 and name.endswith(".weight")
            by_muon = config.optimizer == "muon" and is_matrix and name.startswith("network.layers.")
            rate = config.lr * config.layer_decay ** _depth(name, model.network.config.n_layers)
            if config.head_lr and name.startswith("task."):
                rate = config.head_lr
            if config.optimizer == "muon" and not by_muon:
                rate *= ADAMW_SHARE
            grouped[by_muon, rate, config.weight_decay * is_matrix].append(parameter)
        groups: dict[bool, list[dict[str, Any]]] = {False: [], True: []}
        for (by_muon, rate, decay), members in grouped.items():
            groups[by_muon].append({"params": members, "lr": rate, "peak": rate, "weight_decay": decay})
        in_half = model.network.device.type == "cuda" and model.dtype in (torch.bfloat16, torch.float16)
        self.parts: list[torch.optim.Optimizer] = [
            *([torch.optim.AdamW(groups[False], betas=(0.9, config.adam_beta2), fused=True)] if groups[False] else []),
            *([Muon(groups[True], torch.bfloat16 if in_half else torch.float32)] if groups[True] else []),
        ]
        # PyTorch's own first scale overflows, which would cost a short run its first steps.
        self.scaler = torch.amp.GradScaler(model.network.device.type, 2.0**10, enabled=model.dtype == torch.float16)

    def backward(self, loss: Tensor) -> None:
        self.scaler.scale(loss).backward()

    def clip(self) -> Tensor:
        """Bound the gradient, and give the norm that it had."""
        for part in self.parts:
            self.scaler.unscale_(part)
        norm = torch.nn.utils.clip_grad_norm_(self.parameters.values(), MAX_GRADIENT_NORM)
        return norm.full_tensor() if isinstance(norm, DTensor) else norm

    def step(self, rate_factor: float, finite: bool) -> bool:
        """Update the weights if the gradient is `finite`. False means that the run cannot go on."""
        for part in self.parts:
            for group in part.param_groups:
                group["lr"] = group["peak"] * rate_factor
            if finite:
                part.step()
            part.zero_grad()
        self.scaler.update()
        # In fp16 an overflow just lowers the loss scale. It is fatal once that scale has fallen below 1.
        return finite or (self.scaler.is_enabled() and self.scaler.get_scale() >= 1)

    def state(self) -> dict[str, Tensor]:
        tensors = {
            f"optimizer/{name}/{key}": value
            for name, parameter in self.parameters.items()
            for part in self.parts
            for key, value in part.state.get(parameter, {}).items()
        }
        if scaler := self.scaler.state_dict():
            tensors[_SCALER] = torch.tensor([scaler["scale"], scaler["_growth_tracker"]], dtype=torch.float64)
        return tensors

    def restore(self, saved: SavedState) -> None:
        owners = {weight: part for part in self.parts for group in part.param_groups for weight in group["params"]}
        tensors = {}
        for path, value in saved.whole.items():
            if path == _SCALER and self.scaler.is_enabled():
                scale, streak = map(float, value)
                self.scaler.load_state_dict(self.scaler.state_dict() | {"scale": scale, "_growth_tracker": int(streak)})
            elif path.startswith("optimizer/") and path != _SCALER:
                _, name, key = path.split("/")
                parameter = self.parameters[name]
                empty = torch.empty_like(parameter) if value.ndim else torch.empty((), device=parameter.device)
                tensors[path] = owners[parameter].state[parameter][key] = empty
        saved.load_into(tensors)


def _depth(name: str, n_layers: int) -> int:
    """0 for heads and the top layer, counting down to the embeddings."""
    if layer := re.match(r"network\.layers\.(\d+)\.", name):
        return n_layers - 1 - int(layer[1])
    return n_layers if name.startswith("network.embeddings.") else 0
