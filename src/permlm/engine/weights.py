"""Building a model around weights that exist already, without initialising or copying them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from permlm.engine.model import Model
from permlm.engine.provenance import Pretraining
from permlm.errors import FormatError, UnsupportedError
from permlm.lazy import LazyTensor
from permlm.model.config import NetworkConfig
from permlm.model.heads import HeadConfig, make_head
from permlm.model.network import Network
from permlm.text.tokenizer import Tokenizer


class NoInitialisation(TorchFunctionMode):
    """Drawing random numbers on the meta device does nothing, but takes seconds of imports to do it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return None if getattr(func, "__module__", None) == "torch.nn.init" else func(*args, **kwargs or {})


def skeleton(config: NetworkConfig, tokenizer: Tokenizer, pretraining: Pretraining, head: HeadConfig | None) -> Model:
    """A model whose weights have shapes but take no memory yet."""
    FormatError.require(
        tokenizer.vocab_size <= config.vocab_size,
        f"the tokenizer has {tokenizer.vocab_size:,} tokens, but the embedding has only {config.vocab_size:,} rows",
    )
    with torch.device("meta"), NoInitialisation():
        return Model(Network(config), tokenizer, pretraining, None if head is None else make_head(config, head))


def fill_weights(model: Model, weights: Mapping[str, Tensor], source: object) -> Model:
    """Give a skeleton all of its weights, without copying them."""
    modules = model.modules()
    for name, expected in list(modules.named_parameters()):
        if name not in weights:
            raise FormatError(f"{source} lacks the tensor {name}")
        tensor = check_tensor(weights[name], expected.shape, name, source)
        owner, _, leaf = name.rpartition(".")
        setattr(modules.get_submodule(owner), leaf, nn.Parameter(tensor.float().contiguous()))
    modules.eval()
    return model


def check_tensor(tensor: Tensor, shape: tuple[int, ...], name: str, source: object) -> Tensor:
    FormatError.require(
        tensor.shape == shape, f"{source}: {name} has shape {list(tensor.shape)}, but should have {list(shape)}"
    )
    UnsupportedError.require(
        tensor.is_floating_point(), f"{source}: {name} holds {tensor.dtype}, and quantised weights are not read"
    )
    return tensor if isinstance(tensor, LazyTensor) else require_finite(tensor, name, source)


def require_finite(tensor: Tensor, name: str, source: object) -> Tensor:
    """A lazy tensor gets this check when it is read."""
    is_finite = not tensor.is_floating_point() or tensor.sum(dtype=torch.float32).isfinite()
    FormatError.require(is_finite, f"{source}: {name} holds values that are not finite")
    return tensor


def rebuilt(model: Model, config: NetworkConfig, weights: Mapping[str, Tensor]) -> Model:
    """The model under another configuration. Weights for which that has no place are left behind."""
    head = None if model.head is None else model.head.config
    new = skeleton(config, model.tokenizer, model.pretraining, head)
    new.embedding = model.embedding
    new.generation_config, new.tokenizer_config = model.generation_config, model.tokenizer_config
    return fill_weights(new, weights, "the model")
