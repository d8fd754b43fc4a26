"""The tokens that a transformers folder adds to its vocabulary, outside the vocabulary's own file."""

import json
from pathlib import Path
from typing import Any

import tokenizers
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from permlm.errors import FormatError
from permlm.formats.files import Folder
from permlm.messages import report
from permlm.storage import fields_of
from permlm.text.spiece import SPACE, Piece, SentencePieceTokenizer

Settings = dict[str, Any]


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
    """tokenizer.json, with the added tokens that it does not hold already."""
    try:
        content = json.loads(definition)
        n_known = max([len(content["model"]["vocab"]), *(token["id"] + 1 for token in content["added_tokens"])])
    except (ValueError, KeyError, TypeError):
        return definition  # the tokenizers library says what is wrong with it
    if not (added := added_tokens(files, settings, config, n_known)):
        return definition
    backend = tokenizers.Tokenizer.from_buffer(definition)
    for token in added:
        how = {
            name: bool(token[name])
            for name in ("single_word", "lstrip", "rstrip", "normalized", "special")
            if name in token
        }
        backend.add_tokens([tokenizers.AddedToken(token["content"], **how)])
    return backend.to_str().encode()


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
