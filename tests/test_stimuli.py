"""Scoring tables of stimuli: rows that are parts of texts, contexts, and the columns that pass through.

The oracle is the score of the running text. The files are in `cases/scores/`.
"""

import csv
import math
import random
from pathlib import Path

import numpy as np
import pytest
from checkpoints import language_model
from helpers import close, from_hub, json_rows, letters, public_data, random_lm

import permlm

CASES = Path(__file__).parent / "cases" / "scores"
FISHERMAN, BIRD = "The old fisherman mended his net before the storm.", "A small bird sang in the garden all morning."


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    language_model(path := tmp_path_factory.mktemp("decoder"), "llama", max_position_embeddings=200)
    return path


@pytest.fixture(scope="module")
def lm(folder):
    return permlm.load(folder)


@pytest.fixture(scope="module")
def gpt2():
    return from_hub("openai-community/gpt2")


def table(path, delimiter=","):
    return list(csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines(), delimiter=delimiter))


def running(lm, *texts, **options):
    return [word.log_prob for score in lm.score(texts, per_word=True, **options) for word in score.words]


def log_probs(lm, data, **options):
    return [row.result.log_prob for row in lm.score_file(data, **options)]


def rows_of(header, *lines):
    return [dict(zip(header.split(","), line.split(","), strict=True)) for line in lines]


@pytest.mark.parametrize(("name", "delimiter"), [("word-per-row-items.tsv", "\t"), ("reading-times.csv", ",")])
def test_each_word_comes_back_as_its_own_row_with_its_score_in_the_running_text(
    lm, folder, cli, tmp_path, name, delimiter
):
    assert cli("score", folder, CASES / name, "--out", tmp_path / "out.csv")[0] == 0
    given, found = table(CASES / name, delimiter), table(tmp_path / "out.csv")
    assert [{column: row[column] for column in given[0]} for row in found] == given
    close([float(row["log_prob"]) for row in found], running(lm, FISHERMAN, BIRD), 1e-4)
    close([float(row["surprisal"]) for row in found], [-float(row["log_prob"]) / math.log(2) for row in found])


@pytest.mark.parametrize("boundaries", [False, True])
def test_a_region_is_scored_after_the_earlier_ones_of_its_item_and_condition(lm, boundaries):
    texts = [f"While the man hunted{comma} the deer ran into the woods." for comma in ("", ",")]
    regions = np.add.reduceat(running(lm, *texts, word_boundaries=boundaries), [0, 4, 6, 7, 10, 14, 16, 17])
    close(log_probs(lm, CASES / "regions.csv", word_boundaries=boundaries), regions, 1e-4)


@pytest.mark.parametrize("objective", ["plm", "mlm", "clm"])
def test_rows_add_up_to_the_running_text_under_any_objective_and_no_end_is_scored(objective):
    lm, words = random_lm(objective, "abcde ", text_end=8), [letters(3, seed) for seed in range(5)]
    rows = [{"item": 1, "word": word} for word in words]
    close(log_probs(lm, rows), running(lm, " ".join(words)), 1e-4)


def test_numbers_give_the_order_of_parts_and_rows_keep_theirs(lm):
    rows = table(CASES / "word-per-row-items.tsv", "\t")
    rows = [row | {"zone": 5 + int(row["zone"])} for row in rows]  # 10 comes after 9
    order = random.Random(0).sample(range(len(rows)), len(rows))
    close(log_probs(lm, [rows[index] for index in order]), np.array(running(lm, FISHERMAN, BIRD))[order], 1e-4)


@pytest.mark.parametrize("has_numbers", [False, True])
def test_a_text_that_several_people_read_is_not_read_twice_in_a_row(lm, has_numbers):
    rows = [
        {"subject": reader, "item": 1, "word": word, "rt": 300 + zone} | ({"zone": zone} if has_numbers else {})
        for reader in "ab"
        for zone, word in enumerate(BIRD.split())
    ]
    close(log_probs(lm, rows), running(lm, BIRD) * 2, 1e-4)


def test_join_by_names_the_columns_or_all_or_none(lm):
    rows = rows_of("tale,word", "x,The", "x,cat", "x,sat.", "y,It", "y,ran", "y,off", "y,fast.")
    close(log_probs(lm, rows, join_by="tale"), running(lm, "The cat sat.", "It ran off fast."), 1e-4)
    close(log_probs(lm, rows, join_by="all"), running(lm, "The cat sat. It ran off fast."), 1e-4)
    close(log_probs(lm, rows, join_by="none"), running(lm, *(row["word"] for row in rows)), 1e-4)


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        (rows_of("tale,word", "x,The", "x,cat", "x,sat.", "y,It", "y,ran", "y,off", "y,fast."), "no column clearly"),
        (rows_of("item,zone,word", "1,1,The", "1,2,cat", "1,2,dog"), "'dog' has the same 'item' and 'zone' as 'cat'"),
        (rows_of("story,sentence,word", "1,1,It", "1,1,sat.", "1,2,It", "1,2,ran."), "a whole 'story', or one"),
    ],
)
def test_an_unclear_table_is_refused_with_the_cause_and_the_flag(lm, rows, cause):
    with pytest.raises(permlm.DataError, match=f"{cause}.*`join_by"):
        log_probs(lm, rows)


def test_whole_sentences_of_one_item_are_texts_of_their_own(lm):
    rows = rows_of("item,sentence", f"1,{FISHERMAN}", f"1,{BIRD}")
    close(log_probs(lm, rows), [score.log_prob for score in lm.score([FISHERMAN, BIRD])], 1e-4)


@pytest.mark.parametrize(
    "whole",
    [
        "It costs $|5",
        "She is well-|known",
        "and/|or",
        "It is -|5",
        "See (|this",
        "l'|eau",
        "He did|n't",
        "A well|-known",
        "北京|欢迎",
        "It costs 5$ |each",
        "One - |two",
        "The |cat",
    ],
)
def test_a_space_follows_a_context_only_where_a_writer_would_put_one(lm, whole):
    context, text = whole.split("|")
    expected = lm.score(context + text).log_prob - lm.score(context).log_prob
    close([lm.score(text, context=typed).log_prob for typed in (context, context.rstrip())], [expected] * 2, 1e-3)


@pytest.mark.parametrize("method", ["forward", "backward", "pseudo"])
def test_white_space_at_the_end_changes_no_score(run, method):
    lm = permlm.load(run)
    plain, spaced = log_probs(lm, CASES / "trailing-space.txt", method=method)
    close([spaced, lm.score("The cat drinks milk.\u00a0\t\n", method).log_prob], [plain] * 2, 1e-4)


def test_after_a_context_the_end_is_scored_only_on_request(run):
    lm = permlm.load(run)
    counts = [lm.score("drinks", context="The cat", end=end).n_tokens for end in (None, False, True)]
    assert counts == [1, 1, 2] and lm.score("The").n_tokens == 2


@pytest.mark.parametrize("positions", ["relative", "absolute"])
@pytest.mark.parametrize("objective", ["plm", "mlm", "clm"])
@pytest.mark.parametrize("context", [0, 3, 200])
def test_a_prefix_scores_the_same_whatever_follows_it(objective, positions, context):
    lm, text = random_lm(objective, text_end=8, positions=positions, n_layers=1), letters(160)
    prefixes = [text[:length] for length in (160, 1, 7, 62, 70, 129)]
    whole, *parts = lm.score(prefixes, context=letters(context, 1), per_token=True, end=False)
    for part in parts:
        close([x.log_prob for x in part.tokens], [x.log_prob for x in whole.tokens[: part.n_tokens]], 1e-4)


def test_an_untouched_masked_model_scores_a_prefix_the_same_in_a_longer_text(tmp_path):
    language_model(tmp_path, "modernbert")
    short, long = (row.result.words for row in permlm.load(tmp_path).score_file(CASES / "prefix.txt", per_word=True))
    close([word.log_prob for word in short], [word.log_prob for word in long[:3]], 1e-4)


def test_a_context_column_of_conditions_is_not_read_as_text(lm, capsys):
    path, sentence = CASES / "context-condition.csv", "The cat drinks milk."
    close(log_probs(lm, path), [lm.score(sentence).log_prob] * 2, 1e-4)
    assert "`context_column='context'`" in capsys.readouterr().err
    read = lm.score([sentence] * 2, context=["neutral", "biased"])
    close(log_probs(lm, path, context_column="context"), [score.log_prob for score in read], 1e-4)
    with pytest.raises(permlm.DataError, match=r"either text or the names of conditions.*`context_column='none'`"):
        log_probs(lm, rows_of("context,text", "kitchen,spoon", "garden,spade"))


def test_an_unknown_token_pays_for_each_character_that_it_stands_for(tmp_path):
    language_model(tmp_path, "bert")
    one, five = permlm.load(tmp_path).score(["the z", "the zzzzz"], per_word=True)
    assert one.n_unknown == five.n_unknown == 1
    close(one.log_prob - five.log_prob, 4 * math.log(0x110000), 1e-4)
    close(sum(word.log_prob for word in five.words), five.log_prob, 1e-4)


@pytest.mark.parametrize("command", ["score", "correct"])
def test_no_input_column_vanishes_whatever_its_name(run, cli, command):
    [row] = json_rows(cli(command, run, CASES / "clash.csv", "--json")[1])
    assert [value for value in table(CASES / "clash.csv")[0].values() if value not in row.values()] == []


def test_nor_does_a_label_studio_tasks_own_label(lm):
    [row] = lm.score_file([{"id": 1, "data": {"text": BIRD, "label": "kept"}, "annotations": []}])
    assert row.fields["input_label"] == "kept"


def test_nor_does_one_vanish_from_a_table(lm, tmp_path):
    names = ["text", "input_text", "log_prob", "input_log_prob", "word", "input_word", "words", "text_number"]
    given = {"sentence": BIRD} | {name: f"kept {name}" for name in names}
    rows = list(lm.score_file([given], text="sentence", per_word=True))
    for write in (permlm.write_scores, permlm.write_word_scores):
        write(rows, out := tmp_path / f"{write.__name__}.csv")
        assert set(given.values()) <= set(table(out)[0].values())


def test_groups_that_differ_only_in_letter_case_or_unicode_form_are_one(lm):
    rows = [{"good": "a", "bad": "b", "kind": kind} for kind in ("Café", "cafe\u0301", "CAFÉ ", "tea")]
    assert [(x.group, x.n_pairs) for x in lm.pairs(rows, group="kind")] == [("Café", 3), ("tea", 1), (None, 4)]


def test_gpt2_gives_the_values_that_transformers_gives_inside_the_whole_texts(gpt2):
    close(list(gpt2.score_file(CASES / "word-per-row-items.tsv"))[2].result.surprisal, 12.9, 0.01)
    close(log_probs(gpt2, CASES / "context-joined.csv"), [-3.56, -0.44], 0.01)
    cloze = log_probs(gpt2, CASES / "cloze.csv", text="target", context_column="preamble", word_boundaries=True)
    close(cloze[-1], -15.37, 0.01)


def test_chinese_prefers_real_text_to_junk_and_a_whole_sentence_to_its_start():
    lm = from_hub("chinese")
    assert lm.pairs(CASES / "chinese-junk.csv")[-1].accuracy == 1
    assert lm.score("他说：“NBA——‘好’……”").n_unknown == 0
    assert lm.fill("他说：“你好。<mask>")[0].fills == ["”"] and lm.fill("他說：「你好。<mask>")[0].fills == ["」"]
    assert lm.fill("中国的<mask>增长了百分之六。")[0].fills == ["GDP"]
    assert lm.generate("他说：“你好。", 1) == "”"
    assert lm.fill("他买了一部<mask>。", require="iPhone")[0].fills == ["iPhone"]


def test_each_word_of_a_real_reading_study_has_its_surprisal_in_the_running_text(gpt2):
    path = public_data("reading/natural-stories-1.tsv")
    rows = list(gpt2.score_file(path))
    assert len(rows) == 1073
    close([row.result.log_prob for row in rows], running(gpt2, " ".join(row.text for row in rows)), 1e-3)
