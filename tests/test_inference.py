"""score, fill, generate and embed, each against plain passes through the network."""

import copy
import itertools
import random

import numpy as np
import pytest
import torch
from helpers import REFERENCE, close, decoded, joint, letters, random_lm, random_model
from hypothesis import given, settings
from hypothesis import strategies as st

import permlm
from permlm import PermlmError
from permlm.api import LanguageModel
from permlm.engine.batching import by_length
from permlm.inference.sampling import Sampling

SCHEMES = pytest.mark.parametrize("positions", ["relative", "absolute"])
OBJECTIVES = pytest.mark.parametrize("objective", ["plm", "mlm", "clm"])
METHODS = ["forward", "backward", "random", "pseudo"]


def token_scores(lm, text, *arguments, **options):
    return [token.log_prob for token in lm.score(text, *arguments, per_token=True, **options).tokens]


@SCHEMES
@OBJECTIVES
@settings(max_examples=8)
@given(seed=st.integers(0, 10**6))
def test_cached_steps_agree_with_one_uncached_pass_in_any_order(objective, positions, seed):
    model, rng = random_model(objective, positions=positions), random.Random(seed)
    rows = [[rng.randrange(9, 14) for _ in range(length)] for length in (9, 5, 7, 6)]
    orders = [
        range(len(ids) - count, len(ids)) if objective == "clm" else rng.sample(range(len(ids)), count)
        for ids, count in zip(rows, (2, 5, 4, 1), strict=True)
    ]
    for ids, order, found in zip(rows, orders, decoded(model, rows, orders), strict=True):
        close(found, LanguageModel(model).log_probs(ids, order), 1e-4)


@SCHEMES
@pytest.mark.parametrize("objective", ["plm", "mlm"])
def test_scores_are_the_chain_rule_with_context_unscored_and_the_end_scored(objective, positions):
    lm = random_lm(objective, text_end=8, positions=positions)
    ids, scored, options = [8, *lm.tokenizer.encode("ee" + "abca"), 8], [3, 4, 5, 6, 7], {"context": "ee", "end": True}
    masks = [lm.tokenizer.special.mask] * 5  # that a masked model sees ahead, wherever the text ends
    ahead = [joint(lm, ids[: index + 1] + masks, [index]).item() for index in scored]
    close(token_scores(lm, "abca", **options), joint(lm, ids, scored) if objective == "plm" else ahead)
    close(token_scores(lm, "abca", "backward", **options), joint(lm, ids, scored[::-1]).flip(0))
    close(token_scores(lm, "abca", "pseudo", **options), [joint(lm, ids, [index]).item() for index in scored])
    score = lm.score("abca", "random", orders=1, per_token=True, **options)
    assert min(abs(score.log_prob - joint(lm, ids, order).sum()) for order in itertools.permutations(scored)) < 1e-5
    assert [(token.start, token.end) for token in score.tokens] == [(0, 1), (1, 2), (2, 3), (3, 4), (4, 4)]
    close(score.perplexity, np.exp(-score.log_prob / 5))
    assert lm.score("abca", "random", seed=1) != lm.score("abca", "random", seed=2)
    assert lm.score("a?!").n_unknown == 2


@pytest.mark.parametrize("method", ["forward", "backward"])
@pytest.mark.parametrize("objective", ["plm", "clm"])
def test_a_memory_that_holds_everything_gives_the_score_of_one_pass(objective, method):
    if objective == "clm" and method == "backward":
        with pytest.raises(PermlmError, match="clm model scores only forward"):
            random_lm("clm").score("ab", method)
        return
    lm, text = random_lm(objective, mem_len=400), letters(300)
    step = 1 if method == "forward" else -1
    close(token_scores(lm, text, method)[::step], joint(lm, lm.tokenizer.encode(text), range(300)[::step]), 1e-4)


@SCHEMES
@pytest.mark.parametrize("objective", ["plm", "mlm"])
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("length", "context"), [(150, 0), (3, 300)])
def test_past_one_window_every_token_is_scored_once(objective, positions, method, length, context):
    lm = random_lm(objective, text_end=8, positions=positions, n_layers=1)
    lm.network.embeddings.tokens.weight.data.zero_()  # so that every prediction is the output bias
    expected = lm.network.head.bias.log_softmax(0)[[*lm.tokenizer.encode(letters(length)), 8]]
    close(token_scores(lm, letters(length), method, context=letters(context), orders=2, end=True), expected)


@SCHEMES
@pytest.mark.parametrize("method", ["forward", "backward"])
def test_past_one_window_no_token_sees_one_that_is_scored_later(positions, method):
    lm, text, step = random_lm(positions=positions), letters(300), 1 if method == "forward" else -1
    before = np.array(token_scores(lm, text[::step], method))[::step]
    for place in (63, 127, 200):
        changed = text[:place] + ("a" if text[place] != "a" else "b") + text[place + 1 :]
        moved = np.abs(np.array(token_scores(lm, changed[::step], method))[::step] - before)
        assert not moved[:place].any() and moved[place + 1 : place + 4].all()


@SCHEMES
def test_results_do_not_depend_on_the_batch_or_its_order(positions):
    lm, texts = random_lm(text_end=8, positions=positions), [letters(n, n) for n in (7, 0, 140, 1, 30)]
    for method in METHODS:
        close([x.log_prob for x in lm.score(texts, method)], [lm.score(text, method).log_prob for text in texts], 1e-4)
    for pooling in ("mean", "cls"):
        close(lm.embed(texts[::-1], pooling)[::-1].copy(), np.stack([lm.embed(text, pooling) for text in texts]))
    for options in ({}, {"seed": 3, "top_p": 0.9}, {"seed": 1, "suffix": "ab", "reencode_every": 5}):
        assert lm.generate(texts, 70, **options) == [lm.generate(text, 70, **options) for text in texts]


@SCHEMES
@pytest.mark.parametrize("objective", ["plm", "mlm"])
@pytest.mark.parametrize("rank", ["total", "mean"])
def test_a_beam_as_wide_as_the_search_equals_brute_force(objective, positions, rank):
    lm, expected = random_lm(objective, "abc", positions=positions), {}
    for first in [*"abc", *map("".join, itertools.product("abc", repeat=2))]:
        for second in "abc":
            text = f"ab{first}c{second}"
            log_probs = joint(lm, lm.tokenizer.encode(text), [*range(2, 2 + len(first)), len(text) - 1])
            expected[text] = log_probs.sum().item(), (log_probs.mean() if rank == "mean" else log_probs.sum()).item()
    found = lm.fill("ab<mask:1-2>c[MASK]", top=36, beam=36, rank=rank)
    assert [filling.text for filling in found] == sorted(expected, key=lambda text: -expected[text][1])
    close([filling.log_prob for filling in found], [expected[filling.text][0] for filling in found], 1e-4)


@pytest.mark.parametrize(
    ("before", "gap", "after"),
    [
        ("  The\tcafé  ", "<mask:1-3>", "  <sep> [bold]."),
        ("北京", "<mask>", "迎你，"),
        ("", "<mask:2>", " x"),
        ("un", "[MASK]", "ed"),
    ],
)
def test_the_text_around_a_gap_comes_back_as_typed(before, gap, after):
    lm = permlm.load(REFERENCE / "tf-checkpoint")
    found = lm.fill(before + gap + after, top=20)
    assert len({filling.text for filling in found}) == 20
    for filling in found:
        [fill], tokens = filling.fills, [filling.ids[target] for target in filling.targets]
        assert filling.text == before + fill + after and fill == fill.strip() != "" and min(tokens) > 8
        assert lm.tokenizer.piece(tokens[0]).startswith("▁") == (before != "北京")  # "un" is spelled anew
        assert 4 not in filling.ids
        close(filling.log_prob, joint(lm, filling.ids, filling.targets).sum(), 1e-4)


def test_candidates_are_ranked_by_their_own_probability(run):
    lm = permlm.load(run)
    found = lm.fill("The <mask> drinks <mask>.", candidates=[("owl", "sticks"), ("cat", "milk"), ("cat", "milk milk")])
    assert found[0].text == "The cat drinks milk." and len(found) == 3
    close([x.log_prob for x in found], [joint(lm, x.ids, x.targets).sum().item() for x in found], 1e-4)


@SCHEMES
def test_gaps_in_a_long_text_are_filled_with_a_notice(positions, capsys):
    lm, text = random_lm(positions=positions), letters(3000)
    [one] = lm.fill(f"{text}<mask:2>{text}", top=1)
    close(one.log_prob, joint(lm, one.ids, one.targets).sum(), 1e-4)
    [two] = lm.fill(f"<mask>{text}<mask>", top=1)
    assert two.text[1:-1] == text and len(one.text) == 6002 and "longer than" in capsys.readouterr().err


@SCHEMES
@OBJECTIVES
def test_greedy_generation_takes_the_likeliest_token_at_every_step(objective, positions):
    lm, suffix = random_lm(objective, positions=positions), None if objective == "clm" else "cd"
    written = lm.generate("abe", 12, suffix=suffix)
    ids = lm.tokenizer.encode("abe" + written + (suffix or ""))
    assert (lm.log_probs(ids, range(3, 15))[:, 9:].argmax(1) + 9).tolist() == ids[3:15]


def test_a_suffix_guides_the_last_half_window_of_a_long_text():
    lm = random_lm()
    first, second = (lm.generate("a", 70, seed=0, suffix=suffix * 20) for suffix in "bc")
    assert len(first) == 70 and first[:6] == second[:6] and first[6:64] != second[6:64]


def test_reencoding_reads_the_text_so_far_as_context():
    lm, text = random_lm(), "ab"
    for _ in range(10):
        text += lm.generate(text, 2, repetition_penalty=1.1)
    assert "ab" + lm.generate("ab", 20, reencode_every=2, repetition_penalty=1.1) == text


def test_generation_past_the_window_goes_through_memory_exactly():
    lm = random_lm(mem_len=400)
    ids = lm.tokenizer.encode(lm.generate("", 200))
    assert (lm.log_probs(ids, range(200))[:, 9:].argmax(1) + 9).tolist() == ids


def test_generation_stops_at_a_learned_end_and_streams_the_same_text(run):
    lm = permlm.load(run)
    written = lm.generate("The cat", 200, seed=0)
    assert written.startswith(" drinks milk") and len(lm.tokenizer.encode(written)) < 200
    pieces = list(lm.stream("The cat", 200, seed=0))
    assert "".join(pieces) == written and len(pieces) > 1


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"temperature": 1}, [0.15, 0.5, 0.3, 0.05]),
        ({"temperature": 0.5}, np.array([0.0225, 0.25, 0.09, 0.0025]) / 0.365),
        ({"top_k": 2}, [0, 0.625, 0.375, 0]),
        ({"top_p": 0.9}, np.array([0.15, 0.5, 0.3, 0]) / 0.95),
        ({"repetition_penalty": 2}, [0, 0, 1, 0]),
    ],
)
def test_sampling_draws_from_the_stated_distribution(options, expected):
    rng, log_probs = np.random.default_rng(0), torch.tensor([0.15, 0.5, 0.3, 0.05]).log()
    draws = [Sampling(**options).choose(log_probs, [1], rng) for _ in range(2000)]
    close(np.bincount(draws, minlength=4) / 2000, expected, 0.03)


@SCHEMES
def test_embeddings_are_the_content_stream_for_texts_of_any_length(positions):
    lm, texts = random_lm(positions=positions), ["abc", "", letters(300)]
    states, tokens = lm.hidden_states(lm.tokenizer.encode("abc")), lm.embed_tokens(texts)
    close(lm.embed("abc"), states.mean(0))
    close(lm.embed("abc", "cls"), lm.hidden_states([9, 10, 11, 4, 3], [0, 0, 0, 0, 2])[-1])
    close(tokens.vectors[:3], states)
    close(tokens.vectors[3:].mean(0), lm.embed(texts)[2])
    assert tokens.offsets.tolist() == [[text, at, at + 1] for text, n in ((0, 3), (2, 300)) for at in range(n)]
    assert np.abs(lm.embed(texts[2][:-1] + "?") - lm.embed(texts[2])).max() > 1e-4


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda lm: lm.fill("no <masked> gap"), "has no gap"),
        *[
            (lambda lm, gap=gap: lm.fill(f"<mask> {gap} b"), "malformed gap")
            for gap in ("<mask:0>", "<mask:3-1>", "<mask:x>", "<mask", "<mask:>", "<mask:999>")
        ],
        (lambda lm: lm.fill("<mask:1-9>" * 101), "limit of 100;"),
        (lambda lm: lm.fill("<mask:60>", beam=10**5), "past the limit"),
        (lambda lm: lm.fill("<mask>", top=0), "`top`"),
        (lambda lm: lm.fill("<mask>", candidates=["?"]), "cannot spell"),
        (lambda lm: lm.log_probs([9, 9], [1, 1]), "repeated"),
        (lambda lm: lm.log_probs([9, 9], [-1]), "out of range"),
        (lambda lm: lm.log_probs([9, 99], [0]), "outside the vocabulary"),
        (lambda lm: lm.log_probs([9.5], [0]), "whole numbers"),
        (lambda lm: lm.hidden_states([9] * 9000), "limit of 8,192"),
        (lambda lm: lm.hidden_states([9], [0, 1]), "2 segments"),
        (lambda lm: lm.score([None]), "should be a string"),
        (lambda lm: lm.score("a", "sideways"), "`method`"),
        (lambda lm: lm.generate("a", top_p=2), "`top_p`"),
        (lambda lm: lm.generate("a", temprature=2), "did you mean 'temperature'"),
        (lambda lm: lm.predict("a"), "no task head"),
        (lambda _: random_lm("clm").fill("<mask>a"), "left to right"),
        (lambda _: random_lm("clm").log_probs([9, 9], [0]), "left to right"),
        (lambda _: random_lm("clm").generate("a", suffix="b"), "left to right"),
        (lambda _: random_lm(lm_head=False).fill("<mask>"), "no language-model head"),
    ],
)
def test_a_request_that_cannot_be_met_gets_a_clear_error(call, message):
    with pytest.raises(PermlmError, match=message):
        call(random_lm())


def test_batches_hold_every_text_once_within_their_budget_and_with_little_padding():
    lengths = np.random.default_rng(0).integers(1, 80, 64).tolist()
    batches = [[lengths[index] for index in batch] for batch in by_length(lengths, budget=1000)]
    assert sorted(index for batch in by_length(lengths) for index in batch) == list(range(64))
    assert all(len(x) * max(x) <= min(1000, sum(x) + 128) for x in batches) and len(batches) < 8


def test_what_inference_returns_and_leaves_behind_can_be_trained_on_and_copied():
    lm, probe = random_lm(), torch.ones((), requires_grad=True)
    ids = lm.tokenizer.encode("abc")
    for result in (lm.hidden_states(ids), lm.log_probs(ids, [1])):
        close(torch.autograd.grad((result.add_(1) * probe).sum(), probe)[0], result.sum())
    close(copy.deepcopy(lm).hidden_states(ids), lm.hidden_states(ids))
