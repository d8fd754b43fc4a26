"""The conversion recipe: its texts, and the labels that the frozen base gives."""

import pytest
from checkpoints import language_model
from helpers import close

import permlm
from permlm.model.conversion import with_placeholders
from permlm.pretraining import pretrain
from permlm.training.loop import train


def job_of(tmp_path, corpus, monkeypatch, family, **options):
    jobs = []
    monkeypatch.setattr(pretrain, "train", lambda job, *how: jobs.append(job) or train(job, *how))
    language_model(tmp_path / "base", family)
    permlm.pretrain(corpus, tmp_path / "run", init=tmp_path / "base", steps=2, batch_size=5, lr=0.05, **options)
    return jobs[0]


@pytest.mark.parametrize("options", [{}, {"lora": 2}])
@pytest.mark.parametrize("family", ["modernbert", "llama"])
def test_the_base_stays_frozen_and_labels_each_target_from_what_the_model_sees(
    tmp_path, corpus, monkeypatch, family, options
):
    job, n_checked = job_of(tmp_path, corpus, monkeypatch, family, **options), 0
    original, mixed = permlm.load(tmp_path / "base"), job.make_batch(3, range(5))
    [batch] = [part for part in (mixed, *mixed.others) if "taught" in part.answers]
    inputs, taught = batch.inputs, batch.answers["taught"]
    for (row, slot), found in zip(taught.nonzero(), job._base_distributions(inputs, taught), strict=True):
        target, ranks = int(inputs.targets[row, slot]), inputs.ranks[row]
        unseen = [at for at in (ranks >= ranks[target]).nonzero()[:, 0].tolist() if at != target]
        close(found, original.log_probs(inputs.tokens[row], [target, *unseen])[0].exp(), 1e-4)
        n_checked += 1
    assert n_checked > 10


def test_texts_are_short_and_long_with_gaps_or_open_ended_and_any_part_of_a_step_gives_the_same_loss(
    tmp_path, corpus, monkeypatch
):
    job, shapes = job_of(tmp_path, corpus, monkeypatch, "modernbert"), set()
    for step in range(12):
        gaps, [open_ended] = (batch := job.make_batch(step, range(5))).inputs, [x.inputs for x in batch.others]
        assert with_placeholders(gaps, 4).tokens.shape[1] > gaps.tokens.shape[1]
        assert with_placeholders(open_ended, 4).tokens.shape == open_ended.tokens.shape
        shapes.add(open_ended.tokens.shape[1])
    assert shapes == {13, 20, 40}
    parts = [job.make_batch(11, range(row, row + 1)) for row in range(5)]
    close(sum(job(part, None)[0] for part in parts), job(batch, None)[0], 1e-2)
    assert sum(part.weight for part in parts) == batch.weight


@pytest.mark.parametrize(
    ("options", "placeholders"), [({"reuse_len": 8}, False), ({"recipe": "paper"}, True), ({"seq_len": 4}, True)]
)
def test_a_masked_model_still_takes_the_other_recipes_flags(tmp_path, corpus, monkeypatch, options, placeholders):
    job = job_of(tmp_path, corpus, monkeypatch, "bert", **options)
    assert job.model.network.config.placeholders == placeholders
