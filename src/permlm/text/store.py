"""The token store: a corpus tokenised once, on disk, and read through a memory map.

store.json      version, sizes, and fingerprints of the source and of the tokens
tokens.bin      little-endian ids; each line ends in <eop>, or in <eod> if its document ends too
documents.bin   little-endian int64: the index after each document's last token
counts.bin      little-endian int64: how often each id occurs
"""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from permlm.errors import DataError, FormatError
from permlm.progress import Meter
from permlm.storage import fields_of, read_versioned, staged, write_json
from permlm.text.tokenizer import Specials, Tokenizer
from permlm.text.unknown import UnknownTokens
from permlm.text.vocabulary import cut_at_spaces, read_tokenizer

STORE_FILE = "store.json"
FORMAT_VERSION = 1
_BATCH_CHARS = 1_000_000  # tokenised at once, on all cores
_LONG_LINE = 100_000


class Line(NamedTuple):
    text: str  # never empty
    ends_document: bool


@dataclass(frozen=True)
class TokenStore:
    folder: Path
    tokenizer: Tokenizer
    tokens: np.ndarray
    document_ends: np.ndarray
    counts: np.ndarray
    source: str  # fingerprint of the files and settings that it was made from
    fingerprint: str  # of the tokens

    @classmethod
    def open(cls, folder: Path) -> Self:
        header = read_versioned(folder / STORE_FILE, FORMAT_VERSION)
        tokenizer = read_tokenizer(folder)
        with fields_of(folder / STORE_FILE):
            FormatError.require(header["dtype"] in ("<u2", "<u4"), f"unknown dtype {header['dtype']}")
            FormatError.require(
                header["tokenizer"] == tokenizer.fingerprint(), "the tokenizer beside it is not the one it used"
            )
            tokens = _mapped(folder / "tokens.bin", header["dtype"], header["n_tokens"])
            document_ends = _mapped(folder / "documents.bin", "<i8", header["n_documents"])
            counts = _mapped(folder / "counts.bin", "<i8", tokenizer.vocab_size)
            return cls(folder, tokenizer, tokens, document_ends, counts, header["source"], header["fingerprint"])

    @classmethod
    def write(cls, folder: Path, lines: Iterable[Line], name: str, tokenizer: Tokenizer, source: str) -> Self:
        """`name` is the corpus's, for messages."""
        dtype = "<u2" if tokenizer.vocab_size <= 2**16 else "<u4"
        counts, n_tokens, n_documents, checksum = np.zeros(tokenizer.vocab_size, "<i8"), 0, 0, hashlib.sha256()
        unknown = UnknownTokens(tokenizer)
        with staged(folder) as draft, Meter("Tokenising") as meter:
            draft.mkdir()
            with (draft / "tokens.bin").open("wb") as tokens, (draft / "documents.bin").open("wb") as documents:
                for ids, ends in encode_lines(lines, tokenizer, unknown):
                    tokens.write(data := ids.astype(dtype).tobytes())
                    documents.write((ends + n_tokens).astype("<i8").tobytes())
                    checksum.update(data)
                    counts += np.bincount(ids, minlength=len(counts))
                    n_tokens, n_documents = n_tokens + len(ids), n_documents + len(ends)
                    meter.show(f"{n_tokens:,} tokens, {n_documents:,} documents")
            DataError.require(n_tokens, f"{name} has no text: it is empty")
            (draft / "counts.bin").write_bytes(counts.tobytes())
            tokenizer.save(draft)
            header = {"format_version": FORMAT_VERSION, "dtype": dtype, "n_tokens": n_tokens}
            header |= {"n_documents": n_documents, "source": source, "fingerprint": checksum.hexdigest()}
            write_json(draft / STORE_FILE, header | {"tokenizer": tokenizer.fingerprint()})
        unknown.report()
        return cls.open(folder)


def is_store(path: Path) -> bool:
    return (path / STORE_FILE).is_file()


def _mapped(path: Path, dtype: str, length: int) -> np.ndarray:
    size = length * np.dtype(dtype).itemsize
    FormatError.require(
        path.is_file() and path.stat().st_size == size, f"{path} should have {size:,} bytes; prepare it again"
    )
    return np.asarray(np.memmap(path, dtype, mode="r"))


class _Part(NamedTuple):
    """A line; or a piece of a long one, so that memory does not grow with the line."""

    text: str
    mid_word: bool
    end: list[int]  # <eop> or <eod>, if it is the last part of its line
    ends_document: bool


def encode_lines(
    lines: Iterable[Line], tokenizer: Tokenizer, unknown: UnknownTokens
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Blocks of ids, each with the indices in it after which a document ends."""
    for batch in _batches(_parts(lines, tokenizer.special)):
        rows = tokenizer.encode_batch(["" if part.mid_word else part.text for part in batch])
        for row, part in zip(rows, batch, strict=True):
            row += (tokenizer.tokenize(part.text, continues=True).ids if part.mid_word else []) + part.end
            unknown.add_encoded(part.text, row)
        ends = np.cumsum([len(row) for row in rows])
        ids = np.fromiter(chain.from_iterable(rows), np.int64, count=ends[-1])
        yield ids, ends[[part.ends_document for part in batch]]


def _parts(lines: Iterable[Line], special: Specials) -> Iterator[_Part]:
    for line, ends_document in lines:
        done = 0
        for text in cut_at_spaces(line, _LONG_LINE):
            mid_word, done = done > 0 and text[0] != " ", done + len(text)
            end = [special.document_end if ends_document else special.line_end] if done == len(line) else []
            yield _Part(text, mid_word, end, ends_document and bool(end))


def _batches(parts: Iterable[_Part]) -> Iterator[list[_Part]]:
    batch, size = [], 0
    for part in parts:
        batch.append(part)
        size += len(part.text) + 20  # a short line costs more than its characters
        if size >= _BATCH_CHARS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
