"""The small files in `cases/`. Each stands for a kind of file that is easy to misread."""

import json
import re
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from helpers import close, from_hub, json_rows
from seqeval.metrics import f1_score
from seqeval.metrics.sequence_labeling import get_entities
from test_finetune import task_with
from test_layouts import ENGLISH, FRENCH, conllu
from test_tables import pairs, read, spans
from test_text import documents

import permlm
from permlm.api import LanguageModel
from permlm.model.heads import HeadConfig
from permlm.settings import DataOptions
from permlm.tasks.common.registry import TASKS, read_examples

CASES = Path(__file__).parent / "cases"
REVIEWS = ["great food", "lovely staff", "really nice", "very good value", "superb view", "nice and quiet"]
REVIEWS += ["awful food", "rude staff", "really bad", "very poor value", "dirty room", "loud and cold"]


@pytest.fixture(scope="module")
def models(run):
    """The pretrained model, and the same under an untrained head of each kind."""
    found = {"lm": permlm.load(run)}
    for task, file in (("classify", "tab-separated.txt"), ("tag", "conll-named.txt")):
        model = permlm.load(run)._model
        found[task] = LanguageModel(task_with(model, task, read(CASES / file, task)).model)
    return found


def test_every_case_is_tested():
    source = Path(__file__).read_text(encoding="utf-8")
    assert [path.name for path in CASES.iterdir() if path.is_file() and f'"{path.name}"' not in source] == []


def proteins():
    return ["".join(part.splitlines()[1:]) for part in (CASES / "two-proteins.fasta").read_text().split(">")[1:]]


@pytest.mark.parametrize(
    ("name", "texts"),
    [
        ("stimuli.csv", [f"While the cook stirred{comma} the soup boiled over." for comma in (",", "")]),
        ("two-proteins.fasta", proteins()),
        ("tab-separated.txt", REVIEWS),
        ("fasttext.txt", REVIEWS),
        ("conll-named.txt", ["We showed Ada Eli ."] * 2),
        ("unlabelled.conll", ["Ada Quill left", "Eli stayed"]),
        ("ner.parquet", ["Ada lives here"] * 3),
        ("text-like-a-header.csv", (CASES / "text-like-a-header.csv").read_text().splitlines()),
        ("text-like-a-total.csv", ["Loved it a lot", "The plot was dull", "Total"]),
        ("no-header.csv", [line.split(",")[0] for line in (CASES / "no-header.csv").read_text().splitlines()]),
        ("hidden.xlsx", ["The cat drinks milk.", "The dog eats."]),
        ("short-cp1252.txt", ["Größe"]),
        ("shift-jis.txt", (CASES / "shift-jis.txt").read_text(encoding="shift-jis").splitlines()),
        ("one-nul.txt", (CASES / "one-nul.txt").read_text().replace("\0", "").splitlines()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_all_commands_find_the_same_texts(tmp_path, models, name, texts):
    path, lm = CASES / name, models["lm"]
    assert [row.text for row in lm.score_file(path)] == texts
    assert [row.text for row in models["classify"].predict_file(path)] == texts
    assert [row.text for row in models["tag"].predict_file(path)] == texts
    assert [line for lines in documents(path) for line in lines] == texts
    lm.embed_file(path, tmp_path / "vectors.npy")
    close(np.load(tmp_path / "vectors.npy"), lm.embed(texts))


def test_a_tagger_gives_each_word_of_conllu_a_span_in_the_text_that_it_returns(tmp_path, run):
    (path := tmp_path / "a.conllu").write_text(conllu(ENGLISH) + conllu(FRENCH))
    tagger = LanguageModel(task_with(permlm.load(run)._model, "tag", read(path, "tag")).model)
    rows = list(tagger.predict_file(path))
    found = [[row.fields["text"][span["start"] : span["end"]] for span in row.result["spans"]] for row in rows]
    assert found == [["I", "do", "n't", "know", "."], ["Il", "parle", "de", "le", "chat", "."]]
    assert rows[0].text == "I don't know."


def test_score_keeps_a_tables_other_columns(run, cli):
    _, out, messages = cli("score", run, CASES / "stimuli.csv", "--json")
    assert [(row["item"], row["condition"]) for row in json_rows(out)] == [("1", "comma"), ("1", "none")]
    assert "'sentence' (--text names another)" in messages
    assert cli("score", run, CASES / "stimuli.csv", "--text", "condition")[1].splitlines()[1].endswith("\tnone")
    assert cli("score", run, CASES / "stimuli.csv", "--layout", "lines")[1].count("\n") == 3


@pytest.mark.parametrize(("name", "task"), [("corpus.parquet", None), ("ner.parquet", "tag"), ("squad.parquet", "qa")])
def test_parquet_reads_as_its_json_lines_twin(tmp_path, name, task):
    import pyarrow.parquet

    rows = pyarrow.parquet.read_table(CASES / name).to_pylist()
    (twin := tmp_path / "twin.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    ours, theirs = (list(map(repr, read(path, task) if task else documents(path))) for path in (CASES / name, twin))
    assert ours == theirs and len(ours) == len(rows)


@pytest.mark.parametrize(
    ("name", "task", "message"),
    [
        ("one-stray-tag.conll", "tag", "line 5: the tag '-'"),
        ("unlabelled.conll", "tag", "line 1: expected words with their tags"),
        ("inner-quotes.csv", "classify", "line 3: a quoted field"),
        ("comma-labels.tsv", "classify", "line 3.*task='multilabel'"),
        ("doccano-list-labels.jsonl", "classify", "line 13.*task='multilabel'"),
    ],
)
def test_an_error_names_the_file_the_line_and_the_cause(name, task, message):
    with pytest.raises(permlm.DataError, match=f"{name}, {message}"):
        read(CASES / name, task)


@pytest.mark.parametrize(
    ("name", "task", "labels", "notice"),
    [
        ("tab-separated.txt", "classify", list("111111000000"), "header=True"),
        ("fasttext.txt", "classify", ["good"] * 6 + ["bad"] * 6, "fastText"),
        ("no-header.csv", "classify", ["shipping", *["praise", "complaint"] * 5], "header=True"),
        ("stray-quotes.csv", "classify", list("101010"), "line 2.*quotes=True"),
        ("thousands.csv", "regress", [1250, 12500, 950.5, 800.25], "is read as 12500"),
        (
            "comma-labels.tsv",
            "multilabel",
            [*map(tuple, ["1", "12", "2", "1", "12", "01", "0", "0", "02", "2", "0", "02"])],
            "','",
        ),
        (
            "doccano-list-labels.jsonl",
            "multilabel",
            [("good",)] * 6 + [("bad",)] * 6 + [("bad", "good")] * 2 + [()] * 2,
            "",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_row_has_its_right_label(capsys, name, task, labels, notice):
    assert [example.label for example in read(CASES / name, task)] == labels
    assert re.search(notice, capsys.readouterr().err)


def test_a_flag_gives_the_other_reading():
    assert len(read(CASES / "no-header.csv", header=True)) == 10
    assert len(read(CASES / "stray-quotes.csv", quotes=True)) == 3
    assert read(CASES / "comma-labels.tsv", label_separator="none")[1].label == "1,2"
    assert len(read(CASES / "minus-one-label.jsonl", unlabelled="none")) == 40
    assert [read(CASES / "digit-options.jsonl", "choice", answers=way)[0].answer for way in ("text", "from-0")] == [
        1,
        2,
    ]


def test_an_answer_that_is_both_an_index_and_a_text_gets_a_notice(capsys):
    assert read(CASES / "digit-options.jsonl", "choice")[0].answer == 1
    assert "`answers='text'`; from-0 would fit too" in capsys.readouterr().err


def test_minus_one_marks_no_label_unless_it_is_on_a_scale(tmp_path, capsys):
    rows = json_rows((CASES / "minus-one-label.jsonl").read_text())
    labelled = [str(row["label"]) for row in rows if row["label"] >= 0]
    assert [example.label for example in read(CASES / "minus-one-label.jsonl")] == labelled
    assert f"{40 - len(labelled)} unlabelled rows" in capsys.readouterr().err
    for scale in (["-1", "1"], ["-1", "0", "1"], ["-2", "-1", "0", "1", "2"]):
        (tmp_path / "a.csv").write_text("text,label\n" + "".join(f"a b,{label}\n" for label in scale))
        assert [example.label for example in read(tmp_path / "a.csv")] == scale


@pytest.mark.parametrize(
    ("known", "first"),
    [
        (None, "entailment"),
        (["CONTRADICTION", "NEUTRAL", "ENTAILMENT"], "ENTAILMENT"),
        (["LABEL_0", "LABEL_1", "LABEL_2"], "LABEL_0"),
        (["0", "1", "2"], "0"),
    ],
)
def test_named_labels_are_matched_to_a_models_by_name_or_else_by_number(known, first):
    head = known and HeadConfig("classify", "sequence", known)
    assert read_examples(TASKS["classify"], CASES / "nli.parquet", DataOptions(), head)[0].label == first


def test_bytes_and_escapes_become_the_text():
    assert pairs(read(CASES / "bytes.parquet"))[0] == ("café A lovely film", "1")
    texts = [example.texts[0] for example in read(CASES / "line-break.xlsx")]
    assert any("\n" in text for text in texts) and not any("_x000D_" in text or "\r" in text for text in texts)


def test_a_far_empty_cell_costs_no_memory():
    tracemalloc.start()
    assert len(read(CASES / "far-cell.xlsx")) == 8
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6


def test_a_stray_nul_gets_a_notice(capsys):
    documents(CASES / "one-nul.txt")
    assert capsys.readouterr().err.count("1 NUL character: line 21") == 1


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("one-bad-byte.txt", "line 103: byte 0x92 is not valid utf-8"),
        ("one-stray-byte.txt", "line 31: byte 0x92 is not valid utf-8"),
        ("formulas.xlsx", "cell C2 holds a formula whose result is not in the file"),
    ],
)
def test_a_file_that_cannot_be_read_as_it_looks_is_refused(run, cli, name, message):
    status, out, messages = cli("score", run, CASES / name)
    assert status == 2 and not out and f"{name}, {message}" in messages


def test_a_merged_context_comes_before_each_of_its_rows(models):
    rows = models["lm"].score_file(CASES / "merged.xlsx", text="target")
    expected = [models["lm"].score(word, context="The children went outside to").log_prob for word in ("play", "eat")]
    close([row.result.log_prob for row in rows], expected)


@pytest.mark.parametrize(
    "name",
    [
        "tokens-and-tags.jsonl",
        "word-per-row.csv",
        "label-studio-min.json",
        "label-studio-full.json",
        "utf16-offsets.jsonl",
    ],
)
def test_every_layout_of_entities_gives_the_same_spans(name):
    expected = [[("Bram Otter", "PER"), ("Lakeby", "LOC")], [("Eli", "PER"), ("Port Alder", "LOC")]]
    assert list(map(spans, read(CASES / name, "tag")))[:2] == expected


@pytest.mark.parametrize(
    ("name", "text", "found", "notice"),
    [
        ("header-row.conll", "We showed Ada Bram .", [("Ada", "PER"), ("Bram", "PER")], "1 header: line 1"),
        ("cluener-layout.json", "北京今天下雨。", [("北京", "address")], ""),
        ("space-as-token.conll", "北京 下雨", [("北京", "LOC")], ""),
        (
            "utf16-offsets.jsonl",
            "🎉🎉 Bram Otter visited Lakeby . ok",
            [("Bram Otter", "PER"), ("Lakeby", "LOC")],
            "40 spans",
        ),
    ],
)
def test_the_first_sentence_has_its_text_and_spans(capsys, name, text, found, notice):
    first = read(CASES / name, "tag")[0]
    assert (first.texts[0], spans(first)) == (text, found) and notice in capsys.readouterr().err


def test_bare_tags_are_scored_as_seqeval_scores_them(run):
    examples = read(CASES / "bare-bio.conll", "tag")
    assert [text for text, _ in spans(examples[0])] == ["Bram Otter", "Lakeby"]
    sentences = (CASES / "bare-bio.conll").read_text().strip().split("\n\n")
    truth = [[line.split()[1] for line in sentence.splitlines()] for sentence in sentences]
    guesses = [[tag.replace("I", "B") for tag in tags] for tags in truth]
    predictions = [
        {"spans": [{"start": x.words[a][0], "end": x.words[b][1], "label": "SPAN"} for _, a, b in get_entities(tags)]}
        for x, tags in zip(examples, guesses, strict=True)
    ]
    task = task_with(permlm.load(run)._model, "tag", examples)
    close(task.metrics(examples, predictions)["f1"], f1_score(truth, guesses))


def test_chinese_questions_ask_for_their_extra_before_any_training(monkeypatch):
    monkeypatch.setitem(sys.modules, "nltk.tokenize", None)
    with pytest.raises(permlm.UnsupportedError, match="'cmrc' extra"):
        read(CASES / "cmrc-original.json", "qa")


def test_cmrcs_own_layout_is_read():
    [example] = read(CASES / "cmrc-original.json", "qa")
    assert (example.texts, example.answers, example.span) == (("小河流过旧桥。", "小河流过什么？"), ("旧桥",), (4, 6))


def test_no_space_is_put_before_punctuation_or_a_clitic():
    lm = from_hub("openai-community/gpt2")
    mark, whole = (row.result for row in lm.score_file(CASES / "context-then-punctuation.jsonl", per_token=True))
    close(mark.log_prob, whole.tokens[-1].log_prob, 1e-3)
    for context, text, joint in [("I do", "n't", ""), ("It", "'s late", ""), ("a (", "b", ""), ("He", '"went"', " ")]:
        expected = lm.tokenizer.tokenize(joint + text).ids
        found = lm.score(text, context=context, per_token=True).tokens
        assert [token.token for token in found] == list(map(lm.tokenizer.piece, expected))


def test_a_space_typed_before_a_candidate_is_not_doubled():
    lm = from_hub("FacebookAI/roberta-base")
    [spaced], [bare] = (lm.fill("Eternal <mask> awaits.", candidates=[x]) for x in (" damnation", "damnation"))
    assert spaced == bare


@pytest.mark.parametrize(
    ("model", "name", "notice"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", "long-words.txt", "2 unknown tokens, such as 'ATTATTTT"),
        ("google-bert/bert-base-chinese", "capitals-in-chinese.txt", "2 unknown tokens, such as 'NBA'"),
    ],
)
def test_real_tokenizers_unknown_tokens_get_a_notice(tmp_path, capsys, model, name, notice):
    from_hub(model).embed_file(CASES / name, tmp_path / "vectors.npy")
    assert capsys.readouterr().err.count(notice) == 1


def test_invisible_characters_cut_no_word_and_start_no_span():
    rows = from_hub("dslim/bert-base-NER").predict_file(CASES / "invisible-characters.txt")
    found = [[span["text"] for span in row.result["spans"]] for row in rows]
    assert found == [["Ada Quill", "Berlin"], ["Ada \u200eQuill", "Pa\xadris"], ["Amster\xaddam"]]


def test_the_score_for_ranking_passages_puts_the_irrelevant_one_last():
    rows = from_hub("distilbert/distilbert-base-cased-distilled-squad").predict_file(CASES / "rank-passages.jsonl")
    assert max(rows, key=lambda row: row.result["no_answer_score"]).fields["context"] == "Bananas."


def test_the_harness_scores_a_continuation_whose_token_would_span_its_context():
    from test_harness import HarnessModel, asked

    rows, lm = json_rows((CASES / "harness-merged-token.jsonl").read_text()), from_hub("openai-community/gpt2")
    found = HarnessModel(lm).loglikelihood(asked(*((row["context"], row["continuation"]) for row in rows)))
    morning, more, junk = (log_prob for log_prob, _ in found)
    assert 0 > morning > more > junk
    ids = lm.tokenizer.encode("good mor") + lm.tokenizer.encode("ning")
    close(morning, lm.log_probs(ids, [2])[0, ids[2]], 1e-4)


def test_generation_ends_at_a_whole_character():
    lm, prompt = from_hub("HuggingFaceTB/SmolLM2-135M"), (CASES / "cut-character.txt").read_text("utf-8").strip()
    whole = lm.generate(prompt)
    assert whole and "\ufffd" not in whole and "".join(lm.stream(prompt)) == whole
    texts = [lm.generate(prompt, max_tokens) for max_tokens in range(1, 6)]
    assert all(map(whole.startswith, texts)) and len(set(texts)) < len(texts)  # some token left a character unfinished
