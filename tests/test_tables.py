"""Labelled files as people save them."""

import csv
import io
import json

import pytest
from helpers import public_data

from permlm import PermlmError
from permlm.settings import DataOptions
from permlm.tasks.common.registry import TASKS, read_examples

ROWS = [("NA", "1"), ('He said "no", twice; then left', "0"), ("null", "1"), ("很好，很快", "0")]
ROWS += [(f"plain text number {index}", str(index % 2)) for index in range(12)]


def read(path, task="classify", **options):
    return read_examples(TASKS[task], path, DataOptions(**options), None)


def pairs(examples):
    return [(*example.texts, example.label) for example in examples]


def table(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


HEADED = [("text", "label"), *ROWS]
FILES = {
    "mark.csv": table(HEADED).encode("utf-8-sig"),
    "utf16.tsv": table(HEADED, delimiter="\t").encode("utf-16"),
    "gb.csv": table(HEADED).encode("gb18030"),
    "semicolons.csv": table([("Text", "Label"), *((text, label + ",0") for text, label in ROWS)], delimiter=";"),
    "hint.csv": "sep=;\n" + table(HEADED, delimiter=";"),
    "no-header.csv": table(ROWS),
    "title.csv": "Reviews, May\n\n" + table(HEADED),
    "padded-title.csv": table([("Reviews", ""), ("", ""), *HEADED]),
    "empty-rows.csv": table([*HEADED[:3], (), ("", ""), *HEADED[3:], ()]),
    "header-case.csv": table(
        [(" LABEL ", "id", "Review "), *((label, i, text) for i, (text, label) in enumerate(ROWS))]
    ),
    "unknown-names.csv": table([("verdict", "utterance"), *(row[::-1] for row in ROWS)]),
    "index.csv": table([("", "text", "label"), *((i, *row) for i, row in enumerate(ROWS))]),
    "trailing.csv": table([(*row, "") for row in HEADED]),
    "floats.csv": table([HEADED[0], *((text, label + ".0" * (i % 3 == 0)) for i, (text, label) in enumerate(ROWS))]),
    "totals.csv": table([*HEADED, ("Total", 8)]),
    "joined.csv": table([*HEADED[:6], HEADED[0], *HEADED[6:]]),
    "titled.txt": table([("Reviews", ""), *HEADED]),
    "raw.tsv": "".join(f"{text}\t{label}\n" for text, label in HEADED),
    "rows.jsonl": "".join(json.dumps({"text": text, "label": float(label)}) + "\n" for text, label in ROWS),
    "rows.json": json.dumps([{"text": text, "label": int(label)} for text, label in ROWS], indent=1),
}


@pytest.mark.parametrize("name", FILES)
def test_an_ordinary_file_reads_as_a_clean_one(tmp_path, name):
    content = FILES[name]
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    assert pairs(read(tmp_path / name)) == ROWS


def test_workbooks_and_parquet_read_as_a_clean_file(tmp_path):
    import openpyxl
    import pyarrow.parquet

    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet("data")
    for row in [("Reviews",), (), HEADED[0], *((text, int(label)) for text, label in ROWS)]:
        sheet.append((None, *row))
    book.save(tmp_path / "a.xlsx")
    columns = {"text": [text for text, _ in ROWS], "label": [int(label) for _, label in ROWS]}
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet")
    assert pairs(read(tmp_path / "a.xlsx")) == pairs(read(tmp_path / "a.parquet")) == ROWS


@pytest.mark.parametrize("separator", [",", "\t"])
def test_a_quoted_field_may_run_over_lines(tmp_path, separator):
    rows = [("one\ntwo, and\tthree", "0"), *ROWS]
    (tmp_path / "a.txt").write_text(table([HEADED[0], *rows], delimiter=separator), encoding="utf-8", newline="")
    examples = read(tmp_path / "a.txt")
    assert pairs(examples) == rows and examples[1].place.endswith("line 4")


@pytest.mark.parametrize("after_the_row", ["", "  "])
def test_spaces_before_a_line_break_stay_in_a_quoted_field(tmp_path, after_the_row):
    texts = ["one  \ntwo", 'say "no" \n  \nthen, "go"  \nhome', '" \nquote', "plain"]
    rows = [HEADED[0][::-1], *((index % 2, text) for index, text in enumerate(texts))]
    content = table(rows, quoting=csv.QUOTE_ALL).replace("\r\n", f"{after_the_row}\n")
    (tmp_path / "a.csv").write_text(content)
    assert [example.texts[0] for example in read(tmp_path / "a.csv")] == texts


@pytest.mark.parametrize("closing", ['the end"', "no end"])
def test_unbalanced_quotes_in_a_tsv_lose_no_row(tmp_path, closing):
    rows = [('"It starts here', "0"), *ROWS[4:], (closing, "1")]
    (tmp_path / "a.tsv").write_text("".join(f"{text}\t{label}\n" for text, label in [HEADED[0], *rows]))
    assert pairs(read(tmp_path / "a.tsv")) == rows


def test_texts_that_look_like_a_header_or_like_rows_stay_texts(tmp_path):
    (tmp_path / "a.csv").write_text('label,text\n0,text\n1,"one\ntwo, three"\n0,a b\n')
    assert pairs(read(tmp_path / "a.csv")) == [("text", "0"), ("one\ntwo, three", "1"), ("a b", "0")]


def test_pairs_with_decimal_commas_and_no_header(tmp_path):
    (tmp_path / "a.csv").write_text("a cat;the cat;3,8\na dog;an owl;0,25\nan owl;one owl;5\n")
    assert pairs(read(tmp_path / "a.csv", "regress")) == [
        ("a cat", "the cat", 3.8),
        ("a dog", "an owl", 0.25),
        ("an owl", "one owl", 5),
    ]


def test_every_repair_is_counted_with_an_example(tmp_path, capsys):
    (tmp_path / "a.csv").write_text("Title\ntext,label\na b,good\n,\nc d,Good\ne f,good\ng h,bad\n")
    assert [example.label for example in read(tmp_path / "a.csv")] == ["good"] * 3 + ["bad"]
    messages = capsys.readouterr().err
    for expected in ("1 title row: line 1", "1 empty row: line 4", "line 5, 'Good' as 'good'", "text in column 'text'"):
        assert expected in messages


@pytest.mark.parametrize(
    ("task", "content", "message"),
    [
        ("classify", table(HEADED) + "one, two,1\n", "line 18: this row is ragged"),
        ("classify", table(HEADED) + "alone\n", "line 18: this row is ragged"),
        ("classify", table(HEADED) + "no label,\n", "line 18: the label is missing"),
        ("classify", table(HEADED) + '"open, 1\nnext,0\n', "line 18: a quoted field is not closed"),
        ("classify", "text,label\n", "no rows"),
        ("classify", "", "empty"),
        ("classify", "id,label\n1,a\n2,b\n3,a\n", "column of text is not clear"),
        ("classify", "text,label\n,a\n,b\n,a\n", "'text' has no text in any row"),
        (
            "classify",
            table([("title", "summary", "label"), *((x, x, y) for x, y in ROWS)]),
            "'title', 'summary'.*`text`",
        ),
        ("classify", table([("text", "spam", "urgent"), *((x, y, y) for x, y in ROWS)]), "'spam', 'urgent'.*`label`"),
        ("regress", table(HEADED) + "a b,nan\n", "line 18: the label 'nan' is not a plain"),
        ("regress", table(HEADED) + 'a b,"1,234"\n', "line 18.*decimals or thousands"),
        ("tag", "a O\nb\n", "line 2.*its tag is missing"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_bad_table_is_named_with_its_line(tmp_path, task, content, message):
    (tmp_path / "a.csv").write_text(content, encoding="utf-8", newline="")
    with pytest.raises(PermlmError, match=f"a.csv.*{message}"):
        read(tmp_path / "a.csv", task)


def spans(example):
    return [(example.texts[0][start:end], label) for start, end, label in example.spans]


@pytest.mark.parametrize(
    "tags",
    ["I-P I-P O I-L", "B-P I-P O B-L", "B-P E-P O S-L", "B-P L-P O U-L", "P P O L", "P-B P-I O L-B", "b-P i-P o b-L"],
)
def test_every_tag_scheme_gives_the_same_spans(tmp_path, tags):
    lines = [f"{word} X {tag}" for word, tag in zip(["Ada", "King", "#", "北"], tags.split(), strict=True)]
    (tmp_path / "a.conll").write_text("-DOCSTART- X O\n\n" + "\n".join(lines), encoding="utf-8")
    assert list(map(spans, read(tmp_path / "a.conll", "tag"))) == [[("Ada King", "P"), ("北", "L")]]


def test_conllu_gives_upos_and_passes_over_what_is_no_word(tmp_path):
    rows = [("1-2", "don't", "_", "_"), ("1", "do", "AUX", "VB"), ("2", "n't", "PART", "RB"), ("2.1", "go", "_", "_")]
    body = "".join(f"{index}\t{form}\t_\t{upos}\t{xpos}" + "\t_" * 5 + "\n" for index, form, upos, xpos in rows)
    (tmp_path / "a.conllu").write_text("# text = don't\n" + body)
    assert spans(read(tmp_path / "a.conllu", "tag")[0]) == [("do", "AUX"), ("n't", "PART")]
    assert spans(read(tmp_path / "a.conllu", "tag", label="xpos")[0]) == [("do", "VB"), ("n't", "RB")]


def test_wrong_answer_offsets_are_repaired_and_counted(tmp_path, capsys):
    answers = [{"text": "北京", "answer_start": 7}, {"text": "南京", "answer_start": -1}]
    paragraph = {
        "context": "北京很大。我爱北京",
        "qas": [{"question": "哪里", "answers": [answer]} for answer in answers],
    }
    paragraph["qas"][0]["answers"][0]["answer_start"] = 6.0
    (tmp_path / "a.json").write_text(json.dumps({"data": [{"paragraphs": [paragraph]}]}))
    assert [example.span for example in read(tmp_path / "a.json", "qa")] == [(7, 9), None]
    assert capsys.readouterr().err.count("1 answer") == 2


@pytest.mark.parametrize(
    ("task", "name", "count"),
    [
        ("classify", "sst2/train.tsv", 6920),
        ("classify", "waimai/waimai_10k.csv", 11_980),
        ("classify", "rte/train.tsv", 2490),
        ("classify", "mrpc/train.tsv", 3668),
        ("regress", "stsb/stsb-en-train.csv", 5749),
        ("tag", "wikigold/wikigold.conll.txt", 1696),
        ("tag", "msra-ner/train.txt", 4000),
        ("qa", "squad2/train.json", 4976),
        ("qa", "xquad/xquad.zh.json", 1190),
        ("qa", "cmrc2018/cmrc2018_dev.json", 3219),
        ("choice", "race/train", 2363),
    ],
)
def test_public_sets_are_read_whole_with_no_flags(task, name, count):
    assert len(read(public_data(name), task)) == count
