"""SentencePiece tokenizers: XLNet's own, and the ones that we train."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import cached_property
from typing import Any

from google.protobuf.message import DecodeError
from sentencepiece import SentencePieceProcessor
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from permlm.errors import FormatError
from permlm.text.checks import check_text
from permlm.text.normalise import Rules, Span
from permlm.text.scripts import is_unspaced
from permlm.text.tokenizer import Specials, Tokenizer, Tokens

SPACE = "▁"
Piece = ModelProto.SentencePiece


class SentencePieceTokenizer(Tokenizer):
    file_name = "spiece.model"
    spaces = "pieces"

    def __init__(self, model: bytes, rules: Rules, source: object = "the tokenizer") -> None:
        self.rules = rules
        try:
            self.proto = ModelProto.FromString(model)
            SentencePieceProcessor(model_proto=model or b"\0")
            # A tokenizer made for another model gets the special tokens that it lacks.
            ids = {piece.piece: index for index, piece in enumerate(self.proto.pieces)}
            for name in ("<cls>", "<sep>", "<pad>", "<mask>", "<eod>", "<eop>"):
                if name not in ids:
                    ids[name] = len(self.proto.pieces)
                    self.proto.pieces.add(piece=name, type=Piece.CONTROL)
                    model = self.proto.SerializeToString()
            self._model, self._processor = model, SentencePieceProcessor(model_proto=model)
        except (DecodeError, RuntimeError, ValueError, OSError) as error:
            raise FormatError(f"{source} is not a whole SentencePiece model: {error}") from error
        if not self.proto.HasField("normalizer_spec"):  # the last field, so the one that a cut file lacks
            raise FormatError(f"{source} is not a whole SentencePiece model: it is cut short")
        self.vocab_size = len(self.proto.pieces)
        textless = (Piece.CONTROL, Piece.UNKNOWN, Piece.UNUSED)
        named = [ids[name] for name in ("<cls>", "<sep>", "<pad>", "<mask>", "<eop>", "<eod>")]
        others = [index for index, piece in enumerate(self.proto.pieces) if piece.type in textless]
        cls, sep, pad, mask, line_end, document_end = named
        self.special = Specials(
            self._processor.unk_id(), cls, sep, pad, mask, line_end, document_end, frozenset(named + others)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._model, self.rules)

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        normalised = [self.rules.apply(check_text(text, "a text")) for text in texts]
        rows = self._processor.encode(normalised, num_threads=1 if len(texts) < 16 else -1)
        if again := self.split_again:
            rows = [[part for token in row for part in again.get(token, (token,))] for row in rows]
        return rows

    def tokenize(self, text: str, *, continues: bool = False) -> Tokens:
        normalised, origins = self.rules.trace(check_text(text, "a text"))
        processor = self._mid_word if continues and not text[:1].isspace() else self._processor
        encoded = processor.encode(normalised, out_type="offset_mapping")
        tokens = Tokens([], [])
        for token, span in zip(encoded["ids"], encoded["offsets"], strict=True):
            for part, (start, end) in self._parts(token, span):
                while start < end and normalised[start] == " ":
                    start += 1
                first = origins[start][0] if start < len(origins) else len(text)
                tokens.ids.append(part)
                tokens.offsets.append((first, origins[end - 1][1] if end > start else first))
        return tokens

    def _parts(self, token: int, span: Span) -> list[tuple[int, Span]]:
        parts, end = [], span[1]
        for part in reversed(self.split_again.get(token, [token])[1:]):
            start = max(span[0], end - len(self.piece(part)))
            parts.append((part, (start, end)))
            end = start
        return [(self.split_again.get(token, [token])[0], (span[0], end)), *reversed(parts)]

    @cached_property
    def split_again(self) -> dict[int, list[int]]:
        """The authors' rule: a piece that ends in a digit and a comma is encoded anew, with the comma apart."""
        table = {}
        for token, piece in enumerate(entry.piece for entry in self.proto.pieces if self.rules.xlnet):
            if piece.endswith(",") and piece[-2:-1].isdigit():
                parts = self._processor.encode(piece[:-1].replace(SPACE, ""), out_type=str)
                if not piece.startswith(SPACE):
                    parts[0] = parts[0].removeprefix(SPACE)
                table[token] = [self._processor.piece_to_id(part) for part in [*parts, ","] if part]
        return table

    @cached_property
    def _mid_word(self) -> SentencePieceProcessor:
        proto = ModelProto.FromString(self.serialised())
        proto.normalizer_spec.add_dummy_prefix = False
        return SentencePieceProcessor(model_proto=proto.SerializeToString())

    def piece(self, token: int) -> str:
        return self._processor.id_to_piece(token)

    def spelling(self, term: str) -> str:
        """The piece that would stand for a term."""
        spelling = self._processor.normalize(self.rules.apply(term))
        return spelling.removeprefix(SPACE) if is_unspaced(term[:1]) else spelling

    def with_terms(self, terms: Sequence[str]) -> Tokenizer:
        proto = ModelProto.FromString(self.serialised())
        known = {piece.piece for piece in proto.pieces}
        for term in terms:
            if (spelling := self.spelling(term)) and spelling not in known:
                known.add(spelling)
                proto.pieces.add(piece=spelling, type=Piece.USER_DEFINED)
        return SentencePieceTokenizer(proto.SerializeToString(), self.rules)

    def serialised(self) -> bytes:
        return self._model

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"rules": asdict(self.rules)}

    def _decode(self, ids: list[int]) -> str:
        return self._processor.decode(ids) if ids else ""
