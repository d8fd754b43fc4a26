"""What a transformers folder says about its tokenizer outside the vocabulary's own file: added tokens, and settings."""

import json
from pathlib import Path
from typing import Any

import tokenizers
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from permlm.console import report
from permlm.errors import FormatError
from permlm.formats.files import Folder
from permlm.storage import fields_of
from permlm.text.spiece import SPACE, Piece, SentencePieceTokenizer

Settings = dict[str, Any]

_NORMALISER = {"do_lower_case": "lowercase", "tokenize_chinese_chars": "handle_chinese_chars"}


def added_tokens(files: Folder, settings: Settings, config: Settings, n_known: int) -> list[dict[str, Any]]:
    """The tokens that follow the vocabulary, in order, as far as the embedding has rows for them."""
    with fields_of(Path(str(files), "tokenizer_config.json")):
        n_rows = config.get("vocab_size", 0)
        if n_known >= n_rows:
            return []
        listed = {int(number): dict(token) for number, token in settings.get("added_tokens_decoder", {}).items()}
        if not listed:
            listed = {number: {"content": text} for text, number in (files.settings("added_tokens.json") or {}).items()}
        numbers = sorted(number for number in listed if n_known <= number < n_rows)
        FormatError.require(numbers == list(range(n_known, n_known + len(numbers))), "its added tokens skip some ids")
        return [listed[number] | {"content": str(listed[number]["content"])} for number in numbers]


def with_added_tokens(definition: bytes, files: Folder, settings: Settings, config: Settings) -> bytes:
    """For a folder with no tokenizer.json, which would hold them."""
    backend = tokenizers.Tokenizer.from_buffer(definition)
    added = added_tokens(files, settings, config, backend.get_vocab_size())
    for token in added:
        how = {
            name: bool(token[name])
            for name in ("single_word", "lstrip", "rstrip", "normalized", "special")
            if name in token
        }
        backend.add_tokens([tokenizers.AddedToken(token["content"], **how)])
    return backend.to_str().encode() if added else definition


def with_pieces(tokenizer: SentencePieceTokenizer, terms: list[str], source: object) -> SentencePieceTokenizer:
    if not terms:
        return tokenizer
    proto = ModelProto.FromString(tokenizer.serialised())
    known = {piece.piece for piece in proto.pieces}
    for number, term in enumerate(terms):
        spelling = tokenizer.spelling(term)
        # A term that is a piece already keeps its id, under a spelling that no text has.
        proto.pieces.add(
            piece=f"{spelling}{SPACE * 2}{number}" if spelling in known else spelling, type=Piece.USER_DEFINED
        )
        known.add(spelling)
    report(f"{source}: found only where a word starts, while transformers finds them anywhere:", "added token", terms)
    return SentencePieceTokenizer(proto.SerializeToString(), tokenizer.rules)


def as_configured(definition: bytes, settings: Settings) -> bytes:
    """An encoder's tokenizer.json as transformers uses it. Its bytes, and so its fingerprint, change only if they must.

    The settings override BERT's normaliser. And markers that a user added as special tokens, such as [E1], are found.
    """
    try:
        content = json.loads(definition)
        normaliser, changed = content.get("normalizer") or {}, False
        for setting, field in _NORMALISER.items() if normaliser.get("type") == "BertNormalizer" else ():
            if settings.get(setting, normaliser[field]) != normaliser[field]:
                normaliser[field], changed = bool(settings[setting]), True
        markers = settings.get("additional_special_tokens") or settings.get("extra_special_tokens") or []
        for token in content.get("added_tokens", []):
            if token["special"] and token["content"] in markers and token["id"] >= len(content["model"]["vocab"]):
                token["special"], changed = False, True
    except (ValueError, KeyError, TypeError, AttributeError):
        return definition  # the tokenizers library says what is wrong with it
    return json.dumps(content, ensure_ascii=False).encode() if changed else definition
