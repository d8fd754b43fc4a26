"""Open gaps, rankings, samples and constraints, against every filling of a tiny vocabulary."""

import csv
import itertools
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import regex
from checkpoints import language_model
from helpers import close, joint, json_rows, random_lm

import permlm
from permlm.inference.filling import filler, ranking, template
from permlm.inference.filling.constraints import Constraints
from permlm.inference.filling.gaps import OPEN, Gaps, parse

ALPHABET = "abc"


def fillings(lengths):
    return ["".join(letters) for length in lengths for letters in itertools.product(ALPHABET, repeat=length)]


def gap_log_prob(lm, before, filling, after, order="left"):
    targets = range(len(before), len(before + filling))[:: 1 if order == "left" else -1]
    return joint(lm, lm.tokenizer.encode(before + filling + after), targets).sum()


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
    monkeypatch.setattr(template, "_UNKNOWN_LENGTHS", range(1, 4))
    monkeypatch.setattr(ranking, "_WITNESSES", 27)
    lm, expected = random_lm("plm", ALPHABET, positions="absolute"), {}
    for length in (1, 2, 3):
        own = np.array([gap_log_prob(lm, "a", x, "ca") for x in fillings([length])])
        whole = np.logaddexp.reduce([text_log_prob(lm, f"a{x}ca") for x in fillings([length])])
        expected |= dict(zip(fillings([length]), own - np.logaddexp.reduce(own) + whole, strict=True))
    assert [x.fills[0] for x in lm.fill("a<mask:?>ca", 39)] == sorted(expected, key=expected.get, reverse=True)


def surest_first(lm, ids, open_):
    """The order in which these tokens are reached, if the next is always where the best letter is likeliest."""
    order, letters = [], lm.tokenizer.encode(ALPHABET)
    while rest := [x for x in open_ if x not in order]:
        rows = [lm.log_probs(ids, [*order, x, *(y for y in rest if y != x)])[len(order)] for x in rest]
        order.append(rest[np.argmax([row[letters].max() for row in rows])])
    return order


@pytest.mark.parametrize("order", ["left", "right", "random", "confident"])
@pytest.mark.parametrize(("objective", "positions"), [("plm", "relative"), ("plm", "absolute"), ("mlm", "relative")])
def test_each_orders_search_agrees_with_brute_force(objective, positions, order):
    lm, expected = random_lm(objective, ALPHABET, positions=positions), {}
    found = lm.fill("a<mask:2>b<mask>c", 27, order=order, **{"seed": 3} if order == "random" else {})
    fixed = {"left": [1, 2, 4], "right": [4, 2, 1], "random": found[0].order}.get(order)
    for x in fillings([3]):
        ids = lm.tokenizer.encode(text := f"a{x[:2]}b{x[2]}c")
        expected[text] = (own := fixed or surest_first(lm, ids, [1, 2, 4])), joint(lm, ids, own)
    assert [x.text for x in found] == sorted(expected, key=lambda text: -expected[text][1].sum())
    total = sum(log_probs.sum().exp() for _, log_probs in expected.values())
    for filling in found:
        own, log_probs = expected[filling.text]
        assert filling.order == filling.targets == own == [step.index for step in filling.steps]
        assert [step.token for step in filling.steps] == [filling.text[index] for index in own]
        close([step.probability for step in filling.steps], log_probs.exp(), 1e-4)
        close([filling.log_prob, filling.share], [log_probs.sum(), log_probs.sum().exp() / total], 1e-4)
    if order != "random":
        given = lm.fill("a<mask>b<mask>c", order=order, candidates=[x.fills for x in found[:5]])
        assert order == "confident" or [x.text for x in given] == [x.text for x in found[:5]]
        close([x.log_prob for x in given], [joint(lm, x.ids, x.targets).sum() for x in given], 1e-4)


def test_a_seed_repeats_a_random_order_and_a_decoder_has_only_one_order():
    lm = random_lm("plm", ALPHABET)
    orders = [tuple(lm.fill("a<mask:5>b", 1, order="random", seed=seed)[0].order) for seed in (1, 1, 2, 3)]
    assert orders[0] == orders[1] and len(set(orders)) == 3 and {*map(frozenset, orders)} == {frozenset(range(1, 6))}
    with pytest.raises(permlm.UnsupportedError, match="cannot decode with `order='right'`"):
        random_lm("clm", ALPHABET).fill("a<mask>", order="right")


@pytest.mark.parametrize("objective", ["plm", "mlm", "clm"])
@pytest.mark.parametrize(("text", "empty"), [("ab<mask:0-2>ca", "abca"), ("ab <mask:0-1> ca", "ab ca")])
def test_a_gap_may_be_empty(objective, text, empty):
    lm = random_lm(objective, ALPHABET + " ")
    found = lm.fill(text, 50, rank="text")
    assert [x.fills for x in found if x.text == empty] == [[""]]
    close([x.log_prob for x in found], sorted((text_log_prob(lm, x.text) for x in found), reverse=True), 1e-4)
    assert {x.text for x in lm.fill(text, 50)} == {x.text for x in found}
    assert {x.text for x in lm.fill(text, candidates=["", "a"])} == {empty, regex.sub("<.*>", "a", text)}
    with pytest.raises(permlm.PermlmError, match=r"empty gap|left to right"):
        lm.fill(text, rank="total")


def test_an_empty_gap_wins_only_where_nothing_is_missing(run):
    lm = permlm.load(run)
    for text in ("The cat <mask:0-2> drinks milk.", "The cat <mask:0-2> milk.", "The cat drinks milk <mask:0-1>."):
        assert lm.fill(text)[0].text == "The cat drinks milk."
    assert "The cat drinks milk." in [x.text for x in lm.fill("<mask:0-1> The cat drinks milk.", 20)]


@pytest.mark.parametrize("order", ["left", "right", "confident"])
@pytest.mark.parametrize(
    ("word", "fills"),
    [
        ("dr<mask:?>", ["inks"]),
        ("<mask>nks", ["dri"]),
        ("dr<mask:1-2>s", ["ink"]),
        ("d<mask>n<mask>", ["ri", "ks"]),
        ("d□i<mask:?>", ["r", "nks"]),
        ("drinks<mask:0-2>", [""]),
    ],
)
def test_letters_that_touch_a_gap_belong_to_its_word(run, word, fills, order):
    found = permlm.load(run).fill(f"The cat {word} milk.", order=order, gap_mark="□")
    assert (found[0].text, found[0].fills) == ("The cat drinks milk.", fills)
    assert all(x.text[step.start : step.end].strip() == step.token.strip() for x in found for step in x.steps)
    pattern = regex.sub("<.*?>", ".*", word).replace("□", ".")
    assert all(regex.fullmatch(f"The cat {pattern} milk.", x.text) for x in found)


@pytest.mark.parametrize("family", ["bert", "roberta", "gpt2", "xlnet"])
def test_however_a_tokenizer_cuts_a_word_its_letters_allow_that_spelling(tmp_path, family):
    language_model(tmp_path, family)
    lm = permlm.load(tmp_path)
    for word in ("cat", "Milk", "drinks"):
        ids = lm.tokenizer.tokenize(f" {word}", continues=True).ids
        for start, end in itertools.combinations(range(len(word) + 1), 2):
            text = f"the {word[:start]}<mask:1-7>{word[end:]}."
            own = Gaps(parse(lm.tokenizer, text, None), lm.tokenizer, 99)
            constraints = Constraints(lm._engine, own, (), ())
            assert len(ids) in constraints.lengths[0]
            for step, token in enumerate(ids):
                assert constraints.allowed(0, ids, step)[token], text
                assert constraints.allowed(0, [OPEN] * len(ids), step)[token], text
        assert all(
            regex.fullmatch(rf"(?s)the {word[0]}\S.*{word[-1]}\.", x.text)
            for x in lm.fill(f"the {word[0]}<mask:?>{word[-1]}.")
        )
        [given] = lm.fill(f"the {word[:2]}<mask>", candidates=[word[2:]])
        assert (given.text, given.fills, [given.ids[at] for at in given.order]) == (f"the {word}", [word[2:]], ids)
    assert regex.fullmatch(r"the cat\. Th[^.]+[.!?]", lm.fill("the cat. Th<mask:sentence>", 1, ban="\ufffd")[0].text)


def test_many_open_gaps_take_work_in_proportion_and_are_still_weighed_together(run):
    lm, tokens = permlm.load(run), []
    lm.network.embeddings.register_forward_hook(lambda _, inputs, __: tokens.append(inputs[0].numel()))
    words, work = ["The", "cat", "drinks", "milk.", "The", "owl", "hunts", "mice."], []
    for hidden in ([1, 6], [1, 3, 5, 6]):
        tokens.clear()
        text = " ".join("<mask:?>" + "." * x.endswith(".") if n in hidden else x for n, x in enumerate(words))
        best = lm.fill(text)[0]
        work.append(sum(tokens))
        close(best.log_prob, joint(lm, best.ids, best.targets).sum(), 1e-4)
        assert len(best.fills) == len(best.order) == len(hidden)
    assert work[1] < 2.5 * work[0]
    text = "The <mask:?> drinks <mask:?>."
    assert lm.fill(text)[0].text == lm.fill(text, beam=50)[0].text  # which tries all 25 combinations
    assert all("owl" in x.text for x in lm.fill(text, require="owl") + lm.fill(text, samples=3, seed=0, require="owl"))


def test_samples_over_many_combinations_of_lengths_follow_the_exact_distribution():
    lm, text = random_lm("plm", "ab", n_layers=1), "<mask:1-3>a<mask:1-3>"
    parts = ["".join(x) for n in (1, 2, 3) for x in itertools.product("ab", repeat=n)]
    exact = Counter()
    for x, y in itertools.product(parts, parts):
        exact[len(x), len(y)] += float(text_log_prob(lm, f"{x}a{y}").exp())
    drawn = Counter(tuple(map(len, x.fills)) for x in lm.fill(text, rank="text", samples=400, seed=0))
    assert sum(abs(drawn[key] / 400 - exact[key] / exact.total()) for key in exact) / 2 < 0.06


def test_a_files_rows_are_filled_and_keep_their_columns(run, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(filler, "TEXTS_AT_ONCE", 2)
    table = Path(tmp_path, "rows.csv")
    table.write_text('sentence,share\nThe cat <mask> milk.,a\nNo gap here.,b\n"So, the owl <mask> mice.",=c\n')
    _, out, messages = cli("fill", run, "--file", table, "--top", 1, "--json")
    rows = json_rows(out)
    assert [(x["row"], x["input_share"], x["fills"]) for x in rows] == [
        (1, "a", ["drinks"]),
        (2, "b", []),
        (3, "=c", ["hunts"]),
    ]
    assert "With no gap, kept 1 text" in messages and "rows.csv, line 3" in messages
    assert cli("fill", run, "--file", table, "--top", 1)[1].splitlines()[1] == "2\t0.000\tNo gap here.\tb"
    assert cli("fill", run, "--file", table, "--top", 2, "--out", tmp_path / "out.csv")[0] == 0
    written = list(csv.DictReader((tmp_path / "out.csv").open(encoding="utf-8-sig")))
    assert [x["row"] + x["rank"] for x in written] == ["11", "12", "21", "31", "32"]
    assert written[0]["text"] == rows[0]["text"] and written[0]["sentence"] == "The cat <mask> milk."
    table.write_text("text\nThe cat <mask> milk.\nThe <mask:x>\n")
    assert "rows.csv, line 3: '<mask:x>' at character 5 is a malformed" in cli("fill", run, "--file", table)[2]
    assert "nor has any other row" in cli("fill", run, "--file", tmp_path / "out.csv", "--text", "text")[2]
    assert (
        "either a text" in cli("fill", run)[2] and "--out needs --file" in cli("fill", run, "<mask>", "--out", "x")[2]
    )


CONSTRAINTS = [
    ({}, lambda x: True),
    ({"ban": ["ab", "C"]}, lambda x: "ab" not in x and "c" not in x),
    ({"require": "b"}, lambda x: "b" in x),
    ({"require": ["ca", "b"], "ban": "bc"}, lambda x: "ca" in x and "b" in x and "bc" not in x),
]


@pytest.mark.parametrize("order", ["left", "right"])
@pytest.mark.parametrize(("options", "is_allowed"), CONSTRAINTS)
def test_a_constrained_search_agrees_with_brute_force(options, is_allowed, order):
    lm = random_lm("plm", ALPHABET)
    expected = {x: gap_log_prob(lm, "ab", x, "ca", order) for x in filter(is_allowed, fillings([2, 3, 4]))}
    found = lm.fill("ab<mask:2-4>ca", 8, beam=2000, order=order, **options)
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
