"""Tokenizers in the `tokenizer.json` format: those of the BERT family and decoders, and character vocabularies."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import tokenizers

from permlm.errors import FormatError
from permlm.text.checks import check_text
from permlm.text.scripts import close_up, is_unspaced, is_word_character
from permlm.text.templates import Templates, decoder_templates, stored_templates
from permlm.text.tokenizer import Specials, Tokenizer, Tokens


class JsonTokenizer(Tokenizer):
    file_name = "tokenizer.json"

    def __init__(
        self,
        definition: bytes,
        source: object = "the tokenizer",
        decoder: Sequence[str] | None = None,
        roles: Mapping[str, str] | None = None,
        templates: Templates | None = None,
    ) -> None:
        """For a decoder's tokenizer, `decoder` has the spellings of its start token and its end token.

        `roles` spells any of "cls", "sep", "mask", "pad" and "unknown". Without it, and without `templates`, the
        usual spellings are looked for, and they imply the usual templates.
        """
        self.decoder, self._roles, self._own_templates = decoder, dict(roles or {}), templates
        self._definition = definition  # byte for byte, so that the fingerprint is the same in any library version
        try:
            readable = _without_special_pieces(definition) if b'"Unigram"' in definition else definition
            self.backend = tokenizers.Tokenizer.from_buffer(readable)
        except Exception as error:  # the library raises nothing more specific
            raise FormatError(f"{source} is not a valid tokenizer.json: {error}") from error
        self.backend.no_truncation()
        self.backend.no_padding()
        for role, spelling in self._roles.items():
            FormatError.require(self._id(spelling) is not None, f"{source} lacks its {role} token {spelling!r}")
        self.special = self._specials() if decoder is None else self._decoder_specials(source, *decoder)
        self.backend.encode_special_tokens = True  # meaning: as ordinary text
        self.vocab_size = max(self.backend.get_vocab().values()) + 1
        if templates is not None:
            self.templates = stored_templates(templates, self.vocab_size)
        elif decoder is not None:
            adds_start = self.backend.encode("").ids[:1] == [self.special.cls]
            self.templates = decoder_templates([self.special.cls] * adds_start)
        if isinstance(self.backend.model, tokenizers.models.WordPiece):
            self.spaces = "dropped"
        else:
            self.spaces = "tokens" if isinstance(self.backend.decoder, tokenizers.decoders.Fuse) else "pieces"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._definition, "the tokenizer", self.decoder, self._roles, self._own_templates)

    def _id(self, *names: str) -> int | None:
        return next((token for name in names if (token := self.backend.token_to_id(name)) is not None), None)

    def _ensure(self, *names: str) -> int:
        """The id of the first of `names` that exists; failing that, the last one is added."""
        while (token := self._id(*names)) is None:
            self.backend.add_special_tokens([names[-1]])
        return token

    def _spellings(self, role: str, *usual: str) -> Sequence[str]:
        return [self._roles[role]] if role in self._roles else usual

    def _specials(self) -> Specials:
        mask = self._ensure(*self._spellings("mask", "[MASK]", "<mask>"))
        pad = self._ensure(*self._spellings("pad", "[PAD]", "<pad>"))
        unknown = self._id(*self._spellings("unknown", "[UNK]", "<unk>"))
        starts_with_cls = self._id(*self._spellings("cls", "[CLS]")) is not None
        if starts_with_cls or (self._id("<cls>") is None and self._id("<s>") is not None):
            cls = self._ensure(*self._spellings("cls", "[CLS]", "<s>"))
            sep = self._ensure(*self._spellings("sep", "[SEP]", "</s>"))
            special = Specials(unknown, cls, sep, pad, mask, sep, sep, frozenset())
            special = replace(special, layout="bert" if self.piece(cls) == "[CLS]" else "roberta")
        else:
            cls, sep, line_end, document_end = map(self._ensure, ("<cls>", "<sep>", "<eop>", "<eod>"))
            special = Specials(unknown, cls, sep, pad, mask, line_end, document_end, frozenset())
        textless = {token for token, added in self.backend.get_added_tokens_decoder().items() if added.special}
        textless |= {token for name, token in self.backend.get_vocab().items() if name.startswith("[unused")}
        named = {unknown, cls, sep, pad, mask, special.line_end, special.document_end}
        return replace(special, all=frozenset(token for token in textless | named if token is not None))

    def _decoder_specials(self, source: object, start_piece: str, end_piece: str) -> Specials:
        start, end = self._id(start_piece), self._id(end_piece)
        if start is None or end is None:
            raise FormatError(f"{source} lacks the start token {start_piece!r} or the end token {end_piece!r}")
        textless = {token for token, added in self.backend.get_added_tokens_decoder().items() if added.special}
        unknown = self._id(*self._spellings("unknown", "<unk>"))
        unknown = unknown if unknown in textless else None
        return Specials(unknown, start, end, end, end, end, end, frozenset(textless | {start, end}), "decoder")

    def settings(self) -> dict[str, Any]:
        if not self._roles and self._own_templates is None:
            return self._identity()
        return self._identity() | {"format_version": 3, "roles": self._roles, "templates": self._own_templates}

    def _identity(self) -> dict[str, Any]:
        """Without templates and padding: stored tokens do not depend on them, so stores and runs stay valid."""
        identity = super().settings() | ({"format_version": 2, "decoder": list(self.decoder)} if self.decoder else {})
        roles = {role: self._roles[role] for role in ("cls", "sep", "mask") if role in self._roles}
        return identity | ({"roles": roles} if roles else {})

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        texts = [check_text(text, "a text") for text in texts]
        return [row.ids for row in self.backend.encode_batch_fast(texts, add_special_tokens=False)]

    def encode_markup(self, text: str) -> list[int]:
        """As transformers encodes: a special token that is spelled out in the text is that token."""
        return self._finding_specials.encode(check_text(text, "a text"), add_special_tokens=False).ids

    @cached_property
    def _finding_specials(self) -> tokenizers.Tokenizer:
        return tokenizers.Tokenizer.from_str(self.backend.to_str())

    def tokenize(self, text: str, *, continues: bool = False) -> Tokens:
        encoded = self.backend.encode(check_text(text, "a text"), add_special_tokens=False)
        ids = encoded.ids
        if continues and ids and not text[0].isspace():
            piece = self.piece(ids[0])
            mid_word = self.spaces == "dropped" and is_word_character(text[0])
            ids[0] = self._ensure("##" + piece if mid_word else piece.removeprefix("▁"), piece)
        return Tokens(ids, encoded.offsets)

    def piece(self, token: int) -> str:
        return self.backend.id_to_token(token) or ""

    def with_terms(self, terms: Sequence[str]) -> Tokenizer:
        backend = tokenizers.Tokenizer.from_str(self.backend.to_str())
        for term in terms:
            spaced = not is_unspaced(term[0])
            spelling = " " + term if spaced and self.spaces == "pieces" else term
            if len(self.encode(spelling)) > 1 or self.special.unknown in self.encode(spelling):
                whole_word = spaced and self.spaces == "dropped"
                backend.add_tokens([tokenizers.AddedToken(spelling, single_word=whole_word)])
        return JsonTokenizer(backend.to_str().encode(), "the tokenizer", self.decoder, self._roles, self._own_templates)

    def serialised(self) -> bytes:
        return self._definition

    def _decode(self, ids: list[int]) -> str:
        text = self.backend.decode(ids, skip_special_tokens=False)
        return close_up(text) if self.spaces == "dropped" else text


def _without_special_pieces(definition: bytes) -> bytes:
    """A Unigram model lists its special tokens as pieces, and would find them in a user's text."""
    content = json.loads(definition)
    if content["model"].get("type") == "Unigram":
        special = {token["content"] for token in content.get("added_tokens", []) if token["special"]}
        content["model"]["vocab"] = [[p, -1e4 if p in special else s] for p, s in content["model"]["vocab"]]
    return json.dumps(content).encode()
