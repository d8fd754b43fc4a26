"""What pretraining shows the network."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from checkpoints import language_model
from helpers import CHINESE, REFERENCE, close, prose, random_model, with_kernel
from hypothesis import given, settings
from hypothesis import strategies as st

import permlm
from permlm.model.memory import Memory
from permlm.model.objectives import OBJECTIVES
from permlm.pretraining.recipes import Recipe
from permlm.pretraining.sampler import Sampler, posed_batch, stacked_sample
from permlm.pretraining.spans import choose_spans, word_starts
from permlm.pretraining.stream import Stream
from permlm.settings import VocabularyOptions
from permlm.text.vocabulary import learn_tokenizer

ALPHABET = "".join(chr(0x4E00 + index) for index in range(6000))
TEXT = np.arange(9, 6009)  # every token once, so that a token tells its place
PAPER = {"mem_len": 12, "reuse_len": 8, "two_segments": True, "reversed_rows": True}
RECIPES = [PAPER, PAPER | {"reuse_len": 0}, PAPER | {"two_segments": False}, {"mem_len": 12, "run_share": 0.5}]


def sampler_for(model, rows=2, seed=0, **recipe):
    recipe = Recipe(model.objective, **{"seq_len": 20, "predict_fraction": 0.3} | recipe)
    return Sampler(Stream(TEXT), model.tokenizer, recipe, False, rows, seed)


def rows_of(batch):
    """Each row's tokens, ranks and targets."""
    inputs, counted = batch.inputs, batch.answers["counted"]
    for row, tokens in enumerate(inputs.tokens):
        yield tokens.numpy(), inputs.ranks[row].numpy(), inputs.targets[row, counted[row]].numpy()


def last_states(model, batches, changed=None):
    """Run consecutive windows, with one token of the text replaced wherever it occurs."""
    memory = Memory.empty(model.network.config, 2, 12)
    for batch in batches:
        tokens = batch.tokens if changed is None else batch.tokens.masked_fill(batch.tokens == changed, 1)
        with torch.no_grad():
            states, memory = model.target_states(replace(batch, tokens=tokens), memory)
    return states


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("objective", ["plm", "clm", "mlm"])
@settings(max_examples=3)
@given(seed=st.integers(0, 1000))
def test_no_target_sees_its_own_token_or_a_later_one_across_windows_and_each_sees_the_earlier(
    objective, recipe, kernel, seed
):
    model = random_model(objective, ALPHABET)
    with_kernel(model.network, kernel)
    sampler = sampler_for(model, seed=seed, **recipe)
    batches = [sampler.make_batch(step, range(2)).inputs for step in range(3)]
    states = last_states(model, batches)
    for row, (tokens, all_ranks, targets) in enumerate(rows_of(sampler.make_batch(2, range(2)))):
        ranks = all_ranks[targets]
        for slot, target in enumerate(targets):
            moved = (last_states(model, batches, tokens[target]) - states)[row].abs().amax(1)
            may_see = (ranks > ranks[slot]) & (objective != "mlm")
            assert not moved[: len(ranks)][~may_see & ((objective != "mlm") | (ranks <= ranks[slot]))].any()
            assert moved[: len(ranks)][may_see].all()


@pytest.mark.parametrize("objective", ["plm", "clm", "mlm"])
def test_memory_carries_the_window_before(objective):
    model = random_model(objective, ALPHABET)
    sampler = sampler_for(model, **PAPER)
    batches = [sampler.make_batch(step, range(2)).inputs for step in range(2)]
    tokens, _, targets = next(rows_of(sampler.make_batch(0, range(2))))
    context = next(index for index in range(8) if objective != "mlm" or index not in targets)
    assert (last_states(model, batches, tokens[context]) != last_states(model, batches))[0].any()


def test_paper_windows_have_the_authors_layout_and_move_on_by_what_they_kept():
    sampler = sampler_for(random_model(alphabet=ALPHABET), rows=4, **PAPER | {"seq_len": 24, "predict_fraction": 1 / 6})
    follows = []
    for step in range(40):
        batch, following = sampler.make_batch(step, range(4)), sampler.make_batch(step + 1, range(4)).inputs.tokens
        assert batch.inputs.backwards.tolist() == [False, False, True, True]
        for row, (tokens, ranks, targets) in enumerate(rows_of(batch)):
            direction, middle = 1 if row < 2 else -1, tokens.tolist().index(4)
            assert tokens[-2:].tolist() == [4, 3] and len(targets) == 4 and (tokens[targets] >= 9).all()
            assert batch.inputs.segments[row].tolist() == [0] * (middle + 1) + [1] * (22 - middle) + [2]
            assert set(np.diff(tokens[:middle]) * direction % 6000) == {1}
            assert (following[row, 0] - tokens[0]) * direction % 6000 == 8
            assert ranks[:8].max() < ranks[8:].min()
            follows.append((tokens[middle + 1] - tokens[middle - 1]) * direction % 6000 == 1)
    assert 0.35 < np.mean(follows) < 0.65


def test_an_epoch_without_memory_reads_every_token_once():
    sampler = sampler_for(random_model(alphabet=ALPHABET), rows=3)
    tokens = torch.cat([sampler.make_batch(step, range(3)).inputs.tokens.flatten() for step in range(100)])
    assert sorted(tokens.tolist()) == TEXT.tolist()


@pytest.mark.parametrize("backwards", [False, True])
@given(seed=st.integers(0, 1000))
def test_spans_are_whole_words(backwards, seed):
    tokenizer = permlm.load(REFERENCE / "tf-checkpoint").tokenizer
    words = [tokenizer.encode(word) for word in ["Quickly", "the", "zebras", "jump", "over", "a", "wizard"] * 3]
    word_of = np.repeat(np.arange(len(words)), list(map(len, words)))[:: -1 if backwards else 1]
    tokens = np.concatenate(words)[:: -1 if backwards else 1]
    chosen = choose_spans(np.random.default_rng(seed), word_starts(tokens, tokenizer, backwards), tokens >= 0, 20)
    assert 14 <= len(chosen) <= 20
    assert sorted(chosen) == np.flatnonzero(np.isin(word_of, word_of[chosen])).tolist()


@pytest.mark.parametrize(("text", "characters"), [("".join(CHINESE), False), ("MKVLAAGIVGLLLAQWERTYMKV", True)])
def test_without_spaces_every_token_is_a_word(text, characters):
    tokenizer = learn_tokenizer([text], VocabularyOptions(characters=characters))
    assert word_starts(np.array(tokenizer.encode(text)), tokenizer)[2:].all()


def test_a_masked_model_masks_only_the_targets_of_a_row_that_has_fewer_than_others():
    model = random_model("mlm", ALPHABET)
    short, long = (np.isin(np.arange(20), targets).astype(int) for targets in ([5], [3, 5, 7]))
    samples = (stacked_sample([TEXT[:20]] * len(x), x, np.ones(20, bool), []) for x in ([short, long], [short]))
    together, alone = (model.target_states(posed_batch(sample, model.objective).inputs)[0] for sample in samples)
    torch.testing.assert_close(together[0, 0], alone[0, 0])


FAST = Recipe(OBJECTIVES["plm"], 48, 1 / 2, run_share=0.25)
ON_PROSE = {
    "fast": (FAST, False),
    "tokens": (replace(FAST, spans=False, predict_fraction=1), False),
    "paper": (Recipe(OBJECTIVES["plm"], 96, 1 / 6, True, 32, 48, two_segments=True, reversed_rows=True), False),
    "framed": (FAST, True),
    "framed pairs": (replace(FAST, two_segments=True), True),
}


@pytest.fixture(params=ON_PROSE)
def on_prose(request, tmp_path):
    (recipe, framed), text = ON_PROSE[request.param], prose(300)
    tokenizer = learn_tokenizer([text], VocabularyOptions(vocab_size=50))
    if framed:
        language_model(tmp_path, "bert")
        tokenizer = permlm.load(tmp_path).tokenizer
    lines = [[*tokenizer.encode(line), tokenizer.special.line_end] for line in text.splitlines() if line]
    return Sampler(Stream(np.concatenate(lines)), tokenizer, recipe, framed, 600, 3)


def test_any_part_of_a_step_has_the_same_rows_and_shapes(on_prose):
    whole, part = (on_prose.make_batch(5, rows) for rows in (range(600), range(297, 304)))
    for name, tensor in (vars(part.inputs) | part.answers).items():
        if isinstance(tensor, torch.Tensor):
            assert torch.equal(tensor, (vars(whole.inputs) | whole.answers)[name][297:304]), name
    assert not torch.equal(whole.inputs.ranks, on_prose.make_batch(6, range(600)).inputs.ranks)
    assert part.weight == part.answers["counted"].sum()


def test_targets_are_whole_words_with_a_rank_each_and_lie_as_those_of_the_plain_choice(on_prose):
    recipe = on_prose.recipe = replace(on_prose.recipe, run_share=0)
    rng, special, ours, plain = np.random.default_rng(0), on_prose.tokenizer.special, [], []
    for row, (tokens, ranks, targets) in enumerate(rows_of(on_prose.make_batch(1, range(600)))):
        assert (ranks[targets, None] == ranks).sum() == len(targets) and ranks[targets].all()
        starts = word_starts(tokens, on_prose.tokenizer, recipe.reversed_rows and row >= 300)
        assert np.isin(starts.cumsum(), starts.cumsum()[targets]).sum() == len(targets)
        allowed = ~np.isin(tokens, [special.cls, special.sep])
        for found, chosen in [(ours, targets), (plain, choose_spans(rng, starts, allowed, recipe.n_targets))]:
            found.append([len(chosen), np.sum(np.diff(np.sort(chosen)) == 1), chosen.mean()])
    close(np.mean(ours, 0) / recipe.seq_len, np.mean(plain, 0) / recipe.seq_len, 0.035)


def test_a_quarter_of_the_fast_recipes_rows_are_stretches_in_the_documented_orders():
    sampler, kinds = sampler_for(random_model(alphabet=ALPHABET), rows=4000, run_share=0.25, predict_fraction=0.5), []
    for _, ranks, targets in rows_of(sampler.make_batch(0, range(4000))):
        if (np.diff(targets) == 1).all() and ranks[targets[-1] + 1 :].all():
            steps = np.diff(ranks[targets])
            kinds.append([(steps == 1).all(), (steps == -1).all(), targets[0] == 1])
    close([len(kinds) / 4000, *np.mean(kinds, 0)], [0.25, 0.5, 0.25, 0.6 + 0.4 / 10], 0.04)


@pytest.mark.parametrize(
    ("objective", "loss", "n_targets"), [("plm", 3.99791, 115), ("mlm", 4.18791, 115), ("clm", 4.1796, 722)]
)
def test_the_held_out_loss_is_that_of_the_first_release(objective, loss, n_targets):
    lm = permlm.load(REFERENCE.parent / "stored/v1/model")
    lm._model.pretraining = replace(lm._model.pretraining, objective=objective)
    results = lm.evaluate(REFERENCE.parent / "stored/v1/text.txt", seq_len=25)
    close([results["loss"], results["n_targets"]], [loss, n_targets], 1e-4)
