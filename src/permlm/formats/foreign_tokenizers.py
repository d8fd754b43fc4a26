"""Reading the tokenizers of transformers' folders."""

import base64
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import sentencepiece
import tokenizers
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from permlm.errors import FormatError, UnsupportedError
from permlm.formats.added_tokens import added_tokens, with_added_tokens, with_pieces
from permlm.formats.families.family import Family
from permlm.formats.files import Folder
from permlm.formats.strict import refuse
from permlm.formats.tokenizer_config import CONFIG_FILE, GENERIC, TokenizerConfig
from permlm.storage import fields_of, read_bytes, read_json
from permlm.text.json_tokenizer import JsonTokenizer
from permlm.text.no_tokenizer import NoTokenizer
from permlm.text.normalise import Rules
from permlm.text.spiece import Piece, SentencePieceTokenizer
from permlm.text.templates import Templates, decoder_templates, stored_templates
from permlm.text.tokenizer import XLNET_SPECIALS, Tokenizer

# The vocabulary that each class can be built from, in older folders that have no tokenizer.json.
_VOCABULARIES = {"BertTokenizer": "vocab.txt", "DistilBertTokenizer": "vocab.txt"}
_VOCABULARIES |= {"GPT2Tokenizer": "vocab.json", "RobertaTokenizer": "vocab.json"}


def read_foreign_tokenizer(files: Folder, family: Family, config: dict[str, Any]) -> tuple[Tokenizer, dict[str, Any]]:
    """The tokenizer, and those of its settings that only an export needs. `config` is the model's."""
    given, place = files.settings(CONFIG_FILE) or {}, Path(str(files), CONFIG_FILE)
    with fields_of(place):
        settings = TokenizerConfig(files, given, config.get("tokenizer_class") or family.tokenizer_class)
        kept = settings.kept()
    if "permlm_rules" in given or (family.model_type == "xlnet" and settings.kind in ("XLNetTokenizer", GENERIC)):
        path = files.first("spiece.model", "tokenizer.json")
        if path is None:
            return NoTokenizer(files), {}
        if path.name == "spiece.model" or is_xlnet_json(path):
            return _with_xlnet_settings(read_xlnet_tokenizer(path, given), settings, config), {}

    path = files.need("tokenizer.json", *filter(None, [_VOCABULARIES.get(settings.kind)]))
    has_json = path.name == "tokenizer.json"
    definition = read_bytes(path) if has_json else _from_vocabulary(path, settings)
    definition = with_added_tokens(definition, files, given, config)
    # permlm can train an encoder with a decoder's tokenizer.
    is_decoder = family.architecture.get("causal") or ("permlm" in config and "cls_token" not in given)
    with fields_of(place):
        definition = settings.applied_to(definition, finds_markers=not is_decoder)
    usual = JsonTokenizer(definition, path)
    with fields_of(place):
        templates = stored_templates(settings.templates(usual.backend, has_json), usual.vocab_size)
        if is_decoder:
            tokenizer = _of_decoder(usual, settings, templates, config)
            if pad := _spelling(usual, config.get("pad_token_id")):
                kept.setdefault("pad_token", pad)
        else:
            tokenizer = _of_encoder(usual, settings, templates, family, config)
    return tokenizer, _in_vocabulary(kept, tokenizer)


def _of_encoder(
    usual: JsonTokenizer, settings: TokenizerConfig, templates: Templates, family: Family, config: Mapping[str, Any]
) -> JsonTokenizer:
    """`usual` is the tokenizer with the special tokens that the spellings suggest, which are mostly right."""
    has_segments = family.architecture.get("n_segments") != 0
    is_usual = templates == usual.templates or (not has_segments and templates.tokens() == usual.templates.tokens())
    if "permlm" in config and not templates.before + templates.after:  # earlier releases exported no template
        is_usual = True
    roles = {role: settings.values.get(f"{role}_token") for role in ("mask", "pad")}
    roles["unknown"] = _unknown(usual) or settings.values.get("unk_token")
    if not is_usual:
        before, after = ([usual.piece(token) for token in side] for side in (templates.before, templates.after))
        UnsupportedError.require(
            len(before) == len(after) == 1,
            f"the tokenizer's post_processor puts {before} before a text and {after} after it, "
            "but permlm reads an encoder's text between one start token and one end token",
        )
        is_framed_as_usual = (templates.before, templates.after) == (usual.templates.before, usual.templates.after)
        roles |= {} if is_framed_as_usual else {"cls": before[0], "sep": after[0]}
    own = {
        role: spelling
        for role, spelling in roles.items()
        if spelling and usual.backend.token_to_id(spelling) is not None
        if role in ("cls", "sep") or usual.backend.token_to_id(spelling) != getattr(usual.special, role)
    }
    if is_usual and not own:
        return usual
    return JsonTokenizer(usual.serialised(), roles=own, templates=None if is_usual else templates)


def _of_decoder(
    usual: JsonTokenizer, settings: TokenizerConfig, templates: Templates, config: Mapping[str, Any]
) -> JsonTokenizer:
    def named(role: str) -> str | None:
        """By the tokenizer's settings, or else by the model's."""
        return settings.values.get(f"{role}_token") or _spelling(usual, config.get(f"{role}_token_id"))

    before, templates = [usual.piece(token) for token in templates.before], templates.in_one_segment()
    UnsupportedError.require(
        len(before) <= 1, f"the tokenizer's post_processor puts {before} before a text, but permlm has one start token"
    )
    end = named("eos") or _spelling(usual, templates.after[-1:]) or "<|endoftext|>"
    start = before[0] if before else named("bos") or end
    roles = {} if (unknown := _unknown(usual)) in (None, "<unk>", start, end) else {"unknown": str(unknown)}
    # Without templates of its own, a decoder has the start token that tokenizer.json's post-processor adds.
    is_usual = templates == decoder_templates(usual.backend.encode("").ids)
    return JsonTokenizer(usual.serialised(), "the tokenizer", (start, end), roles, None if is_usual else templates)


def _spelling(tokenizer: Tokenizer, token: Any) -> str | None:
    """The spelling of a token id from the model's settings, or of the first in a list of ids."""
    token = token[0] if isinstance(token, list) and token else token
    return tokenizer.piece(token) if isinstance(token, int) and 0 <= token < tokenizer.vocab_size else None


def _unknown(tokenizer: JsonTokenizer) -> str | None:
    """The token that the vocabulary gives for what it cannot spell. The settings may name one that it never gives."""
    return getattr(tokenizer.backend.model, "unk_token", None)


def _in_vocabulary(kept: dict[str, Any], tokenizer: JsonTokenizer) -> dict[str, Any]:
    """The settings without tokens that the vocabulary lacks. transformers would add them, with no embedding row."""

    def is_known(spelling: str | None) -> bool:
        return spelling is None or tokenizer.backend.token_to_id(spelling) is not None

    return {
        key: list(filter(is_known, value)) if key.endswith("_tokens") else value
        for key, value in kept.items()
        if not key.endswith("_token") or is_known(value)
    }


def _with_xlnet_settings(
    tokenizer: SentencePieceTokenizer, settings: TokenizerConfig, config: dict[str, Any]
) -> SentencePieceTokenizer:
    with fields_of(Path(str(settings.files), CONFIG_FILE)):
        named = {role: settings.values.get(f"{role}_token", f"<{role}>") for role in ("cls", "sep", "pad", "mask")}
        refuse([f"{role}_token = {spelling!r}" for role, spelling in named.items() if spelling != f"<{role}>"])
    added = added_tokens(settings.files, settings.given, config, tokenizer.vocab_size)
    return with_pieces(tokenizer, [token["content"] for token in added], settings.files)


def _from_vocabulary(path: Path, settings: TokenizerConfig) -> bytes:
    merges, values = settings.files.need("merges.txt") if path.name == "vocab.json" else None, settings.values
    try:
        if merges:
            built = tokenizers.ByteLevelBPETokenizer(str(path), str(merges), trim_offsets=True)
        else:
            named = {key: values[key] for key in ("unk_token", "sep_token", "cls_token", "pad_token", "mask_token")}
            lower, strip_accents = values["do_lower_case"], values["strip_accents"]
            built = tokenizers.BertWordPieceTokenizer(str(path), **named, lowercase=lower, strip_accents=strip_accents)
    except Exception as error:  # the library raises nothing more specific
        raise FormatError(f"{path} is not a valid vocabulary: {error}") from error
    return built.to_str().encode()


def is_xlnet_json(path: Path) -> bool:
    model = read_json(path).get("model")
    pieces = model.get("vocab") if isinstance(model, dict) else None
    return isinstance(pieces, list) and [entry[:1] for entry in pieces[:9]] == [[name] for name in XLNET_SPECIALS]


def read_xlnet_tokenizer(path: Path, settings: dict[str, Any]) -> SentencePieceTokenizer:
    """From spiece.model, or from the tokenizer.json that is all that newer transformers versions save."""
    with fields_of(path.with_name("tokenizer_config.json")):
        authors = Rules(True, bool(settings.get("keep_accents")), bool(settings.get("do_lower_case")))
        rules = Rules(**settings["permlm_rules"]) if "permlm_rules" in settings else authors
    if path.suffix != ".json":
        return SentencePieceTokenizer(read_bytes(path), rules, path)
    content, proto = read_json(path), ModelProto()
    with fields_of(path):
        for index, (piece, score) in enumerate(content["model"]["vocab"]):
            ordinary = Piece.NORMAL if score else Piece.USER_DEFINED
            kind = Piece.UNKNOWN if index == 0 else Piece.CONTROL if index < XLNET_SPECIALS.index("<eop>") else ordinary
            proto.pieces.add(piece=piece, score=score, type=kind)
        added = [token["content"] for token in content.get("added_tokens", []) if token["id"] >= len(proto.pieces)]
        proto.normalizer_spec.name = "identity"
        for step in (content.get("normalizer") or {}).get("normalizers", []):
            if step["type"] == "Precompiled":
                proto.normalizer_spec.precompiled_charsmap = base64.b64decode(step["precompiled_charsmap"])
    if rules.xlnet and not proto.normalizer_spec.precompiled_charsmap:
        spec = sentencepiece.SentencePieceNormalizer(rule_name="nmt_nfkc").serialized_normalizer_spec()
        proto.normalizer_spec.precompiled_charsmap = type(proto.normalizer_spec).FromString(spec).precompiled_charsmap
    return with_pieces(SentencePieceTokenizer(proto.SerializeToString(), rules, path), added, path)
