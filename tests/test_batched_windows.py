"""Batches that are drawn all at once, against those that are drawn a row at a time."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from checkpoints import language_model
from helpers import close, prose

import permlm
from permlm.pretraining.batched_windows import BatchedWindows
from permlm.pretraining.recipes import Recipe
from permlm.pretraining.spans import word_starts
from permlm.pretraining.stream import Stream
from permlm.pretraining.windows import Windows
from permlm.settings import VocabularyOptions
from permlm.text.vocabulary import learn_tokenizer

FAST = Recipe("plm", 48, 1 / 2, run_share=0.25)
PAPER = Recipe("plm", 96, 1 / 6, True, 32, 48, two_segments=True, reversed_rows=True)
RECIPES = {
    "fast": (FAST, False),
    "tokens": (replace(FAST, spans=False, predict_fraction=1), False),
    "paper": (PAPER, False),
    "framed": (FAST, True),
    "framed pairs": (replace(FAST, two_segments=True), True),
}


@pytest.fixture(params=RECIPES)
def both(request, tmp_path):
    (recipe, framed), text = RECIPES[request.param], prose(300)
    tokenizer = learn_tokenizer([text], VocabularyOptions(vocab_size=50))
    if framed:
        language_model(tmp_path, "bert")
        tokenizer = permlm.load(tmp_path).tokenizer
    lines = [[*tokenizer.encode(line), tokenizer.special.line_end] for line in text.splitlines() if line]
    return [
        kind(Stream(np.concatenate(lines)), tokenizer, recipe, framed, 600, 3) for kind in (BatchedWindows, Windows)
    ]


def summary(batch, tokenizer):
    """For each place in the window, how often something is true there."""
    inputs, length = batch.inputs, batch.inputs.tokens.shape[1]
    is_target = torch.zeros_like(inputs.tokens).scatter(1, inputs.targets, 1).bool()
    facts = [is_target, is_target & is_target.roll(1, 1), inputs.ranks == 0, inputs.ranks > inputs.ranks.roll(1, 1)]
    facts += [
        inputs.ranks / length,
        inputs.tokens == tokenizer.special.line_end,
        inputs.tokens == tokenizer.special.sep,
    ]
    return torch.stack([x.float().mean(0) for x in facts + ([] if inputs.segments is None else [inputs.segments / 2])])


def test_batches_have_the_statistics_of_the_plain_ones(both):
    fast, plain = (summary(windows.make_batch(2, range(600)), windows.tokenizer) for windows in both)
    close(fast, plain, 0.13)
    close(fast.mean(1), plain.mean(1), 0.035)


def test_any_part_of_a_step_has_the_same_rows_and_shapes(both):
    whole, part = (both[0].make_batch(5, rows) for rows in (range(600), range(297, 304)))
    for name, tensor in (vars(part.inputs) | part.answers).items():
        if isinstance(tensor, torch.Tensor):
            assert torch.equal(tensor, (vars(whole.inputs) | whole.answers)[name][297:304]), name
    assert not torch.equal(whole.inputs.ranks, both[0].make_batch(6, range(600)).inputs.ranks)
    assert part.weight == part.answers["counted"].sum()


def test_rows_read_the_same_text_and_targets_are_whole_words_with_a_rank_each(both):
    for windows in both:
        windows.recipe = replace(windows.recipe, run_share=0)
    (fast, plain), recipe = (windows.make_batch(1, range(250, 350)) for windows in both), both[0].recipe
    same = recipe.reuse_len or (2 if recipe.two_segments else recipe.seq_len)
    assert torch.equal(fast.inputs.tokens[:, :same], plain.inputs.tokens[:, :same])
    n_whole = 0
    for row, counted in enumerate(fast.answers["counted"]):
        tokens, ranks, targets = fast.inputs.tokens[row], fast.inputs.ranks[row], fast.inputs.targets[row, counted]
        assert (ranks[targets, None] == ranks).sum() == len(targets) and ranks[targets].all()
        assert not recipe.reuse_len or ranks[:same].max() < ranks[same:].min()
        words = word_starts(tokens.numpy(), both[0].tokenizer, recipe.reversed_rows and row >= 50).cumsum()
        n_whole += np.isin(words, words[targets]).sum() == len(targets)
    assert n_whole == 100
