"""Files, corpora, tokenizers and the token store."""

import gzip
import json
import shutil

import numpy as np
import pytest
from helpers import CHINESE, REFERENCE, prose, public_data
from hypothesis import given
from hypothesis import strategies as st

import permlm
from permlm import PermlmError
from permlm.data import textfile
from permlm.data.corpus import Corpus
from permlm.data.textfile import TextFile
from permlm.formats.loading import load_tokenizer
from permlm.pretraining.stream import hold_out
from permlm.settings import CorpusOptions, VocabularyOptions
from permlm.text import store
from permlm.text.normalise import Rules
from permlm.text.spiece import SentencePieceTokenizer
from permlm.text.store import TokenStore
from permlm.text.tokenizer import XLNET_SPECIALS
from permlm.text.vocabulary import learn_tokenizer

WESTERN = ["Größe und Maße: “naïve” café – €5", "It’s Zürich"]
TOKENIZATION = json.loads((REFERENCE / "tokenization.json").read_text(encoding="utf-8"))


def documents(*sources, **options):
    found, lines = [], []
    for line in Corpus([str(source) for source in sources], CorpusOptions(**options)):
        lines.append(line.text)
        if line.ends_document:
            found, lines = [*found, lines], []
    return found


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("lines", "encoding", "notice"),
    [
        (CHINESE, "utf-8-sig", ""),
        (CHINESE, "utf-16", "UTF-16"),
        (CHINESE, "gb18030", "GB18030"),
        (["label,review", "1,好"], "gb18030", "GB18030"),
        (WESTERN, "cp1252", "Windows-1252"),
        (["plain"] * 30_000 + ["a late résumé"], "cp1252", "Windows-125"),
    ],
)
def test_every_way_to_save_a_text_reads_the_same(tmp_path, capsys, lines, encoding, notice, end, zipped):
    data = end.join(lines).encode(encoding)
    (path := tmp_path / "text").write_bytes(gzip.compress(data) if zipped else data)
    assert list(TextFile(path).lines()) == lines
    message = capsys.readouterr().err
    assert notice in message and bool(message) == bool(notice)


def test_a_given_encoding_overrides_the_guess(tmp_path):
    (path := tmp_path / "a.txt").write_bytes("Привет, мир".encode("cp1251"))
    assert documents(path, encoding="cp1251") == [["Привет, мир"]]
    with pytest.raises(PermlmError, match="unknown `encoding`"):
        documents(path, encoding="klingon")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"ok\n\x89PNG\x00\x00", "a.txt, line 2.*binary"),
        ("a.txt", "\n".join(CHINESE * 5).encode() + b"x\xff\n", "a.txt, line 20: byte 0xff"),
        ("a.txt.gz", gzip.compress(prose(50).encode())[:-30], "damaged gzip"),
        ("a.jsonl", b'{"text": "a"}\n{"text": }\n', "a.jsonl, line 2, column 10"),
        ("a.jsonl", b'{"text": "a"}\n{"body": "a"}\n', "line 2 has no field 'text', only body"),
        ("a.jsonl", b'{"text": ["a"]}\n', "line 1.*should be a string"),
        ("a.jsonl", b'{"text": "\\ud800"}\n', "lone surrogate"),
        ("a.fasta", b"MKV\n", "line 1.*starts with a '>'"),
        ("a.txt", b"x" * 2000, "line 1 is longer than the limit"),
    ],
)
def test_a_bad_file_is_named_with_its_place_and_cause(tmp_path, monkeypatch, name, content, message):
    monkeypatch.setattr(textfile, "MAX_LINE_CHARS", 1000)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(PermlmError, match=message):
        documents(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "content", "rule", "expected"),
    [
        ("a.txt", "a\nb\n \n\nc\n", None, [["a", "b"], ["c"]]),
        ("a.txt", "\na\nb\n\n\n", None, [["a"], ["b"]]),
        ("a.txt", "a\nb\n", "blank", [["a", "b"]]),
        ("a.txt", "a\nb\n\nc", "line", [["a"], ["b"], ["c"]]),
        ("a.txt", "a\n\nb", "file", [["a", "b"]]),
        ("a.JSONL", '{"Text": "a\\n\\nb"}\n\n{"text": "c"}', None, [["a", "b"], ["c"]]),
        ("a.fa", ">one\nMK\nVL\n\n>two\nAA\n", None, [["MKVL"], ["AA"]]),
    ],
)
def test_documents_end_where_the_rule_says(tmp_path, name, content, rule, expected):
    (tmp_path / name).write_text(content)
    assert documents(tmp_path / name, documents=rule) == expected


def test_a_folder_gives_its_text_files_once_and_not_our_own_output(tmp_path, capsys):
    files = {"b.txt": "b", "sub/a.txt": "a", "index.tsv": "x", ".hidden": "x", "run/run.json": "{}", "run/m.jsonl": "x"}
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content)
    assert documents(tmp_path, tmp_path / "**" / "*.txt") == [["b"], ["a"]]
    assert "index.tsv" in capsys.readouterr().err


def test_a_new_tokenizer_keeps_accents_chinese_punctuation_and_long_lines():
    long_line = "filler words " * 2000 + "Ωmega"
    tokenizer = learn_tokenizer([*WESTERN, *CHINESE, long_line], VocabularyOptions())
    assert [tokenizer.piece(token) for token in range(9)] == XLNET_SPECIALS
    assert tokenizer.vocab_size < 1000
    for text in [*WESTERN, *CHINESE, "Ωmega"]:
        assert tokenizer.decode(tokenizer.encode(text)) == text
    assert tokenizer.encode("cafe\u0301") == tokenizer.encode("café")
    assert not set(tokenizer.encode(" ".join(XLNET_SPECIALS))) & set(range(1, 9))


@given(st.text("MKV <sep>é北?!", max_size=30))
def test_a_character_vocabulary_has_exactly_one_token_a_character(text):
    ids = learn_tokenizer(["MKV <sep>é"], VocabularyOptions(characters=True)).encode(text)
    assert len(ids) == len(text) and not set(ids) & set(range(1, 9))


@pytest.mark.parametrize("lower", [False, True])
@pytest.mark.parametrize("name", TOKENIZATION)
def test_xlnet_tokenizers_match_the_authors_id_for_id(tmp_path, name, lower):
    folder = REFERENCE / "hf-checkpoint" if name == "tiny" else public_data(f"tokenizers/{name}")
    for file in ("spiece.model", "tokenizer.json"):
        (copy := tmp_path / file.split(".")[0]).mkdir()
        shutil.copy(folder / file, copy)
        shutil.copy(folder / "config.json", copy)
        (copy / "tokenizer_config.json").write_text(json.dumps({"do_lower_case": lower}))
        tokenizer = load_tokenizer(str(copy))
        for case in TOKENIZATION[name]["cases"]:
            expected = case["lower" if lower else "cased"]
            assert tokenizer.rules.apply(case["text"]) == expected["normalized"]
            assert tokenizer.encode(case["text"]) == tokenizer.tokenize(case["text"]).ids == expected["ids"]


XLNET = load_tokenizer(str(REFERENCE / "tf-checkpoint"))


@pytest.mark.parametrize("rules", [Rules(), Rules(True, False, True)])
@given(text=st.text(" \n\u3000a1,`'éeΣİ\u0301ﬁ北３½😀한\u1112\u1161", max_size=20))
def test_offsets_are_in_order_and_cover_every_letter_of_the_original(rules, text):
    offsets = SentencePieceTokenizer(XLNET.serialised(), rules).tokenize(text).offsets
    assert all(0 <= start <= end <= len(text) for start, end in offsets)
    assert [start for start, _ in offsets] == sorted(start for start, _ in offsets)
    covered = {index for start, end in offsets for index in range(start, end)}
    assert {index for index, character in enumerate(text) if character.isalnum()} <= covered


def test_offsets_point_at_what_the_user_typed():
    text = "  the   ``ﬁle\u0301''  1,"
    typed = [text[start:end] for start, end in XLNET.tokenize(text).offsets]
    assert [part for part in typed if part] == ["the", "``", "ﬁ", "ﬁ", "le\u0301", "''", "1", ","]


def test_a_store_marks_lines_and_documents_and_long_lines_lose_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "_LONG_LINE", 40)
    lines = ["the first line", "the quick brown fox jumps over the lazy dog " * 9 + "end", "the last"]
    (tmp_path / "a.txt").write_text(f"{lines[0]}\n{lines[1]}\n\n{lines[2]}")
    found = TokenStore.open(
        permlm.prepare(tmp_path / "a.txt", tmp_path / "store", tokenizer=REFERENCE / "tf-checkpoint")
    )
    first, second, third = XLNET.encode_batch(lines)
    assert found.tokens.tolist() == [*first, 8, *second, 7, *third, 7]
    assert found.document_ends.tolist() == [len(first + second) + 2, len(found.tokens)]
    assert (found.counts == np.bincount(found.tokens, minlength=500)).all()
    del found  # Windows cannot change a file that is mapped
    (tmp_path / "store" / "tokens.bin").write_bytes(b"12")
    with pytest.raises(PermlmError, match=r"tokens\.bin should have"):
        TokenStore.open(tmp_path / "store")


@pytest.mark.parametrize("rule", ["blank", "file"])
def test_held_out_text_is_whole_documents_and_is_not_trained_on(tmp_path, corpus, rule):
    found = TokenStore.open(permlm.prepare(corpus, tmp_path / "store", documents=rule, characters=True))
    training, held_out = hold_out(store.TokenStore(**vars(found) | {"tokens": np.arange(len(found.tokens))}))
    held = held_out.read(0, len(held_out))
    assert sorted([*training.read(0, len(training)), *held]) == list(range(len(found.tokens)))
    assert 0.03 < len(held) / len(found.tokens) < 0.11
    assert set(held[np.diff(held, append=-1) != 1] + 1) <= set(found.document_ends)
