"""Damaged UTF-8 is never taken for another encoding, and other encodings are not taken for damaged UTF-8."""

import gzip
import io
import sys

import pytest

import permlm

PLAIN = b"plain words\n" * 30_000  # more than a pipe's first block
CHINESE = "今天天气很好，我们一起去公园散步。\n图书馆在学校的东边。\n"


@pytest.fixture(params=["file", "gzip", "pipe"])
def lines_of(request, tmp_path, monkeypatch):
    def read(content):
        (tmp_path / "a.txt").write_bytes(gzip.compress(content) if request.param == "gzip" else content)
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
        return list(permlm.read_lines("-" if request.param == "pipe" else tmp_path / "a.txt"))

    return read


DAMAGED = {
    "pasted quotes outnumber the accents": ("café\n".encode() + b"\x93It\x92s here,\x94 he said\n", 2),
    "the accents come much later": (b"It\x92s\n" + PLAIN + "café\n".encode(), 1),
    "the stray byte comes much later": ("café\n".encode() + PLAIN + b"It\x92s\n", 30_002),
    "a character is cut off": (CHINESE.encode()[:-2], 2),
    "inside Chinese": (CHINESE.encode()[:4] + b"\xff" + CHINESE.encode()[4:], 1),
    "only the byte-order mark tells": (b"\xef\xbb\xbfa\n" + b"It\x92s\n" * 50, 2),
    "beside a NUL": ("café\0\n".encode() + b"It\x92s\n", 2),
}


@pytest.mark.parametrize("name", DAMAGED)
def test_damaged_utf8_is_an_error_that_names_the_line(lines_of, name):
    content, line = DAMAGED[name]
    with pytest.raises(permlm.DataError, match=f"line {line}: byte 0x.. is not valid utf-8"):
        lines_of(content)


SOUND = {
    "GBK": (CHINESE, "gbk"),
    "GBK among much ASCII": (CHINESE + PLAIN.decode(), "gbk"),
    "GBK with a character a line": ("\n".join(CHINESE.replace("\n", "")), "gbk"),
    "cp1252 that once spells UTF-8 by chance": ("„Die Straße ist groß“, sagte er.\n" + "Schöne Grüße\n" * 9, "cp1252"),
    "UTF-16": (CHINESE, "utf-16"),
    "UTF-16 with no mark": ("\nplain words\n" * 9, "utf-16-le"),
    "UTF-8 that holds replacement characters": ("caf\ufffd au lait, s\ufffdr\n", "utf-8"),
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_file_is_read_in_its_own_encoding(lines_of, name):
    text, encoding = SOUND[name]
    assert lines_of(text.encode(encoding)) == text.splitlines()


@pytest.mark.parametrize(("text", "encoding"), [(CHINESE, "gbk"), ("It’s a late résumé, déjà vu\n", "cp1252")])
def test_a_file_may_show_its_encoding_late(tmp_path, text, encoding):
    (tmp_path / "a.txt").write_bytes(PLAIN + text.encode(encoding))
    assert list(permlm.read_lines(tmp_path / "a.txt"))[30_000:] == text.splitlines()
