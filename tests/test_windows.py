"""What pretraining shows the network."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import CHINESE, REFERENCE, random_model, with_kernel
from hypothesis import given, settings
from hypothesis import strategies as st

import permlm
from permlm.model.memory import Memory
from permlm.pretraining.recipes import Recipe
from permlm.pretraining.spans import choose_spans, word_starts
from permlm.pretraining.stream import Stream
from permlm.pretraining.windows import Instance, Windows
from permlm.settings import VocabularyOptions
from permlm.text.vocabulary import learn_tokenizer

ALPHABET = "".join(chr(0x4E00 + index) for index in range(6000))
TEXT = np.arange(9, 6009)  # every token once, so that a token tells its place
PAPER = {"mem_len": 12, "reuse_len": 8, "two_segments": True, "reversed_rows": True}
RECIPES = [PAPER, PAPER | {"reuse_len": 0}, PAPER | {"two_segments": False}, {"mem_len": 12, "run_share": 0.5}]


def windows_for(model, rows=2, seed=0, **recipe):
    recipe = Recipe(model.pretraining.objective, **{"seq_len": 20, "predict_fraction": 0.3} | recipe)
    return Windows(Stream(TEXT), model.tokenizer, recipe, False, rows, seed)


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
    windows = windows_for(model, seed=seed, **recipe)
    batches = [windows.make_batch(step, range(2)).inputs for step in range(3)]
    states = last_states(model, batches)
    for row in range(2):
        instance = windows.instance(2, row)
        ranks = instance.ranks[instance.targets]
        for slot, target in enumerate(instance.targets):
            moved = (last_states(model, batches, instance.window.tokens[target]) - states)[row].abs().amax(1)
            may_see = (ranks > ranks[slot]) & (objective != "mlm")
            assert not moved[: len(ranks)][~may_see & ((objective != "mlm") | (ranks <= ranks[slot]))].any()
            assert moved[: len(ranks)][may_see].all()


@pytest.mark.parametrize("objective", ["plm", "clm", "mlm"])
def test_memory_carries_the_window_before(objective):
    model = random_model(objective, ALPHABET)
    windows = windows_for(model, **PAPER)
    batches = [windows.make_batch(step, range(2)).inputs for step in range(2)]
    earlier = windows.instance(0, 0)
    context = next(index for index in range(8) if objective != "mlm" or index not in earlier.targets)
    assert (last_states(model, batches, earlier.window.tokens[context]) != last_states(model, batches))[0].any()


def test_paper_windows_have_the_authors_layout_and_move_on_by_what_they_kept():
    windows = windows_for(random_model(alphabet=ALPHABET), rows=4, **PAPER | {"seq_len": 24, "predict_fraction": 1 / 6})
    follows = []
    for step in range(40):
        for row, direction in enumerate([1, 1, -1, -1]):
            instance = windows.instance(step, row)
            tokens, middle = instance.window.tokens, instance.window.tokens.tolist().index(4)
            assert (
                tokens[-2:].tolist() == [4, 3] and len(instance.targets) == 4 and (tokens[instance.targets] >= 9).all()
            )
            assert instance.window.segments.tolist() == [0] * (middle + 1) + [1] * (22 - middle) + [2]
            assert instance.window.backwards == (direction < 0)
            assert set(np.diff(tokens[:middle]) * direction % 6000) == {1}
            assert (windows.instance(step + 1, row).window.tokens[0] - tokens[0]) * direction % 6000 == 8
            assert instance.ranks[:8].max() < instance.ranks[8:].min()
            follows.append((tokens[middle + 1] - tokens[middle - 1]) * direction % 6000 == 1)
    assert 0.35 < np.mean(follows) < 0.65


def test_an_epoch_without_memory_reads_every_token_once():
    windows = windows_for(random_model(alphabet=ALPHABET), rows=3)
    tokens = torch.cat([windows.make_batch(step, range(3)).inputs.tokens.flatten() for step in range(100)])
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
    windows = windows_for(model)
    window = windows.window(0)
    short, long = (Instance(window, np.zeros(len(window.tokens)), np.array(x)) for x in ([5], [3, 5, 7]))
    together, alone = (model.target_states(windows.collate(rows).inputs)[0] for rows in ([short, long], [short]))
    torch.testing.assert_close(together[0, 0], alone[0, 0])
