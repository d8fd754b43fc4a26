"""Scores of words and of minimal pairs, and contexts that many texts share."""

import csv
import json
import math
import sys

import numpy as np
import pytest
import torch
from checkpoints import DECODERS, language_model
from helpers import close, joint, json_rows, letters, random_lm

import permlm
from permlm.engine import scoring
from permlm.inference.pairs import _accuracy


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    """Ours and transformers', with its tokenizer. It spells every byte alone, but for " c" and " m"."""
    model, tokenizer = language_model(folder := tmp_path_factory.mktemp("gpt2"), "gpt2")

    def next_log_probs(text):
        return model(torch.tensor([[0, *tokenizer.encode(text)]])).logits[0].log_softmax(1).detach()

    return permlm.load(folder), next_log_probs, tokenizer


def test_a_words_score_is_the_sum_of_its_tokens_with_the_entropy_and_rank_of_its_first(decoder):
    lm, next_log_probs, tokenizer = decoder
    text = "a cat,  北京 milk"
    score, log_probs, ids = lm.score(text, per_word=True), next_log_probs(text), tokenizer.encode(text)
    assert [(word.word, text[word.start : word.end]) for word in score.words] == [
        (x, x) for x in ("a", "cat,", "北", "京", "milk")
    ]
    edges = [0, *(len(tokenizer.encode(text[: word.end])) for word in score.words)]
    for word, start, end in zip(score.words, edges, edges[1:], strict=False):
        close(word.log_prob, log_probs[range(start, end), ids[start:end]].sum(), 1e-4)
        close(word.surprisal, -word.log_prob / math.log(2))
        close(word.entropy, torch.distributions.Categorical(logits=log_probs[start]).entropy() / math.log(2), 1e-4)
        assert log_probs[start].argsort(descending=True)[word.rank - 1] == ids[start]
    close(sum(word.log_prob for word in score.words), score.log_prob, 1e-4)


def test_the_boundary_correction_moves_the_end_of_a_word_back_to_that_word(decoder):
    lm, next_log_probs, tokenizer = decoder
    ends = [0, *(token for token in range(len(tokenizer)) if tokenizer.decode([token])[:1].isspace())]
    first, middle, last = (next_log_probs(text)[-1, ends].logsumexp(0) for text in ("", "a", "a cat"))
    plain, corrected = lm.score("a cat", per_word=True), lm.score("a cat", word_boundaries=True)
    close(corrected.words[0].log_prob, plain.words[0].log_prob + middle - (1 - first.exp()).log(), 1e-4)
    close(corrected.words[1].log_prob, plain.words[1].log_prob + last - middle, 1e-4)
    close(corrected.log_prob, sum(word.log_prob for word in corrected.words), 1e-4)
    with pytest.raises(permlm.UnsupportedError, match="`word_boundaries` needs"):
        random_lm().score("ab", word_boundaries=True)


@pytest.mark.parametrize("method", ["forward", "backward", "random", "pseudo"])
def test_words_add_up_to_the_text_in_every_order_but_for_its_end(run, method):
    texts = ["The cat  drinks milk. ", "", " "]
    for score in permlm.load(run).score(texts, method, per_word=True, per_token=True):
        assert [word.word for word in score.words] == score.text.split()
        close(sum(word.log_prob for word in score.words), score.log_prob - score.tokens[-1].log_prob, 1e-4)


def test_the_tidy_table_has_a_row_for_each_word_with_the_inputs_columns(run, cli, tmp_path):
    (tmp_path / "items.csv").write_text("item,word,sentence\n7,x,The cat =drinks\n8,y,The owl\n")
    arguments = ("score", run, tmp_path / "items.csv", "--text", "sentence")
    assert cli(*arguments, "--out", tmp_path / "words.csv")[0] == 0
    rows = list(csv.DictReader((tmp_path / "words.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert [(row["item"], row["input_word"], row["word_number"], row["word"]) for row in rows] == [
        ("7", "x", "1", "The"),
        ("7", "x", "2", "cat"),
        ("7", "x", "3", "'=drinks"),
        ("8", "y", "1", "The"),
        ("8", "y", "2", "owl"),
    ]
    printed = json_rows(cli(*arguments, "--per-word", "--json")[1])
    assert [row["item"] for row in printed] == ["7", "8"]
    close([float(row["surprisal"]) for row in rows], [word["surprisal"] for row in printed for word in row["words"]])
    assert cli(*arguments, "--out", tmp_path / "words.csv")[0] == 2


def test_a_terminal_shades_words_and_shows_the_users_escape_codes_as_text(run, cli, tmp_path, monkeypatch):
    (tmp_path / "text.txt").write_text("The cat \x1b[2J milk\n")
    assert "\x1b" not in cli("score", run, tmp_path / "text.txt")[1]
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    shown = cli("score", run, tmp_path / "text.txt")[1]
    assert shown.count("\x1b[38;5;16;48;5;") == 4 and "\x1b[2J" not in shown


def shared_and_alone(lm, monkeypatch, texts, context, method="forward"):
    prefixes, prefix = [], scoring.Prefix
    monkeypatch.setattr(scoring, "Prefix", lambda *arguments: prefixes.append(1) or prefix(*arguments))
    options = {"context": context, "per_token": True, "orders": 2, "end": True}
    together = lm.score(texts, method, **options)
    assert len(prefixes) == 1
    monkeypatch.setattr(scoring, "_LEAST_SHARED", math.inf)
    for ours, plain in zip(together, lm.score(texts, method, **options), strict=True):
        close([x.log_prob for x in ours.tokens], [x.log_prob for x in plain.tokens], 1e-4)


@pytest.mark.parametrize("positions", ["relative", "absolute"])
@pytest.mark.parametrize(("objective", "method"), [("plm", "forward"), ("plm", "random"), ("clm", "forward")])
def test_a_shared_context_is_read_once_and_changes_no_score(monkeypatch, positions, objective, method):
    lm = random_lm(objective, text_end=8, positions=positions)
    shared_and_alone(lm, monkeypatch, [letters(n, n) for n in (1, 9, 4)], letters(30), method)


@pytest.mark.parametrize(
    ("family", "converted"), [*((x, False) for x in DECODERS), *((x, True) for x in ("modernbert", "gpt2", "mistral"))]
)
def test_a_shared_context_changes_no_score_in_any_family(tmp_path, corpus, monkeypatch, family, converted):
    language_model(tmp_path / "base", family)
    lm = permlm.load(tmp_path / "base")
    lm = permlm.pretrain(corpus, tmp_path / "run", init=tmp_path / "base", steps=1, batch_size=2) if converted else lm
    context = "the cat drinks milk. " * (3 if family == "modernbert" else 1)
    shared_and_alone(lm, monkeypatch, ["milk", "the cat drinks", "cat."], context)


def test_pairs_are_counted_by_group_as_their_scores_say(tmp_path, cli, capsys):
    lm = random_lm()
    rows = [{"one": letters(5, n), "other": letters(5, -n - 50), "kind": "xy"[n % 2]} for n in range(9)]
    right = np.array([joint(lm, lm.tokenizer.encode(row["one"]), range(5)).sum() for row in rows]) > [
        joint(lm, lm.tokenizer.encode(row["other"]), range(5)).sum() for row in rows
    ]
    assert 0 < right.sum() < 9
    found = lm.pairs([*rows, {"one": "ab", "other": "ab", "kind": "tie"}], ["one", "other"], "kind")
    assert [(x.group, x.n_pairs) for x in found] == [("x", 5), ("y", 4), ("tie", 1), (None, 10)]
    close([x.accuracy for x in found], [right[::2].mean(), right[1::2].mean(), 0, right.sum() / 10])
    assert "equal scores" in capsys.readouterr().err

    lm.save(tmp_path / "model")
    (tmp_path / "blimp").mkdir()
    for kind in "xy":
        own = [{"sentence_good": x["one"], "sentence_bad": x["other"], "UID": kind} for x in rows if x["kind"] == kind]
        (tmp_path / f"blimp/{kind}.jsonl").write_text("\n".join(map(json.dumps, own)))
    printed = json_rows(cli("pairs", tmp_path / "model", tmp_path / "blimp", "--json")[1])
    assert [(x["group"], x["n_pairs"]) for x in printed] == [("x", 5), ("y", 4), (None, 9)]
    close(printed[-1]["accuracy"], right.mean())


def test_the_interval_is_wilsons():
    """Each end is a rate from which the count lies 1.96 standard deviations away."""
    for n_right, n_pairs in [(81, 263), (1, 29), (19, 20)]:
        found = _accuracy(None, n_right, n_pairs)
        close(
            [(n_right - n_pairs * p) / math.sqrt(n_pairs * p * (1 - p)) for p in (found.low, found.high)],
            [1.96, -1.96],
            1e-4,
        )


@pytest.mark.parametrize(
    ("rows", "text", "message"),
    [
        ([{"a": "ab", "b": "ba"}], [], "has the columns 'a', 'b'; name the two with `text="),
        ([{"a": "ab", "b": "ba"}], ["a"], "give `text` two columns"),
        ([{"a": "ab", "b": "ba"}], ["a", "c"], "`text='c'`: the data has no such column"),
        ([{"good": "ab", "bad": "ba"}, {"good": "ab", "bad": ""}], [], "2: one text of the pair is empty"),
    ],
)
def test_bad_pairs_are_refused_with_the_cause(rows, text, message):
    with pytest.raises(permlm.PermlmError, match=message):
        random_lm().pairs(rows, text)


@pytest.mark.parametrize("positions", ["relative", "absolute"])
@pytest.mark.parametrize("objective", ["plm", "clm"])
def test_without_its_end_a_text_scores_as_the_start_of_a_longer_one(objective, positions):
    lm = random_lm(objective, text_end=8, positions=positions)
    part, whole = lm.score(letters(5), end=False), lm.score(letters(5), per_token=True)
    close(part.log_prob, whole.log_prob - whole.tokens[-1].log_prob, 1e-4)
    assert part.n_tokens == 5 and lm.score(letters(300), end=False).n_tokens == 300


@pytest.mark.parametrize("objective", ["plm", "mlm"])
def test_in_other_orders_the_end_that_is_not_scored_is_read(objective):
    lm = random_lm(objective, text_end=8)
    assert lm.encode("abc") == [8, *lm.tokenizer.encode("abc"), 8]
    close(lm.score("abc", "backward", end=False).log_prob, joint(lm, lm.encode("abc"), [3, 2, 1]).sum(), 1e-4)


def test_regions_are_scored_after_their_column_and_written_a_row_each(run, cli, tmp_path):
    (items := tmp_path / "items.csv").write_text("item,before,target\n1,The cat,drinks\n2,The owl,hunts mice\n")
    command = ("score", run, items, "--text", "target")
    assert "--context-column" in cli(*command, "--context", "before")[2]
    status = cli(*command, "--context-column", "before", "--out", items.with_stem("out"), "--per-text")[0]
    rows = list(csv.DictReader(items.with_stem("out").read_text(encoding="utf-8-sig").splitlines()))
    scores = permlm.load(run).score(["drinks", "hunts mice"], context=["The cat", "The owl"], per_word=True)
    assert status == 0 and [row["item"] for row in rows] == ["1", "2"]
    close([float(row["log_prob"]) for row in rows], [sum(x.log_prob for x in score.words) for score in scores], 1e-4)
    assert "no such column" in cli(*command, "--context-column", "after")[2]
    assert cli(*command, "--per-text")[0] == cli(*command, "--json", "--out", tmp_path / "new.csv")[0] == 2


@pytest.mark.parametrize(
    ("context", "text", "whole"),
    [("a, “", "go", "a, “go"), ('a, "', "go", 'a, "go'), ('"a"', "go", '"a" go'), ("„a“", "go", "„a“ go")],
)
def test_no_space_follows_a_quotation_mark_that_opens(decoder, context, text, whole):
    lm = decoder[0]
    close(lm.score(text, context=context).log_prob + lm.score(context).log_prob, lm.score(whole).log_prob, 1e-3)


def test_chinese_that_is_cut_into_words_keeps_them(decoder):
    cut, plain = decoder[0].score(["我们 喜欢 中文 。", "第一章 我们都很喜欢学习中文"], per_word=True)
    assert [word.word for word in cut.words] == cut.text.split() and len(plain.words) == 13


def test_each_pair_is_written_with_its_two_scores(run, tmp_path):
    lm, texts = permlm.load(run), ["The cat drinks milk.", "The milk cat drinks."]
    pairs = [{"item": 1, "good": texts[0], "bad": texts[1]}, {"item": 2, "good": texts[1], "bad": texts[0]}]
    assert lm.pairs(pairs, out=tmp_path / "pairs.csv")[-1].accuracy == 0.5
    first, second = csv.DictReader((tmp_path / "pairs.csv").read_text(encoding="utf-8-sig").splitlines())
    assert (first["item"], first["right"], second["item"], second["right"]) == ("1", "1", "2", "0")
    close(
        [float(first["better_log_prob"]), float(first["worse_log_prob"])], [x.log_prob for x in lm.score(texts)], 1e-4
    )
