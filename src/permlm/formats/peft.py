"""Reading PEFT's LoRA adapters, without PEFT. They are merged into their base's tensors."""

import math
from pathlib import Path
from typing import Any

from torch import Tensor

from permlm.engine.weights import check_tensor
from permlm.errors import FormatError, UnsupportedError
from permlm.formats.families.family import HEAD_CLASSES, Family
from permlm.formats.files import Folder
from permlm.formats.strict import StrictSettings, matches, refuse
from permlm.formats.tensors import read_tensors
from permlm.storage import fields_of, read_json

PEFT_FILE, PEFT_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
HEAD_FILE = "permlm_head.json"  # what config.json would say of the head. PEFT has no place for its labels
PREFIX, DOWN, UP = "base_model.model.", ".lora_A.weight", ".lora_B.weight"
TASK_TYPES = {"sequence": "SEQ_CLS", "token": "TOKEN_CLS", "span": "QUESTION_ANS"}
# The tensors show which modules have adapters, and of what rank.
_HARMLESS = """
    r rank_pattern target_modules exclude_modules layers_to_transform layers_pattern modules_to_save bias fan_in_fan_out
    lora_dropout inference_mode auto_mapping peft_version megatron_core qalora_group_size runtime_config
"""
_OUTPUTS = "classifier.weight classifier.out_proj.weight score.weight logits_proj.weight"


class PeftAdapter:
    def __init__(self, files: Folder) -> None:
        self.files, path = files, files.need(PEFT_FILE)
        with fields_of(path):
            # A switch that is off, or a table that is empty, does nothing.
            settings = StrictSettings(given := {key: value for key, value in read_json(path).items() if value})
            self.base: tuple[str, str | None] = str(settings["base_model_name_or_path"]), settings.get("revision")
            self._alpha, self._task = float(settings["lora_alpha"]), settings.get("task_type")
            self._is_stabilised = settings.get("use_rslora")
            # Other ways to start, such as PiSSA, change the base's weights too.
            harmless = _HARMLESS + " init_lora_weights" * (given.get("init_lora_weights") in (True, "gaussian"))
            refuse(settings.unfollowed(harmless, {"peft_type": "LORA"}))
        self._source = files.need(PEFT_WEIGHTS, "adapter_model.bin")
        self._tensors = {name.removeprefix(PREFIX): x for name, x in read_tensors(self._source).items()}

    def head_settings(self, family: Family, settings: dict[str, Any]) -> dict[str, Any]:
        """What takes the place of the base's `settings`, if the adapter brings a head."""
        kind = next((kind for kind, task in TASK_TYPES.items() if task == self._task), None)
        if kind is None:
            return {}
        own: dict[str, Any] = {"architectures": [family.class_prefix + HEAD_CLASSES[kind]]}
        n_labels = next((len(x) for name, x in self._tensors.items() if matches(name, _OUTPUTS)), None)
        if n_labels and n_labels != len(settings.get("id2label") or ()):
            own |= {"id2label": None, "num_labels": n_labels}
        return own | (self.files.settings(HEAD_FILE) or {})

    def merged_into(self, tensors: dict[str, Tensor], family: Family, architecture: str) -> dict[str, Tensor]:
        def place(name: str) -> str:
            """The adapter may have been made for the bare encoder, or for a class that has its own name for it."""
            name = name.replace(".base_layer.", ".")
            in_body = f"{family.body}.{name.removeprefix(family.body_of(architecture) + '.')}"
            return in_body if in_body in tensors and name not in tensors else name

        merged = tensors | {place(name): x for name, x in self._tensors.items() if not name.endswith((DOWN, UP))}
        for module in {name.removesuffix(DOWN).removesuffix(UP) for name in self._tensors if name.endswith((DOWN, UP))}:
            name, down, up = place(f"{module}.weight"), *(self._tensors.get(module + x) for x in (DOWN, UP))
            if down is None or up is None or name not in merged:
                raise FormatError(
                    f"{self._source} has half an adapter, or one that its base has no place for: {module}"
                )
            is_output = name.startswith(family.output_matrix.removesuffix("weight"))
            UnsupportedError.require(not is_output, f"{self._source} adapts the output matrix, which is not supported")
            is_turned = family.turns_matrices and name.startswith(family.body)
            weight, rank = merged[name].T if is_turned else merged[name], len(down)
            down = check_tensor(down, (rank, weight.shape[1]), module + DOWN, self._source).float()
            up = check_tensor(up, (len(weight), rank), module + UP, self._source).float()
            weight = weight.float().addmm(
                up, down, alpha=self._alpha / (math.sqrt(rank) if self._is_stabilised else rank)
            )
            merged[name] = weight.T if is_turned else weight
        return merged


class WithAdapter(Folder):
    """A base's files, but for those that the adapter has too, such as a tokenizer."""

    def __init__(self, adapter: PeftAdapter, base: Folder) -> None:
        self.adapter, self.base = adapter, base

    def __str__(self) -> str:
        return str(self.base)

    def find(self, name: str) -> Path | None:
        return self.adapter.files.find(name) or self.base.find(name)

    def need(self, *names: str) -> Path:
        return self.adapter.files.first(*names) or self.base.need(*names)
