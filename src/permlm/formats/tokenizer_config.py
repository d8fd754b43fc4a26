"""transformers' tokenizer settings: which class reads the vocabulary, how, and which tokens are special."""

import json
from collections.abc import Mapping
from typing import Any

import tokenizers

from permlm.errors import FormatError, UnsupportedError
from permlm.formats.files import Folder
from permlm.formats.strict import StrictSettings, refuse
from permlm.storage import read_bytes, read_json
from permlm.text.templates import Templates, applied_by, decoder_templates, usual_templates

CONFIG_FILE = "tokenizer_config.json"
GENERIC = "PreTrainedTokenizerFast"  # the class that takes tokenizer.json as it is

_BERT: dict[str, Any] = {f"{role}_token": f"[{role.upper()}]" for role in ("cls", "sep", "pad", "mask", "unk")}
_BERT |= {"do_lower_case": True, "tokenize_chinese_chars": True, "strip_accents": None}
_ROBERTA: dict[str, Any] = {"cls_token": "<s>", "sep_token": "</s>"}
_ROBERTA |= {f"{role}_token": f"<{role}>" for role in ("pad", "mask", "unk")}
_WITH_SEGMENTS = {"model_input_names": ["input_ids", "token_type_ids", "attention_mask"]}
# The classes that permlm implements, with their defaults.
_CLASSES: dict[str, dict[str, Any]] = {
    GENERIC: {},
    "BertTokenizer": _BERT | _WITH_SEGMENTS,
    "DistilBertTokenizer": _BERT,
    "RobertaTokenizer": _ROBERTA | {"add_prefix_space": False},
    "XLMRobertaTokenizer": _ROBERTA | {"add_prefix_space": True},
    "GPT2Tokenizer": {"add_prefix_space": False},
    "Qwen2Tokenizer": {"add_prefix_space": False, "pad_token": "<|endoftext|>"},
    "LlamaTokenizer": {"add_prefix_space": True},
    "XLNetTokenizer": _WITH_SEGMENTS,
}
_ALIASES = {"PreTrainedTokenizer": GENERIC, "TokenizersBackend": GENERIC}
_ALIASES |= {"ElectraTokenizer": "BertTokenizer", "CodeLlamaTokenizer": "LlamaTokenizer"}
# These classes lay texts out in their own way, whatever tokenizer.json says.
_LAYOUTS = {"BertTokenizer": "bert", "DistilBertTokenizer": "bert"}
_LAYOUTS |= {"RobertaTokenizer": "roberta", "XLMRobertaTokenizer": "roberta"}
_NORMALISER = {
    "do_lower_case": "lowercase",
    "tokenize_chinese_chars": "handle_chinese_chars",
    "strip_accents": "strip_accents",
}
# Each of these is followed under the classes that have it. The other classes ignore it, in transformers too.
_FOLLOWED = """
    tokenizer_class *_token *_special_tokens added_tokens_decoder model_input_names chat_template permlm_rules
    do_lower_case tokenize_chinese_chars strip_accents keep_accents add_prefix_space
"""
_HARMLESS = " ".join(
    [
        "model_max_length max_len max_length stride truncation* padding* pad_to_multiple_of pad_token_type_id",
        "name_or_path *_file is_local local_files_only backend use_fast from_slow processor_class vocab_size",
        "clean_up_tokenization_spaces* errors trim_offsets",  # they change no id
        "legacy",  # it affects text after a special token, and permlm looks for none inside a text
        "use_default_system_prompt response_schema response_template tool_parser_type",  # of chats
    ]
)
_NEUTRAL = {"do_basic_tokenize": True, "never_split": [], "remove_space": True, "unk_id": 0, "init_inputs": []}
_NEUTRAL |= {"sp_model_kwargs": {}, "fix_mistral_regex": False, "suffix_first": False}


class TokenizerConfig:
    """A folder's settings, over the defaults of its class. Tokens are given by their spellings."""

    def __init__(self, files: Folder, given: Mapping[str, Any], default_class: str) -> None:
        self.files = files
        if "added_tokens_decoder" not in given and (path := files.find("special_tokens_map.json")):
            given = {**given, **read_json(path)}  # older folders name their special tokens there
        self.given = {key: _spelled(value) if "_token" in key else value for key, value in given.items()}
        name = given.get("tokenizer_class") or default_class
        self.kind = _ALIASES.get(kind := name.removesuffix("Fast"), kind)
        UnsupportedError.require(
            self.kind in _CLASSES,
            f"tokenizer_class = {name!r} is not implemented, only {', '.join(_CLASSES)}",
        )
        refuse(StrictSettings(given).unfollowed(f"{_FOLLOWED} {_HARMLESS}", _NEUTRAL))
        self.defaults = _CLASSES[self.kind]
        self.values = self.defaults | {key: value for key, value in self.given.items() if value is not None}

    @property
    def markers(self) -> list[str]:
        """The special tokens that have no role."""
        markers = self.values.get("extra_special_tokens") or self.values.get("additional_special_tokens") or []
        return _spelled(list(markers.values())) if isinstance(markers, dict) else markers

    def applied_to(self, definition: bytes, finds_markers: bool) -> bytes:
        """tokenizer.json as the settings change it. Its bytes, and so its fingerprint, change only if they must.

        With `finds_markers`, special tokens that a user added, such as [E1], are recognised inside a text.
        """
        try:
            content = json.loads(definition)
            changes = self._changes(content, finds_markers)
        except (ValueError, KeyError, TypeError, AttributeError):
            return definition  # the tokenizers library says what is wrong with it
        for step, field, value in changes:
            step[field] = value
        return json.dumps(content, ensure_ascii=False).encode() if changes else definition

    def _changes(self, content: dict[str, Any], finds_markers: bool) -> list[tuple[dict[str, Any], str, Any]]:
        steps = {step["type"]: step for step in _steps(content.get("normalizer"), content.get("pre_tokenizer"))}
        wanted = []
        if "do_lower_case" in self.defaults:
            UnsupportedError.require(
                "BertNormalizer" in steps, f"tokenizer_class = {self.kind!r} contradicts tokenizer.json's normalizer"
            )
            wanted += [(steps["BertNormalizer"], field, self.values[key]) for key, field in _NORMALISER.items()]
        if "add_prefix_space" in self.defaults and "ByteLevel" in steps:
            if self.kind != "LlamaTokenizer":  # under which transformers takes such a file as it is
                wanted.append((steps["ByteLevel"], "add_prefix_space", bool(self.values["add_prefix_space"])))
        elif "add_prefix_space" in self.defaults:
            has_space = "Prepend" in steps or _prepends(steps.get("Metaspace"))
            refuse([f"add_prefix_space = {not has_space}"] * (has_space != bool(self.values["add_prefix_space"])))
        for token in content.get("added_tokens", []) if finds_markers else []:
            if token["content"] in self.markers and token["id"] >= len(content["model"]["vocab"]):
                wanted.append((token, "special", False))
        return [(step, field, value) for step, field, value in wanted if step.get(field) != value]

    def templates(self, backend: tokenizers.Tokenizer, has_tokenizer_json: bool) -> Templates:
        """What transformers puts around a text, and around a pair."""

        def token(role: str) -> int:
            found = backend.token_to_id(spelling := self.values.get(f"{role}_token", "<|endoftext|>"))
            if found is None:
                raise FormatError(f"its {role}_token {spelling!r} is not in the vocabulary")
            return found

        if self.kind in _LAYOUTS:
            templates = usual_templates(_LAYOUTS[self.kind], token("cls"), token("sep"))
        elif has_tokenizer_json:  # whose post-processor takes the place of add_bos_token and add_eos_token
            templates = applied_by(backend)
        else:
            before, after = ([token(role)] if self.values.get(f"add_{role}_token") else [] for role in ("bos", "eos"))
            templates = decoder_templates(before, after)
        return templates if "token_type_ids" in self.values.get("model_input_names", []) else templates.in_one_segment()

    def kept(self) -> dict[str, Any]:
        """The settings that permlm does not use, but must write again in an export."""
        named = {key: value for key, value in self.given.items() if key.endswith("_token") and isinstance(value, str)}
        # Qwen has no start token, which a chat template may ask about.
        kept: dict[str, Any] = {"bos_token": None} if self.given.get("bos_token", "") is None else {}
        kept |= {key: self.values[key] for key in ("pad_token", "padding_side", "chat_template") if key in self.values}
        return kept | named | ({"additional_special_tokens": self.markers} if self.markers else {})


def read_chat_template(files: Folder) -> dict[str, str]:
    """Newer folders keep this setting in a file of its own."""
    path = files.find("chat_template.jinja")
    return {"chat_template": read_bytes(path).decode().replace("\r\n", "\n")} if path else {}


def _spelled(value: Any) -> Any:
    """A token may be stored with its options."""
    if isinstance(value, list):
        return [_spelled(token) for token in value]
    return value.get("content", value) if isinstance(value, dict) else value


def _steps(*stages: dict[str, Any] | None) -> list[dict[str, Any]]:
    """The steps of a tokenizer's stages, taken out of any sequences."""
    steps = []
    for stage in filter(None, stages):
        inner = stage.get("normalizers") or stage.get("pretokenizers")
        steps += _steps(*inner) if inner else [stage]
    return steps


def _prepends(metaspace: dict[str, Any] | None) -> bool:
    return bool(metaspace and metaspace.get("add_prefix_space", True) and metaspace.get("prepend_scheme") != "never")
