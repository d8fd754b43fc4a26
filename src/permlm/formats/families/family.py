"""What permlm needs to know of a transformers architecture, in order to read it and to write it."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from permlm.engine.model import Model
from permlm.engine.provenance import Pretraining
from permlm.errors import FormatError, UnsupportedError
from permlm.formats.generation_config import IN_MODEL_CONFIG
from permlm.formats.strict import StrictSettings, refuse
from permlm.messages import arg
from permlm.model.config import NetworkConfig
from permlm.model.heads import HeadConfig
from permlm.text.tokenizer import Tokenizer

Settings = Mapping[str, Any]

ACTIVATIONS = {
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "silu": "silu",
    "swish": "silu",
}
ACTIVATION_NAMES = {"relu": "relu", "gelu": "gelu", "gelu_tanh": "gelu_new", "silu": "silu"}
SIMPLE_SPAN_HEAD = {"task.start": "qa_outputs#0", "task.end": "qa_outputs#1"}
HEAD_CLASSES = {
    "sequence": "ForSequenceClassification",
    "choice": "ForMultipleChoice",
    "token": "ForTokenClassification",
    "span": "ForQuestionAnswering",
}

# The settings that any family may have, and that leave the network's mathematics as it is.
_HARMLESS = " ".join(
    [
        "model_type architectures permlm id2label label2id num_labels problem_type",  # read with the weights
        "tokenizer_class *_token_id *_token_ids",  # read with the tokenizer
        IN_MODEL_CONFIG,
        "tie_word_embeddings",  # an output matrix that is not the embedding is found among the tensors
        "*dropout* *pdrop initializer_* gradient_checkpointing",  # of training
        "dtype torch_dtype use_bfloat16 use_cache chunk_size_feed_forward attn_implementation torchscript",
        "return_dict* output_attentions output_hidden_states output_past output_scores tf_legacy_loss",
        "transformers_version name_or_path model_name finetuning_task task_specific_params prefix tie_encoder_decoder",
        # For other programs
        "transformers.js_config unsloth_* sentence_transformers sbert_ce_default_activation_function",
    ]
)
_NEUTRAL = {"is_decoder": False, "is_encoder_decoder": False, "add_cross_attention": False, "pruned_heads": {}}


class Family(ABC):
    model_type: ClassVar[str]
    architecture: ClassVar[dict[str, Any]]  # the fields of NetworkConfig that all its members share
    head_style: ClassVar[dict[str, Any]] = {}  # likewise of HeadConfig
    summaries: ClassVar[tuple[str, ...]] = ("first",)  # the ways to pool a text that transformers' heads have
    # From fields of NetworkConfig to keys of config.json, for both reading and writing. The sizes must be there.
    sizes: ClassVar[dict[str, str]] = {
        "vocab_size": "vocab_size",
        "n_layers": "num_hidden_layers",
        "width": "hidden_size",
        "n_heads": "num_attention_heads",
        "ff_width": "intermediate_size",
        "max_positions": "max_position_embeddings",
    }
    optional: ClassVar[dict[str, tuple[str, Any]]] = {}  # each key with its default
    activation: ClassVar[tuple[str, str]] = ("hidden_act", "gelu")  # its key and its default
    pads_left: ClassVar[bool] = (
        False  # whether transformers pads on the left, so that its heads can take the last token
    )
    tokenizer_class: ClassVar[str]  # where the folder names none
    # What its folders may hold besides the settings that `read_config` looks up and the tensors that we name. Anything
    # else is refused. These are lists of names, with * as a wildcard.
    harmless_settings: ClassVar[str] = ""
    harmless_tensors: ClassVar[str] = ""
    class_prefix: ClassVar[str]
    lm_class: ClassVar[str]
    body: ClassVar[str]  # the prefix of the encoder's tensors in a model with a head
    output_matrix: ClassVar[str]  # if it is tied, it must equal the token embedding where it is stored at all
    finetuning_dropout: ClassVar[float] = 0.1  # if the model has none
    # Their modules that concatenate several of ours, and how many. The parts are named `module#0`, `module#1`, …
    fused: ClassVar[dict[str, int]] = {}
    turns_matrices: ClassVar[bool] = False  # whether its layers store them as [in, out]
    span_output: ClassVar[str] = "qa_outputs"  # gives start and end at once
    # From our names to theirs. "{}" stands for a layer's number, and a module's name covers all its weights.
    body_names: ClassVar[dict[str, str]]
    lm_names: ClassVar[dict[str, str]]

    @abstractmethod
    def read_other_settings(self, settings: Settings, fields: Settings) -> dict[str, Any]:
        """The fields of NetworkConfig that the tables above cannot express. `fields` are those read so far."""

    @abstractmethod
    def write_other_settings(self, config: NetworkConfig, head: HeadConfig | None) -> dict[str, Any]: ...

    @abstractmethod
    def head_names(self, head: HeadConfig) -> dict[str, str]: ...

    @abstractmethod
    def pretraining(self, config: NetworkConfig, settings: Settings) -> Pretraining:
        """How weights that permlm did not train were pretrained."""

    def read_config(self, settings: Settings, tokenizer: Tokenizer, lm_head: bool) -> NetworkConfig:
        key, activation = self.activation[0], settings.get(*self.activation)
        only = ", ".join(ACTIVATIONS)
        UnsupportedError.require(activation in ACTIVATIONS, f"{key} {activation!r} is not supported, only {only}")
        fields = {}
        for ours, theirs in self.sizes.items():
            size = fields[ours] = settings[theirs]
            FormatError.require(
                type(size) is int and size > 0, f"{theirs} must be a positive whole number, not {size!r}"
            )
        fields |= {ours: settings.get(*theirs) for ours, theirs in self.optional.items()}
        fields |= {"activation": ACTIVATIONS[activation], "lm_head": lm_head}
        fields["head_width"] = fields["width"] // fields["n_heads"]
        if self.architecture.get("query_start") == "mask":  # a tokenizer that is too large gets its own error later
            has_mask = not self.architecture.get("causal")
            fields["mask_id"] = min(tokenizer.special.mask, fields["vocab_size"] - 1) if has_mask else 0
        return self.config(**fields | self.read_other_settings(settings, fields))

    def write_config(self, config: NetworkConfig, head: HeadConfig | None) -> dict[str, Any]:
        if head:
            self.require_head(head)
        keys = self.sizes | {ours: theirs for ours, (theirs, _) in self.optional.items()}
        settings = {theirs: getattr(config, ours) for ours, theirs in keys.items()}
        settings[self.activation[0]] = ACTIVATION_NAMES[config.activation]
        return settings | self.write_other_settings(config, head)

    def require_head(self, head: HeadConfig) -> None:
        """Refuse a head that transformers lacks. Outside XLNet, it has only BERT's span head, and few summaries."""
        lacks, only = f"its {self.class_prefix} has no", " or ".join(map(repr, self.summaries))
        UnsupportedError.require(
            not (head.kind == "span" and head.end_given_start),
            f"{lacks} head whose end depends on the start (train with {arg('span_head', 'bert')})",
        )
        if head.kind in ("sequence", "choice"):
            UnsupportedError.require(head.summary in self.summaries, f"{lacks} '{head.summary}' summary, only {only}")

    def check_settings(self, values: Settings, tokenizer: Tokenizer) -> None:
        """Refuse every setting that permlm neither follows nor knows to be harmless."""
        settings = StrictSettings(values)
        causal = self.read_config(settings, tokenizer, lm_head=False).causal
        refuse(settings.unfollowed(f"{_HARMLESS} {self.harmless_settings}", _NEUTRAL | {"is_causal": causal}))

    def config(self, **values: Any) -> NetworkConfig:
        return NetworkConfig(family=self.model_type, **self.architecture | values)

    def read_head_style(self, settings: Settings) -> dict[str, Any]:
        return self.head_style

    def body_of(self, architecture: str) -> str:
        return self.body

    def has_lm_head(self, tensors: dict[str, Tensor]) -> bool:
        return any(name.startswith(tuple(self.lm_names.values())) for name in tensors)

    def split(self, tensors: dict[str, Tensor], architecture: str) -> dict[str, Tensor]:
        """Their tensors, with those of fused modules taken apart."""
        apart: dict[str, Tensor] = {}
        fused = self.fused | ({self.span_output: 2} if HEAD_CLASSES["span"] in architecture else {})
        for name, tensor in tensors.items():
            module, _, leaf = name.rpartition(".")
            count = fused.get(module.rpartition(".")[2])
            if count and tensor.ndim and len(tensor) % count == 0:
                apart |= {f"{module}#{number}.{leaf}": part.clone() for number, part in enumerate(tensor.chunk(count))}
            else:
                apart[name] = tensor
        return apart

    def join(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        parts: dict[str, list[Tensor]] = {}
        for name in sorted(tensors):
            parts.setdefault(re.sub(r"#\d", "", name), []).append(tensors[name])
        return {name: torch.cat(group) if len(group) > 1 else group[0] for name, group in parts.items()}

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

    def their_name(self, name: str, head: HeadConfig | None) -> str | None:
        """None for a weight that transformers has no place for."""
        names = {f"network.{ours}": f"{self.body}.{theirs}" for ours, theirs in self.body_names.items()}
        names |= {f"network.{ours}": theirs for ours, theirs in self.lm_names.items()}
        names |= self.head_names(head) if head else {}
        layer = re.search(r"\d+", name)
        pattern = re.sub(r"\d+", "{}", name)
        ours = next((ours for ours in names if pattern == ours or pattern.startswith(ours + ".")), None)
        return ours and names[ours].format(layer and layer[0]) + pattern.removeprefix(ours)


def read_local_layers(layer_types: list[str], n_layers: int) -> tuple[int, ...]:
    known = len(layer_types) == n_layers and set(layer_types) <= {"full_attention", "sliding_attention"}
    UnsupportedError.require(known, "layer_types must name full_attention or sliding_attention for each layer")
    return tuple(number for number, kind in enumerate(layer_types) if kind == "sliding_attention")


def write_layer_types(config: NetworkConfig) -> list[str]:
    return ["sliding_attention" if n in config.local_layers else "full_attention" for n in range(config.n_layers)]


def require_settings(settings: Settings, supported: dict[str, Any]) -> None:
    for key, value in supported.items():
        found = settings.get(key)
        UnsupportedError.require(
            found in (None, value), f"{key} = {found!r} changes the mathematics, and only {value!r} is supported"
        )
