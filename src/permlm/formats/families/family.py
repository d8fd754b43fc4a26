"""What permlm needs to know of a transformers architecture, in order to read it and to write it."""

import re
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from torch import Tensor

from permlm.errors import UnsupportedError
from permlm.model.config import NetworkConfig
from permlm.model.heads import HeadConfig
from permlm.runtime.model import Model, Pretraining
from permlm.text.tokenizer import Tokenizer

ACTIVATIONS = {"relu": "relu", "gelu": "gelu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}
ACTIVATION_NAMES = {"relu": "relu", "gelu": "gelu", "gelu_tanh": "gelu_new"}
# The span head that is one matrix in transformers is split in two under these names while it is read or written.
SIMPLE_SPAN_HEAD = {"task.start": "qa_outputs.start", "task.end": "qa_outputs.end"}
HEAD_CLASSES = {
    "sequence": "ForSequenceClassification",
    "choice": "ForMultipleChoice",
    "token": "ForTokenClassification",
    "span": "ForQuestionAnswering",
}


class Family(ABC):
    model_type: ClassVar[str]
    architecture: ClassVar[dict[str, Any]]  # the fields of NetworkConfig that all its members share
    head_style: ClassVar[dict[str, Any]] = {}  # likewise of HeadConfig
    pads_left: ClassVar[bool] = False  # in transformers, whose heads then take the last token
    class_prefix: ClassVar[str]
    lm_class: ClassVar[str]
    body: ClassVar[str]  # the prefix of the encoder's tensors in a model with a head
    output_matrix: ClassVar[str]  # must equal the token embedding, where it is stored at all
    # From our names to theirs. "{}" stands for a layer's number, and a name covers all that lie below it.
    body_names: ClassVar[dict[str, str]]
    lm_names: ClassVar[dict[str, str]]

    @abstractmethod
    def read_config(self, settings: dict[str, Any], tokenizer: Tokenizer, lm_head: bool) -> NetworkConfig: ...

    @abstractmethod
    def write_config(self, config: NetworkConfig, head: HeadConfig | None) -> dict[str, Any]: ...

    @abstractmethod
    def head_names(self, head: HeadConfig) -> dict[str, str]: ...

    @abstractmethod
    def pretraining(self, config: NetworkConfig, settings: dict[str, Any]) -> Pretraining:
        """How weights that permlm did not train were pretrained."""

    def config(self, **values: Any) -> NetworkConfig:
        return NetworkConfig(family=self.model_type, **self.architecture | values)

    def read_head_style(self, settings: dict[str, Any]) -> dict[str, Any]:
        return self.head_style

    def head_class(self, head: HeadConfig) -> str:
        return self.class_prefix + HEAD_CLASSES[head.kind]

    def write_extras(self, model: Model, settings: dict[str, Any], tensors: dict[str, Tensor]) -> None:  # noqa: B027
        """Add what transformers expects besides the network's own settings and weights."""

    def their_shape(self, name: str, shape: tuple[int, ...], config: NetworkConfig) -> tuple[int, ...]:
        return shape

    def to_ours(self, name: str, tensor: Tensor) -> Tensor:
        return tensor

    def to_theirs(self, name: str, tensor: Tensor, config: NetworkConfig) -> Tensor:
        return tensor

    def their_name(self, name: str, head: HeadConfig | None) -> str:
        names = {f"network.{ours}": f"{self.body}.{theirs}" for ours, theirs in self.body_names.items()}
        names |= {f"network.{ours}": theirs for ours, theirs in self.lm_names.items()}
        names |= self.head_names(head) if head else {}
        layer = re.search(r"\d+", name)
        pattern = re.sub(r"\d+", "{}", name)
        ours = next(ours for ours in names if pattern == ours or pattern.startswith(ours + "."))
        return names[ours].format(layer and layer[0]) + pattern.removeprefix(ours)


def read_activation(settings: dict[str, Any], key: str) -> Any:
    name = settings.get(key, "gelu")
    UnsupportedError.require(name in ACTIVATIONS, f"{key} {name!r} is not supported, only {', '.join(ACTIVATIONS)}")
    return ACTIVATIONS[name]


def require_settings(settings: dict[str, Any], supported: dict[str, Any]) -> None:
    for key, value in supported.items():
        found = settings.get(key)
        UnsupportedError.require(
            found in (None, value), f"{key} = {found!r} changes the mathematics, and only {value!r} is supported"
        )
