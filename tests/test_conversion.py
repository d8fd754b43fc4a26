"""The conversion recipe: its texts, and the labels that the frozen base gives."""

import json
from collections import Counter
from dataclasses import replace

import pytest
import torch
from checkpoints import language_model
from helpers import close

import permlm
from permlm.model.batch import with_placeholders
from permlm.pretraining import pretrain
from permlm.pretraining.teachers import MaskedTeacher, distillation_loss
from permlm.training.loop import train
from permlm.training.token_clipping import clipped


def job_of(tmp_path, corpus, monkeypatch, family, **options):
    jobs = []
    monkeypatch.setattr(pretrain, "train", lambda job, *how: jobs.append(job) or train(job, *how))
    language_model(tmp_path / "base", family)
    permlm.pretrain(corpus, tmp_path / "run", init=tmp_path / "base", steps=2, batch_size=5, lr=0.05, **options)
    return jobs[0]


def batches(job, step):
    """With gaps, and open-ended."""
    return [job.make_batch(step, rows) for rows in job.kinds_of_rows(step, 5) if rows]


@pytest.mark.parametrize("options", [{}, {"lora": 2}])
@pytest.mark.parametrize("family", ["modernbert", "llama"])
def test_the_base_stays_frozen_and_labels_each_target_from_what_the_model_sees(
    tmp_path, corpus, monkeypatch, family, options
):
    job, n_checked = job_of(tmp_path, corpus, monkeypatch, family, **options), 0
    original, (gaps, open_ended) = permlm.load(tmp_path / "base"), batches(job, 3)
    batch, teacher = (gaps, job.gap_teacher) if family == "modernbert" else (open_ended, job.open_teacher)
    inputs, (taught, labels) = batch.inputs, teacher.teach(batch.inputs, batch.answers["counted"])
    for (row, slot), found in zip(taught.nonzero(), labels, strict=True):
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
        gaps, open_ended = (batch.inputs for batch in batches(job, step))
        assert with_placeholders(gaps, 4).tokens.shape[1] > gaps.tokens.shape[1]
        assert with_placeholders(open_ended, 4).tokens.shape == open_ended.tokens.shape
        shapes.add(open_ended.tokens.shape[1])
    assert shapes == {13, 20, 40}
    parts = [job.make_batch(11, range(row, row + 1)) for row in range(5)]
    close(sum(job(part, None)[0] for part in parts), sum(job(x, None)[0] for x in batches(job, 11)), 1e-2)
    assert sum(part.weight for part in parts) == sum(x.weight for x in batches(job, 11))


@pytest.mark.parametrize("family", ["roberta", "llama"])
def test_most_texts_start_with_a_line_or_a_sentence_and_none_with_a_space(tmp_path, monkeypatch, family):
    (corpus := tmp_path / "text.txt").write_text("Lines start so. Sentences start so. Sentences end so.\n" * 200)
    job = job_of(tmp_path, corpus, monkeypatch, family)
    rows = [batches(job, step)[1].inputs.tokens for step in range(60)]
    firsts = Counter(job.model.tokenizer.continuation(row[1:8].tolist())[:4] for step in rows for row in step)
    assert 0.3 < firsts["Line"] / firsts.total() < 0.5 and 0.4 < firsts["Sent"] / firsts.total() < 0.6
    assert firsts["star"] and not any(first.startswith(" ") for first in firsts)


def longest_gap(batch):
    return batch.inputs.ranks.max()


def test_the_loss_mixes_the_teachers_label_with_the_true_token(tmp_path, corpus, monkeypatch):
    job = job_of(tmp_path, corpus, monkeypatch, "roberta", gap_share=1, teacher_share=0.6)
    batch, model = max((job.make_batch(step, range(5)) for step in range(9)), key=longest_gap), job.model
    counted, log_probs = batch.answers["counted"], model.log_probs(model.target_states(batch.inputs)[0])
    taught, labels = job.gap_teacher.teach(batch.inputs, counted)
    true = -log_probs.gather(2, batch.answers["labels"][..., None])[..., 0]
    assert taught.any() and (counted & ~taught).any()
    expected = 0.4 * true[counted].sum() - 0.6 * (labels * log_probs[taught]).sum()
    close(job(batch, None)[0] / batch.weight, expected / counted.sum(), 1e-4)


@pytest.mark.parametrize("share", [0.3, 0.8, 1])
def test_the_true_distribution_has_the_least_loss_though_the_teacher_knows_only_some_tokens(share):
    true, is_known = torch.tensor([0.4, 0.25, 0.1, 0.2, 0.05]), torch.tensor([True, True, True, False, False])
    truth = torch.arange(5).repeat_interleave((true * 20).round().long())
    labels = (true * is_known / 0.75).expand(15, 5)

    def loss(logits):
        return distillation_loss(logits.log_softmax(0).expand(20, 5), truth, is_known[truth], labels, share)

    close(torch.func.grad(loss)(true.log()), [0] * 5, 1e-5)
    for change in (*torch.eye(5), *-torch.eye(5), is_known, -1.0 * is_known):
        assert loss(true.log() + 0.3 * change) > loss(true.log()) + 1e-3


def test_a_teacher_with_no_share_is_not_run_and_the_loss_is_the_same(tmp_path, corpus, monkeypatch):
    job = job_of(tmp_path, corpus, monkeypatch, "roberta", teacher_share=0)
    assert job.gap_teacher is None
    alone = job(batch := job.make_batch(0, range(5)), None)[0]
    job.gap_teacher = MaskedTeacher(permlm.load(tmp_path / "base")._model)
    close(job(batch, None)[0], alone, 1e-3)


@pytest.mark.parametrize(
    ("options", "placeholders"), [({"reuse_len": 8}, False), ({"recipe": "paper"}, True), ({"seq_len": 4}, True)]
)
def test_a_masked_model_still_takes_the_other_recipes_flags(tmp_path, corpus, monkeypatch, options, placeholders):
    job = job_of(tmp_path, corpus, monkeypatch, "bert", **options)
    assert job.model.network.config.placeholders == placeholders


def test_a_decoder_with_another_tokenizer_labels_the_pieces_that_both_have(tmp_path, corpus, monkeypatch):
    model, tokenizer = language_model(tmp_path / "teacher", "llama")
    # Without the merge "Ġm", the teacher spells " milk" with one token more than the student.
    definition = json.loads((tmp_path / "teacher/tokenizer.json").read_text(encoding="utf-8"))
    definition["model"]["merges"].pop()
    (tmp_path / "teacher/tokenizer.json").write_text(json.dumps(definition))
    job = job_of(tmp_path, corpus, monkeypatch, "roberta", teacher=tmp_path / "teacher", gap_share=0.2)
    student, teacher = job.model.tokenizer, job.open_teacher
    assert [job.mix.has_gaps(row) for row in range(6)] == [True, False, False, False, False, True]

    tokens, ranks = torch.tensor([[student.special.cls, *student.encode("a mi 7 cat")]]), torch.arange(9)[None]
    taught, labels = teacher.teach(permlm.Batch(tokens, ranks, ranks[:, 1:]), torch.ones(1, 8, dtype=torch.bool))
    assert [student.decode([token]) for token in tokens[:, 1:][taught]] == ["i", " c", "a", "t"]  # "a" is too early
    prefix = tokenizer.convert_tokens_to_ids(["<|endoftext|>", "a", "Ġ", "m"])
    theirs = model(torch.tensor([prefix])).logits[0, -1].softmax(0).detach()
    [own_x, own_y], [x, y] = tokenizer.convert_tokens_to_ids(["x", "y"]), student.encode("xy")
    close(labels[0, x] / labels[0, y], theirs[own_x] / theirs[own_y], 1e-3)
    close(labels.sum(1), [1] * 4)
    assert not labels[:, student.encode("7 ")].any()


def test_a_teacher_must_be_a_decoder_and_needs_a_conversion(tmp_path, corpus, monkeypatch):
    with pytest.raises(permlm.SettingsError, match="`teacher` needs `init`"):
        permlm.pretrain(corpus, tmp_path / "new", teacher="any")
    with pytest.raises(permlm.SettingsError, match="must be a left-to-right"):
        job_of(tmp_path, corpus, monkeypatch, "bert", teacher=tmp_path / "base")


def test_a_tokens_gradient_keeps_its_direction_and_is_cut_to_its_own_texts_limit():
    norms = torch.tensor([[1.0, 2, 3, 0, 0, 0, 100], [10, 10, 10, 10, 10, 15, 100], [0, 0, 0, 0, 0, 0, 0]])
    expected = torch.tensor([[1.0, 2, 3, 0, 0, 0, 5], [10, 10, 10, 10, 10, 15, 20], [0, 0, 0, 0, 0, 0, 0]])
    directions = torch.nn.functional.normalize(torch.randn(3, 7, 5), dim=2)
    close(clipped(norms[..., None] * directions, 2), expected[..., None] * directions)


@pytest.mark.parametrize("family", ["modernbert", "llama"])
def test_clipping_tokens_changes_the_gradient_alike_for_any_split_of_a_step(tmp_path, corpus, monkeypatch, family):
    job = job_of(tmp_path, corpus, monkeypatch, family, token_clip=1.5, lora=2)

    def gradient(*parts):
        job.model.network.eval().zero_grad()
        for rows in parts:
            job(job.make_batch(11, rows), None)[0].backward()
        return torch.cat([x.grad.flatten() for x in job.model.network.parameters() if x.grad is not None])

    whole = gradient(*job.kinds_of_rows(11, 5))
    assert (gradient(*(range(row, row + 1) for row in range(5))) - whole).norm() < 1e-3 * whole.norm()
    assert not any(layer._forward_hooks for layer in job.model.network.layers)
    job.mix = replace(job.mix, token_clip=None)
    plain = gradient(*job.kinds_of_rows(11, 5))
    assert (whole - plain).norm() > 0.05 * plain.norm()
    job.mix = replace(job.mix, token_clip=10**6)
    assert (gradient(*job.kinds_of_rows(11, 5)) - plain).norm() < 1e-3 * plain.norm()
