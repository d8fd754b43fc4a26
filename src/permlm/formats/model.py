"""A model, whatever format it came from: a network, its tokenizer, and what is known of its training."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from permlm.errors import PermlmError, require
from permlm.model.config import NetworkConfig
from permlm.model.heads import HeadConfig, TaskHead, make_head
from permlm.model.network import Network
from permlm.model.objectives import Objective
from permlm.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Pretraining:
    """How the weights were pretrained, as far as using them depends on it."""

    objective: Objective = "plm"
    seq_len: int = 512
    mem_len: int = 0
    text_end: int | None = None  # the token that it has learned to expect between texts; None for foreign weights
    earlier_seq_len: int = 0  # the longest window of the pretraining that --init continued

    @property
    def longest_seq_len(self) -> int:
        return max(self.seq_len, self.earlier_seq_len)

    def __post_init__(self) -> None:
        require(self.objective in ("plm", "clm", "mlm"), f"unknown objective {self.objective!r}")
        require(self.seq_len > 0 and self.mem_len >= 0, "seq_len must be above 0, and mem_len at least 0")


@dataclass
class Model:
    network: Network
    tokenizer: Tokenizer
    pretraining: Pretraining
    head: TaskHead | None = None
    card: dict[str, Any] = field(default_factory=dict)  # settings and results of the run that made it
    dtype: torch.dtype = torch.float32  # of the arithmetic

    def modules(self) -> nn.ModuleDict:
        return nn.ModuleDict({"network": self.network} | ({} if self.head is None else {"task": self.head}))

    def weights(self) -> dict[str, Tensor]:
        """Every weight once, under our names."""
        return {name: parameter.detach() for name, parameter in self.modules().named_parameters()}

    @property
    def framed(self) -> bool:
        """Whether text stands between [CLS] and [SEP], as the BERT family expects."""
        return not self.network.config.relative and self.tokenizer.special.layout != "xlnet"

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.network.device.type, self.dtype, enabled=self.dtype != torch.float32)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """No gradients and no dropout, in the model's precision. Clone a tensor made here before a user gets it."""
        was_training = self.network.training
        if was_training:
            self.modules().eval()
        try:
            with torch.inference_mode(), self.autocast():
                yield
        finally:
            if was_training:
                self.modules().train()


class _NoInitialisation(TorchFunctionMode):
    """Drawing random numbers on the meta device does nothing, but takes seconds of imports to do it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return None if getattr(func, "__module__", None) == "torch.nn.init" else func(*args, **kwargs or {})


def skeleton(config: NetworkConfig, tokenizer: Tokenizer, pretraining: Pretraining, head: HeadConfig | None) -> Model:
    """A model whose weights have shapes but take no memory yet."""
    require(
        tokenizer.vocab_size <= config.vocab_size,
        f"the tokenizer has {tokenizer.vocab_size:,} tokens, but the embedding has only {config.vocab_size:,} rows",
    )
    with torch.device("meta"), _NoInitialisation():
        return Model(Network(config), tokenizer, pretraining, None if head is None else make_head(config, head))


def fill_weights(model: Model, weights: Mapping[str, Tensor], source: object) -> Model:
    """Give a skeleton all of its weights, without copying them."""
    modules = model.modules()
    for name, expected in list(modules.named_parameters()):
        if name not in weights:
            raise PermlmError(f"{source} lacks the tensor {name}")
        tensor = check_tensor(weights[name], expected.shape, name, source)
        owner, _, leaf = name.rpartition(".")
        setattr(modules.get_submodule(owner), leaf, nn.Parameter(tensor.float().contiguous()))
    modules.eval()
    return model


def check_tensor(tensor: Tensor, shape: tuple[int, ...], name: str, source: object) -> Tensor:
    require(tensor.shape == shape, f"{source}: {name} has shape {list(tensor.shape)}, but should have {list(shape)}")
    require(tensor.is_floating_point(), f"{source}: {name} holds {tensor.dtype}, and quantised weights are not read")
    require(tensor.sum(dtype=torch.float32).isfinite(), f"{source}: {name} holds values that are not finite")
    return tensor


def rebuilt(model: Model, config: NetworkConfig, weights: Mapping[str, Tensor]) -> Model:
    """The model under another configuration. Weights for which that has no place are left behind."""
    head = None if model.head is None else model.head.config
    return fill_weights(skeleton(config, model.tokenizer, model.pretraining, head), weights, "the model")
