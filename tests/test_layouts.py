"""Hugging Face's layouts for each task, rows in memory, pipes, and files that only look like another layout."""

import datetime
import io
import json
import sys
from urllib.parse import quote

import pyarrow
import pyarrow.parquet
import pytest
from helpers import json_rows
from test_tables import pairs, read, spans, table
from test_text import documents

import permlm
from permlm.data.reader import read_records
from permlm.data.records import ReadHints
from permlm.settings import ReadOptions


@pytest.fixture(params=["jsonl", "parquet", "csv", "memory"])
def saved(request, tmp_path):
    def save(rows):
        path = tmp_path / f"rows.{request.param}"
        if request.param == "parquet":
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
        elif request.param == "csv":  # as pandas writes it
            path.write_text(table([list(rows[0]), *(row.values() for row in rows)]), encoding="utf-8", newline="")
        else:
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return rows if request.param == "memory" else path

    return save


OPTIONS = ["red", "green", "blue"]
CHOICES = {
    "race": lambda n: {"article": "P q", "question": "Q", "options": OPTIONS, "answer": "ABC"[n]},
    "swag": lambda n: {"sent1": "P q", "sent2": "Q", **{f"ending{i}": x for i, x in enumerate(OPTIONS)}, "label": n},
    "hellaswag": lambda n: {"ctx": "P q", "endings": OPTIONS, "label": str(n)},
    "arc": lambda n: {"question": "P q", "choices": {"text": OPTIONS, "label": list("123")}, "answerKey": str(n + 1)},
    "mmlu": lambda n: {"question": "P q", "subject": "art", "choices": OPTIONS, "answer": n},
    "social": lambda n: {
        "context": "P q",
        **dict(zip(["answerA", "answerB", "answerC"], OPTIONS, strict=True)),
        "label": str(n + 1),
    },
    "by text": lambda n: {"question": "P q", **dict(zip("ABC", OPTIONS, strict=True)), "answer": OPTIONS[n]},
}


@pytest.mark.parametrize("name", CHOICES)
def test_each_layout_of_choices_gives_its_options_and_answers(saved, name):
    examples = read(saved([CHOICES[name](n) for n in (2, 0, 1)]), "choice")
    assert [(x.texts[0], x.options, x.answer) for x in examples] == [("P q", (*OPTIONS,), n) for n in (2, 0, 1)]


@pytest.mark.parametrize(
    "labels",
    [
        [{"labels": x} for x in (["a", "b"], [], ["c"], ["b"])],
        [{"tags": x} for x in ("a; b", "", "c", "b")],
        [{"labels": x} for x in ("b a", "", "c", "b", "a")],
        [dict(zip("abc", x, strict=True)) for x in ([1, 1, 0], [0, 0, 0], [0, 0, 1], [0, 1, 0])],
        [{"labels": x} for x in ([0, 1], [], [2], [1])],
        [{"labels": x} for x in ([1.0, 1.0, 0.0], [0.0, 0.0, 0.0], [0.0, 0.0, 1.0], [0.0, 1.0, 0.0])],
    ],
    ids=["lists", "cells", "spaces", "columns", "numbers", "multi-hot"],
)
def test_each_layout_of_several_labels_gives_the_same_sets(saved, labels):
    source = saved([{"text": f"text number {n}"} | row for n, row in enumerate(labels)])
    found = read(source, "multilabel", label_names=["a", "b", "c"])
    assert [example.label for example in found[:4]] == [("a", "b"), (), ("c",), ("b",)]


def test_fasttext_gives_several_labels_wherever_they_stand(tmp_path):
    (path := tmp_path / "a.txt").write_text("__label__b __label__a one two\nthree __label__c\n__label__1 , four , 5\n")
    assert pairs(read(path, "multilabel")) == [("one two", ("a", "b")), ("three", ("c",)), ("four , 5", ("1",))]


def test_words_tags_and_answers_are_read_from_every_container(saved):
    rows = [{"id": "0", "tokens": ["Ada", "King", "isn't"], "pos_tags": [5, 5, 6], "ner_tags": [1, 2, 0]}]
    assert spans(read(saved(rows), "tag", label_names=["O", "B-P", "I-P"])[0]) == [("Ada King", "P")]
    answers = [{"text": ["a"], "answer_start": [2]}, {"text": [], "answer_start": []}]
    rows = [{"question": "Which", "context": "a a a", "answers": answer} for answer in answers]
    assert [example.span for example in read(saved(rows), "qa")] == [(2, 3), None]


@pytest.mark.parametrize("kind", ["Sequence", "List"])
def test_parquet_names_its_tags(tmp_path, kind):
    feature = {"feature": {"names": ["O", "B-P"], "_type": "ClassLabel"}, "_type": kind}
    metadata = {"huggingface": json.dumps({"info": {"features": {"ner_tags": feature}}})}
    content = pyarrow.table({"tokens": [["Ada", "left"]], "ner_tags": [[1, 0]]}).replace_schema_metadata(metadata)
    pyarrow.parquet.write_table(content, tmp_path / "a.parquet")
    assert spans(read(tmp_path / "a.parquet", "tag")[0]) == [("Ada", "P")]


def write_parts(folder, texts, metadata=None):
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        content = pyarrow.table({"text": text}, pyarrow.schema({"text": pyarrow.string()}, metadata))
        pyarrow.parquet.write_table(content, folder / name)


def test_a_folder_of_parquet_parts_is_one_table_for_every_command(tmp_path, run, cli):
    rows = [(f"The cat {n} drinks milk", label) for label in ("a/b", "c d") for n in range(12)]
    parts = {f"label={quote(label, safe='')}/part.{n % 12}.parquet": [text] for n, (text, label) in enumerate(rows)}
    write_parts(folder := tmp_path / "table.parquet", parts | {"empty.parquet": [], "_temporary/0.parquet": ["Stale"]})
    for litter in ("_SUCCESS", "_metadata", ".part.0.parquet.crc", "README.md"):
        (folder / litter).write_text("Not data")
    assert pairs(read(folder)) == rows
    assert [(row["text"], row["label"]) for row in json_rows(cli("score", run, folder, "--json")[1])] == rows
    assert sorted(documents(folder)) == sorted([text] for text, _ in rows)
    assert cli("finetune", run, folder, "--task", "classify", "--steps", 1, "--out", tmp_path / "clf")[0] == 0
    assert [row.text for row in permlm.load(tmp_path / "clf").predict_file(folder)] == [text for text, _ in rows]
    assert permlm.load(run).embed_file(folder, tmp_path / "vectors.npy") == len(rows)


def test_parquet_parts_keep_the_names_of_their_labels(tmp_path):
    def named(*names):
        return {"huggingface": json.dumps({"info": {"features": {"label": {"names": names, "_type": "ClassLabel"}}}})}

    write_parts(tmp_path, {"label=0/a.parquet": ["a b"], "label=1/a.parquet": ["c d"]}, named("bad", "good"))
    assert pairs(read(tmp_path)) == [("a b", "bad"), ("c d", "good")]
    write_parts(tmp_path, {"label=1/b.parquet": ["e f"]}, named("good", "bad"))
    with pytest.raises(permlm.DataError, match=r"b\.parquet names its labels otherwise"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ("test-00000.parquet", "holds the splits test and train"),
        ("_delta_log/0.checkpoint.parquet", "is a Delta table"),
        ("more.csv", "a folder of only Parquet parts"),
    ],
)
def test_a_folder_that_is_not_one_table_is_refused(tmp_path, other, message):
    write_parts(tmp_path, {"train-00000.parquet": ["a b"], other: ["c d"]})
    with pytest.raises(permlm.DataError, match=message):
        read(tmp_path)


@pytest.mark.parametrize("names", ["a,a,a_2", "a_3,a,a", "a,A,a_2,a_2_2,a", "a,,a"])
@pytest.mark.parametrize("kind", ["csv", "parquet", "frame"])
def test_no_column_is_lost_to_a_name_that_repeats(tmp_path, kind, names):
    names = [*names.split(","), "text"]
    values = [*(f"v{n}" for n in range(len(names) - 1)), "The cat drinks"]
    content = pyarrow.table([[value] for value in values], names)
    (tmp_path / "a.csv").write_text(table([names, values]))
    pyarrow.parquet.write_table(content, tmp_path / "a.parquet")
    source = pytest.importorskip("pandas").DataFrame([values], columns=names) if kind == "frame" else None
    [record] = read_records(tmp_path / f"a.{kind}" if source is None else source, ReadHints(ReadOptions()))
    assert list(record.fields.values()) == values
    assert all(record.fields[name] == values[names.index(name)] for name in names if name not in ("", "A"))


def test_a_late_value_in_a_column_with_no_name_replaces_no_other(tmp_path):
    (tmp_path / "a.csv").write_text("text,column 3,\n" + "a b,c,\n" * 1000 + "d e,f,late\n")
    *_, last = read_records(tmp_path / "a.csv", ReadHints(ReadOptions()))
    assert list(last.fields.values()) == ["d e", "f", "late"]


def test_columns_that_are_not_used_pass_through(tmp_path, run, cli):
    when = pyarrow.array([datetime.datetime(2026, 1, 2)], pyarrow.timestamp("ns"))
    columns = {"when": when, "tags": [["a", "b"]], "ratio": [float("nan")], "method": ["mine"], "body": ["The cat"]}
    pyarrow.parquet.write_table(pyarrow.table(columns), path := tmp_path / "a.parquet")
    [row] = json_rows(cli("score", run, path, "--json")[1])
    assert row["when"].startswith("2026-01-02") and (row["tags"], row["ratio"]) == (["a", "b"], None)
    assert (row["input_method"], row["method"], row["text"]) == ("mine", "forward", "The cat")


def test_rows_in_memory_are_trained_on_and_evaluated(tmp_path, run):
    rows = [{"text": f"The cat {n}", "label": n % 2} for n in range(20)]
    (path := tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    ours, theirs = (permlm.finetune(run, x, "classify", tmp_path / type(x).__name__, steps=2) for x in (rows, path))
    assert ours.predict("The owl") == theirs.predict("The owl") and ours.evaluate(iter(rows)) == theirs.evaluate(path)


@pytest.mark.parametrize(
    "lines",
    [
        [f"Well, number {n} is here" for n in range(9)],
        [f"It cost {n},000 dollars in all" for n in range(1, 9)],
        [f"\tAn indented line, number {n}" for n in range(9)],
        [f"the cat {n}\tle chat {n}" for n in range(9)],
        ["Text, as we know, is data", "Labels, alas, are not"],
        ["> A quotation", "AND A SHOUT"],
        ["[1] A note", '{"a": 1}', "More prose", "And more"],
        ["Hello there", "Thank you", "", "Good night", "So long", "", "Plan B"],
        ["Hello.", "Thanks!", "", "Yes"],
    ],
    ids=lambda lines: lines[0],
)
def test_prose_that_looks_a_little_like_data_stays_prose(tmp_path, capsys, lines):
    (path := tmp_path / "a.txt").write_text("\n".join(lines))
    assert [line for found in documents(path) for line in found] == [line.strip() for line in lines if line]
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    "content",
    [
        "text,label\n" + '"one,\ntwo",0\n' * 1500,
        '{"text": "one,\\ntwo"}\n' * 1500,
        json.dumps([{"text": "one,\ntwo"}] * 1500, indent=1),
    ],
    ids=["csv", "lines", "list"],
)
def test_a_pipe_is_read_as_a_file_is(monkeypatch, content):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content.encode())))
    assert [record.get("text") for record in read_records("-", ReadHints(ReadOptions()))] == ["one,\ntwo"] * 1500


def test_a_single_column_keeps_its_commas(tmp_path):
    texts = ["Well, yes", "No, never", "text", "Maybe, later"]
    (path := tmp_path / "a.csv").write_text("\n".join(["text", *texts]))
    assert documents(path) == [[text] for text in texts]


def conllu(words, comments=""):
    """Each word is `id:form`, with a `+` after it where no space follows."""
    rows = [(*word.rstrip("+").split(":"), "SpaceAfter=No" if word[-1] == "+" else "_") for word in words.split()]
    tags = "\t".join(["_", "{}", *"_____"])
    lines = (f"{n}\t{form}\t{tags.format('X' if form.isalpha() else 'SYM')}\t{misc}\n" for n, form, misc in rows)
    return comments + "".join(lines) + "\n"


ENGLISH = "1:I 2-3:don't 2:do 3:n't 4:know+ 4.1:it 5:."
FRENCH = "1:Il 2:parle 3-4:du 3:de 4:le 5:chat+ 6:."


@pytest.mark.parametrize(
    ("words", "comments", "text"),
    [
        (ENGLISH, "", "I don't know."),
        (FRENCH, "", "Il parle du chat."),
        ("1-2:Vámonos+ 1:Vamos 2:nos 3:!", "", "Vámonos!"),
        ("1:我+ 2:用 3:Python 4:写+ 5:。", "", "我用 Python 写。"),
        ("1:我 2:写", "", "我写"),
        ("1:Yes 2:, 3:# 4:1", "# text = Yes, #1\n# text_en = No\n", "Yes, #1"),
        ("1:Yes+ 2:!", "# text = An earlier draft\n", "Yes!"),
    ],
)
def test_conllu_gives_its_sentences_as_they_were_written(tmp_path, words, comments, text):
    (path := tmp_path / "a.conllu").write_text(conllu(words, comments) + conllu("1:So 2:on"), encoding="utf-8")
    assert documents(path) == [[text], ["So on"]]


@pytest.mark.parametrize("name", ["a.conllu", "a.cupt"])
@pytest.mark.parametrize("columns", ["ID FORM UPOS MISC MY:NE", "FORM MY:NE MISC UPOS", "UPOS MISC ID MY:NE FORM"])
def test_global_columns_names_the_columns(tmp_path, name, columns):
    words = [("1", "#", "SYM", "SpaceAfter=No", "O"), ("2", "Ada", "PROPN", "_", "B-PER")]
    rows = [dict(zip(["ID", "FORM", "UPOS", "MISC", "MY:NE"], word, strict=True)) for word in words]
    body = "".join("\t".join(map(row.get, columns.split())) + "\n" for row in rows)
    (path := tmp_path / name).write_text(f"# global.columns = {columns}\n# any remark\n{body}")
    assert documents(path) == [["#Ada"]]
    assert spans(read(path, "tag")[0]) == [("#", "SYM"), ("Ada", "PROPN")]
    assert spans(read(path, "tag", label="MY:NE")[0]) == [("Ada", "PER")]


def test_conllu_without_tags_gives_its_sentences(tmp_path):
    rows = "".join(f"{n}\t{word}" + "\t_" * 8 + "\n" for n, word in enumerate(["Ada", "left"], 1))
    (path := tmp_path / "a.txt").write_text(f"# sent_id = 1\n{rows}\n{rows}")
    assert documents(path) == [["Ada left"]] * 2
    with pytest.raises(permlm.DataError, match="line 2: the label is missing"):
        read(path, "tag")


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["1,250", "950.5"], [1250, 950.5]),
        (["1.234,5", "1.250", "7"], [1234.5, 1250, 7]),
        (["1,234,567", "1.250"], [1234567, 1.25]),
        (["1 250,5", "−0,125"], [1250.5, -0.125]),
        (["1.250", "3"], [1.25, 3]),
    ],
)
def test_the_columns_other_numbers_say_what_a_mark_means(saved, cells, numbers):
    rows = [{"text": "a b", "label": cell} for cell in cells]
    assert [example.label for example in read(saved(rows), "regress")] == numbers


def test_a_title_above_words_and_a_label_in_another_case_change_nothing(tmp_path):
    rows = [
        ("Names", "", ""),
        ("sentence_id", "word", "tag"),
        *[(n // 2, "Ada", "B-PER") for n in range(5)],
        (2, "Eli", "B-per"),
    ]
    (path := tmp_path / "a.csv").write_text(table(rows), newline="")
    assert [[label for _, label in spans(example)] for example in read(path, "tag")] == [["PER", "PER"]] * 3


def test_a_missing_number_in_the_first_row_makes_no_header(tmp_path):
    (path := tmp_path / "a.tsv").write_text("great food\tn/a\n" + "".join(f"dish {n}\t{n}\n" for n in range(6)))
    with pytest.raises(permlm.DataError, match="line 1: the label 'n/a'"):
        read(path, "regress")
