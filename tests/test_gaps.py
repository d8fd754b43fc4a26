"""Open gaps, rankings, samples and constraints, against every filling of a tiny vocabulary."""

import itertools
from collections import Counter

import numpy as np
import pytest
import regex
from checkpoints import language_model
from helpers import close, joint, json_rows, random_lm

import permlm
from permlm.inference import gaps, ranking

ALPHABET = "abc"


def fillings(lengths):
    return ["".join(letters) for length in lengths for letters in itertools.product(ALPHABET, repeat=length)]


def gap_log_prob(lm, before, filling, after):
    return joint(lm, lm.tokenizer.encode(before + filling + after), range(len(before), len(before + filling))).sum()


def text_log_prob(lm, text):
    return joint(lm, lm.tokenizer.encode(text), range(len(text))).sum()


@pytest.mark.parametrize("positions", ["relative", "absolute"])
@pytest.mark.parametrize("objective", ["plm", "mlm", "clm"])
def test_ranking_by_the_text_agrees_with_brute_force(objective, positions):
    lm = random_lm(objective, ALPHABET, positions=positions)
    expected = {x: text_log_prob(lm, f"ab{x}ca") for x in fillings([1, 2, 3])}
    found = lm.fill("ab<mask:1-3>ca", 39, rank="text")
    assert [x.fills[0] for x in found] == sorted(expected, key=expected.get, reverse=True)
    close([x.log_prob for x in found], [expected[x.fills[0]] for x in found], 1e-4)
    close([x.log_prob for x in found], [joint(lm, x.ids, x.targets).sum() for x in found], 1e-4)
    ranked = lm.fill("ab<mask>ca", rank="text", candidates=["a", "cc"])
    close([x.log_prob for x in ranked], sorted([expected["a"], expected["cc"]], reverse=True), 1e-4)


def test_a_decoder_fills_several_gaps_by_the_whole_text_and_only_so():
    lm = random_lm("clm", ALPHABET)
    expected = {(x, y): text_log_prob(lm, f"a{x}bb{y}c") for x in fillings([1, 2]) for y in fillings([1])}
    found = lm.fill("a<mask:1-2>bb<mask>c", 36, rank="text")
    assert [tuple(x.fills) for x in found] == sorted(expected, key=expected.get, reverse=True)
    assert lm.fill("a<mask:?>c") == lm.fill("a<mask:?>c", rank="text")
    with pytest.raises(permlm.UnsupportedError, match="give `rank='text'`"):
        lm.fill("a<mask>c")


def test_the_posterior_is_a_fillings_probability_times_its_lengths(monkeypatch):
    monkeypatch.setattr(gaps, "_UNKNOWN_LENGTHS", range(1, 4))
    monkeypatch.setattr(ranking, "_WITNESSES", 27)
    lm, expected = random_lm("plm", ALPHABET, positions="absolute"), {}
    for length in (1, 2, 3):
        own = np.array([gap_log_prob(lm, "a", x, "ca") for x in fillings([length])])
        whole = np.logaddexp.reduce([text_log_prob(lm, f"a{x}ca") for x in fillings([length])])
        expected |= dict(zip(fillings([length]), own - np.logaddexp.reduce(own) + whole, strict=True))
    assert [x.fills[0] for x in lm.fill("a<mask:?>ca", 39)] == sorted(expected, key=expected.get, reverse=True)


CONSTRAINTS = [
    ({}, lambda x: True),
    ({"ban": ["ab", "C"]}, lambda x: "ab" not in x and "c" not in x),
    ({"require": "b"}, lambda x: "b" in x),
    ({"require": ["ca", "b"], "ban": "bc"}, lambda x: "ca" in x and "b" in x and "bc" not in x),
]


@pytest.mark.parametrize(("options", "is_allowed"), CONSTRAINTS)
def test_a_constrained_search_agrees_with_brute_force(options, is_allowed):
    lm = random_lm("plm", ALPHABET)
    expected = {x: gap_log_prob(lm, "ab", x, "ca") for x in filter(is_allowed, fillings([2, 3, 4]))}
    found = lm.fill("ab<mask:2-4>ca", 8, beam=2000, **options)
    assert [x.fills[0] for x in found] == sorted(expected, key=expected.get, reverse=True)[:8]


@pytest.mark.parametrize(
    ("objective", "rank", "gap", "options", "is_allowed"),
    [
        *(("plm", "total", [3], *constraint) for constraint in CONSTRAINTS[:3]),
        ("plm", "text", [1, 2], *CONSTRAINTS[0]),
        ("clm", "text", [1, 2], *CONSTRAINTS[2]),
    ],
)
def test_samples_follow_the_exact_distribution(objective, rank, gap, options, is_allowed):
    lm, allowed = random_lm(objective, ALPHABET, n_layers=1), list(filter(is_allowed, fillings(gap)))
    exact = np.exp(
        [text_log_prob(lm, f"ab{x}c") if rank == "text" else gap_log_prob(lm, "ab", x, "c") for x in allowed]
    )
    exact /= exact.sum()
    drawn = lm.fill(f"ab<mask:{gap[0]}-{gap[-1]}>c", rank=rank, samples=1500, seed=0, **options)
    counts = Counter(x.fills[0] for x in drawn)
    assert counts.keys() <= set(allowed) and counts.total() == 1500
    distance = np.abs([counts[x] / 1500 for x in allowed] - exact).sum() / 2
    assert distance < 0.04 < np.abs(1 / len(allowed) - exact).sum() / 4


def test_a_seed_repeats_samples_and_a_low_temperature_makes_them_alike():
    lm, text = random_lm("plm", ALPHABET), "ab<mask:4>c"
    assert lm.fill(text, samples=6, seed=1) == lm.fill(text, samples=6, seed=1) != lm.fill(text, samples=6, seed=2)
    assert len({x.text for x in lm.fill(text, samples=6, seed=1)}) > 3
    assert len({x.text for x in lm.fill(text, samples=6, seed=1, temperature=0.01)}) == 1


def test_each_gap_mark_is_one_character_and_the_rest_of_the_word_is_kept(run, cli):
    found = json_rows(cli("fill", run, "The cat dr□□ks m□l□.", "--gap-mark", "□", "--json")[1])
    assert (found[0]["text"], found[0]["fills"]) == ("The cat drinks milk.", ["in", "i", "k"])
    assert all(regex.fullmatch(r"The cat dr..ks m.l.\.", row["text"]) for row in found)


def test_gap_marks_in_chinese_agree_with_brute_force():
    lm = random_lm("plm", "北京人")
    expected = {x + y: gap_log_prob(lm, "人", x + y, "北") for x in "北京人" for y in "北京人"}
    found = lm.fill("人□□北", 9, gap_mark="□")
    assert [x.fills[0] for x in found] == sorted(expected, key=expected.get, reverse=True)


@pytest.mark.parametrize("family", ["roberta", "gpt2"])
@pytest.mark.parametrize("options", [{}, {"samples": 3, "seed": 0}])
def test_a_missing_sentence_is_one_whole_sentence_even_from_a_random_model(tmp_path, family, options):
    language_model(tmp_path, family)
    for found in permlm.load(tmp_path).fill("A cat sat. <mask:sentence> So it is.", 3, ban="\ufffd", **options):
        assert regex.fullmatch(r"\p{Lu}[^.!?\n]+[.!?]", found.fills[0]), found.fills
        assert found.text == f"A cat sat. {found.fills[0]} So it is."


def test_a_missing_sentence_does_not_copy_its_neighbour(run):
    for found in permlm.load(run).fill("The cat drinks milk. <mask:sentence> The cat drinks milk."):
        assert "The cat drinks milk" not in found.fills[0] and found.fills[0].endswith(".")


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("a<mask>", {"seed": 1}, "need `samples`"),
        ("a<mask>", {"samples": 0}, "samples"),
        ("a<mask>", {"require": "ab"}, "no token .* fits .* `require`"),
        ("a<mask>", {"require": "a", "ban": "a", "samples": 2}, "no token .* fits .* `ban`"),
        ("a<mask>", {"ban": " "}, "need some text"),
        ("a<mask:30>", {"require": ["a", "b"]}, "limit of 256"),
        ("a<mask>", {"require": "z"}, "cannot spell 'z'"),
        ("a<mask>", {"candidates": ["a"], "samples": 2}, "`candidates` does not go with"),
        ("a<mask:??>", {}, "malformed gap"),
        ("ab", {"gap_mark": "□"}, "has no gap; write □"),
        ("a□", {"gap_mark": "□□"}, "one character"),
        ("□" * 65, {"gap_mark": "□"}, "limit of 64"),
    ],
)
def test_impossible_requests_are_refused_with_the_cause(text, options, message):
    with pytest.raises(permlm.PermlmError, match=message):
        random_lm("plm", ALPHABET).fill(text, **options)


def test_a_greedy_loop_is_named_with_the_flag_that_helps(capsys):
    lm = random_lm()
    lm.network.head.bias.data[lm.tokenizer.encode("a")] = 50
    assert lm.generate("b", 8) == "a" * 8 and "`repetition_penalty=1.5`" in capsys.readouterr().err
    assert lm.generate("b", 3) == "aaa" and lm.generate("b", 8, seed=0) and not capsys.readouterr().err
