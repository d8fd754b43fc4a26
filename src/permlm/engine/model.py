"""A model, whatever format it came from: a network with its tokenizer and head, on a device and in a precision."""

from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn

from permlm.engine.allocator import FOR_INFERENCE, keep_freed_memory, release_freed_memory
from permlm.engine.provenance import Base, Embedding, Pretraining
from permlm.kernels import apply_kernels, rounded_forms
from permlm.kernels.cpu import native
from permlm.kernels.cuda import graphs
from permlm.kernels.cuda.attention import checked_attention
from permlm.kernels.overrides import override
from permlm.kernels.precision import rounded_once
from permlm.lazy import has_lazy_weights, load_weights, move_weights
from permlm.messages import note
from permlm.model.batch import Batch
from permlm.model.heads import TaskHead
from permlm.model.memory import Memory
from permlm.model.network import Network
from permlm.model.objectives import Objective, objective_named
from permlm.text.tokenizer import Tokenizer

Movable = TypeVar("Movable", bound=Any)

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "int8": torch.int8}
_DTYPES |= {"bfloat16": torch.bfloat16, "float16": torch.float16}  # as pickles and some stored runs name them


@dataclass
class Model:
    network: Network
    tokenizer: Tokenizer
    pretraining: Pretraining
    head: TaskHead | None = None
    card: dict[str, Any] = field(default_factory=dict)  # settings and results of the run that made it
    dtype: torch.dtype = torch.float32  # of the arithmetic
    base: Base | None = None  # while adapters are trained over weights that have a name
    embedding: Embedding | None = None
    # From a transformers folder, in its terms. The tokenizer's settings are those that only an export needs, such as
    # the chat template.
    generation_config: dict[str, Any] = field(default_factory=dict)
    tokenizer_config: dict[str, Any] = field(default_factory=dict)
    source: tuple[str, str | None] | None = None  # the name and the revision that open it again
    task: Any = None  # the Task that predicts, if a Python caller gave one. It is never stored
    is_unread: bool = False  # `read` has yet to be called
    replays: bool = False  # its decoding steps, as CUDA graphs
    in_training: bool = False  # its weights change between evaluations, so no rounded copy of them is kept

    def modules(self) -> nn.ModuleDict:
        return nn.ModuleDict({"network": self.network} | ({} if self.head is None else {"task": self.head}))

    def weights(self) -> dict[str, Tensor]:
        """Every weight once, under our names."""
        return {name: parameter.detach() for name, parameter in self.modules().named_parameters()}

    def trained_weights(self) -> dict[str, Tensor]:
        """All of them, unless adapters are being trained."""
        return {name: weight.detach() for name, weight in self.modules().named_parameters() if weight.requires_grad}

    @property
    def objective(self) -> Objective:
        return objective_named(self.pretraining.objective)

    @property
    def framed(self) -> bool:
        """Whether text always stands in the tokenizer's `frame`: between [CLS] and [SEP], or after a start token."""
        return not self.network.config.supports_memory and self.tokenizer.special.layout != "xlnet"

    def place(self, device: torch.device, precision: str | None = None, *, reads: bool = True) -> Self:
        """Make it ready to run: on its device, in its precision, with the fast kernels.

        Unless it `reads` its lazy weights now, they wait for a training run, or for the first answer.
        """
        move_weights(self.modules(), device)
        apply_kernels(self.modules())
        self.dtype = _DTYPES.get(precision or "", torch.float32)
        if self.dtype == torch.int8 and not (device.type == "cpu" and native.is_built()):
            note("Without permlm's compiled CPU kernels, int8 saves memory but not time")
        self.is_unread = has_lazy_weights(self.modules())
        if device.type == "cpu":
            keep_freed_memory(FOR_INFERENCE)
        return self.read() if reads else self

    def read(self) -> Self:
        """Read the lazy weights, to answer with. Of the matrices that get rounded, only the rounded form is kept."""
        if self.is_unread and not self.in_training:
            load_weights(self.modules(), but=[] if self.dtype == torch.float32 else self._round_matrices())
            release_freed_memory()
        self.is_unread = False
        return self

    def _round_matrices(self) -> list[Tensor]:
        """The largest go first, while there is the most room for their float32 form."""
        forms = rounded_forms(self.network, self.dtype)
        for number, weight in enumerate(sorted(forms, key=Tensor.numel, reverse=True)):
            for rounding in forms[weight]:
                rounded_once(weight, rounding)
            if number % 16 == 0:  # the float32 forms leave holes between the rounded ones
                release_freed_memory()
        return list(forms)

    def compile(self) -> Self:
        """Switch on the Triton attention and the CUDA graphs. A CPU has its compiled kernels anyway."""
        self.replays = graphs.can_record(self.network.device)
        if self.replays and self.network.config.relative:
            attend = checked_attention(self.network, self.dtype)
            for layer in self.network.layers:
                override(layer.attention, "attend", attend)
        return self

    def send(self, tensors: Movable) -> Movable:
        """A tensor or a batch on the model's device. A GPU need not finish its earlier work first."""
        device = self.network.device
        return tensors.to(device, non_blocking=device.type == "cuda")

    def target_states(self, batch: Batch, memory: Memory | None = None) -> tuple[Tensor, Memory | None]:
        """[B, P, D]: the state from which each target is predicted; and the next memory."""
        return self.objective.target_states(self.network, self.send(batch), self.tokenizer.special.mask, memory)

    def log_probs(self, states: Tensor) -> Tensor:
        return self.network.logits(states).float().log_softmax(-1)

    def autocast(self) -> torch.autocast:
        is_half = self.dtype in (torch.bfloat16, torch.float16)
        return torch.autocast(self.network.device.type, self.dtype if is_half else None, enabled=is_half)
