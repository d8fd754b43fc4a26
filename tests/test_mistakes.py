"""`evaluate --by-class` and `--errors`, against the model's own predictions."""

import csv
from collections import Counter

import pytest
from helpers import close, json_rows
from seqeval.metrics import classification_report
from sklearn.metrics import confusion_matrix, precision_recall_fscore_support

import permlm

WORDS = ["cat", "dog", "owl", "milk", "mice", "=sticks"]
TEXTS = [f"{first} {second}" for first in WORDS for second in WORDS]
ROWS = {
    "classify": [{"text": text, "label": "abc"[n % 3]} for n, text in enumerate(TEXTS)],
    "multilabel": [{"text": text, "labels": list("abc"[n % 3 :])} for n, text in enumerate(TEXTS)],
    "regress": [{"text": text, "score": n / 7} for n, text in enumerate(TEXTS)],
    "tag": [
        {"tokens": x.strip("=").replace("=", "").split(), "tags": ["B-A", "OB"[n % 2] + "-B" * (n % 2)]}
        for n, x in enumerate(TEXTS)
    ],
    "qa": [{"context": x, "question": "who", "answers": {"text": x.split()[:1], "answer_start": [0]}} for x in TEXTS],
    "choice": [{"question": text, "options": WORDS[:3], "answer": "ABC"[n % 3]} for n, text in enumerate(TEXTS)],
}


def tuned(tmp_path, run, task):
    return permlm.finetune(run, ROWS[task], task, tmp_path / "tuned", steps=1, lr=1e-6, seed=1)


def sheet(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines()))


def test_classes_and_confusions_are_scikit_learns_and_mistakes_are_safe_in_a_spreadsheet(tmp_path, run, cli):
    predicted, truth = tuned(tmp_path, run, "classify").predict(TEXTS), [row["label"] for row in ROWS["classify"]]
    guesses, path = [x["label"] for x in predicted], tmp_path / "test.csv"
    path.write_text("text,label\n" + "".join(f"{text},{label}\n" for text, label in zip(TEXTS, truth, strict=True)))
    arguments = ("evaluate", tmp_path / "tuned", path, "--by-class")
    [found], matrix = json_rows(cli(*arguments, "--json")[1]), confusion_matrix(truth, guesses).tolist()
    expected = zip(*precision_recall_fscore_support(truth, guesses, zero_division=0), strict=True)
    close([list(own.values()) for own in found["classes"].values()], list(expected))
    assert [[found["confusion"][true].get(guess, 0) for guess in "abc"] for true in "abc"] == matrix
    printed = cli(*arguments, "--errors", tmp_path / "errors.csv")[1].splitlines()
    assert [list(map(int, line.split("\t")[1:])) for line in printed[-3:]] == matrix
    wrong = [
        (x["probability"], text) for x, text, true in zip(predicted, TEXTS, truth, strict=True) if x["label"] != true
    ]
    assert [row["text"] for row in sheet(tmp_path / "errors.csv")] == [
        "'" * text.startswith("=") + text for _, text in sorted(wrong, reverse=True)
    ]
    assert cli(*arguments, "--errors", tmp_path / "errors.csv")[0] == 2
    assert "need a fine-tuned model" in cli("evaluate", run, path, "--by-class")[2]


def test_entities_by_class_are_seqevals(tmp_path, run):
    lm, rows = tuned(tmp_path, run, "tag"), ROWS["tag"]
    guesses = []
    for row, found in zip(rows, lm.predict([" ".join(row["tokens"]) for row in rows]), strict=True):
        guesses.append(tags := ["O"] * len(row["tokens"]))
        for span in found["spans"]:
            for number in range(len(span["text"].split())):
                tags[bool(span["start"]) + number] = f"{'BI'[number]}-{span['label']}"
    expected = classification_report([row["tags"] for row in rows], guesses, output_dict=True, zero_division=0)
    for label, own in lm.evaluate(rows, by_class=True)["classes"].items():
        close(list(own.values()), list(expected[label].values()))


@pytest.mark.parametrize("task", ["multilabel", "regress", "tag", "qa", "choice"])
def test_every_task_lists_as_many_mistakes_as_it_counts_with_the_surest_first(tmp_path, run, task):
    lm, has_classes = tuned(tmp_path, run, task), task not in ("regress", "qa")
    found, rows = (
        lm.evaluate(ROWS[task], by_class=has_classes, errors=tmp_path / "errors.csv"),
        sheet(tmp_path / "errors.csv"),
    )
    confidences = [float(row["confidence"]) for row in rows]
    assert rows and confidences == sorted(confidences, reverse=True) and all(x["true"] != x["predicted"] for x in rows)
    if has_classes:
        counts = Counter(
            {(true, x): n for true, own in found["confusion"].items() for x, n in own.items() if x != true}
        )
        assert len(rows) == counts.total() and confidences[0] <= 1
        return
    assert len(rows) == round(len(TEXTS) * (1 - found.get("exact_match", 0)))
    with pytest.raises(permlm.UnsupportedError, match="no classes"):
        lm.evaluate(ROWS[task], by_class=True)
