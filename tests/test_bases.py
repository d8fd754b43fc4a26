"""Adapters outlive whatever permlm does to their base afterwards."""

import json
import os
import shutil
from pathlib import Path

import pytest
import stored_runs
from helpers import close, same_weights
from stored_runs import LORA, TEXT, answers, finetune, pretrain, study

import permlm
from permlm.training import adapters, loop

pytestmark = pytest.mark.usefixtures("workspace")
workspace = stored_runs.workspace


def train_the_bases_further(steps):
    bases = ("run", "tuned", "study/plm-seed0")
    before = [permlm.load(name) for name in bases]
    finetune("run", "tuned", steps)
    pretrain(steps)
    study(steps)
    return [not same_weights(permlm.load(name), lm) for name, lm in zip(bases, before, strict=True)]


@pytest.mark.parametrize("stored", ["run-v2", "run-v3"])
def test_stored_adapters_outlive_the_extension_of_a_run_a_fine_tuning_run_and_a_comparison(stored):
    expected = stored_runs.unpack(stored)
    # The base of "over-study" is named by its whole path, which was another where the example was written.
    description = json.loads((path := Path("over-study/permlm.json")).read_text())
    description["base"]["name"] = str(Path("study/plm-seed0").resolve())
    path.write_text(json.dumps(description))
    assert all(train_the_bases_further(3))
    train_the_bases_further(4)
    close(list(answers().values()), list(expected.values()), 1e-4)
    assert len(list(Path("run").glob("earlier-*"))) == (stored == "run-v2")

    further = finetune("over-run", "further", 1, **LORA)
    finetune("run", "over-run", 3, **LORA)
    assert (Path("over-run") / "checkpoints/step-00000003").is_dir()
    shutil.rmtree("run")
    assert same_weights(permlm.load("further"), further)


def test_new_adapters_outlive_their_bases_and_resume_over_the_weights_that_they_started_on():
    stored_runs.train()
    before, unbroken = answers(), finetune("run", "unbroken", 2, save_every=1, **LORA)
    assert Path("run/model.safetensors").samefile("unbroken/base-model/model.safetensors")
    assert all(train_the_bases_further(3)) and answers() == before
    shutil.rmtree("unbroken/checkpoints/step-00000002")
    assert same_weights(finetune("run", "unbroken", 2, save_every=1, **LORA), unbroken)
    for name in ("run", "tuned", "study"):
        shutil.rmtree(name)
    assert answers() == before


def test_adapters_over_a_run_that_is_still_going_outlive_its_next_checkpoint(monkeypatch):
    save, made = loop._Loop._save, []

    def save_and_adapt(self):
        save(self)
        if self.folder.name == "run" and self.counters.step == 1:
            made.append(permlm.pretrain("text.txt", "adapter", init="run", steps=1, batch_size=2, **LORA))

    monkeypatch.setattr(loop._Loop, "_save", save_and_adapt)
    pretrain(2)
    assert permlm.load("adapter").score(TEXT) == made[0].score(TEXT)


@pytest.mark.parametrize("trouble", ["the run saves meanwhile"] * (os.name != "nt") + ["no hard links"])
def test_the_kept_base_has_the_weights_that_were_read(monkeypatch, trouble):
    first, keep = pretrain(1), adapters.keep_base

    def refuse(*_):
        raise OSError("Invalid cross-device link")

    if trouble == "no hard links":
        monkeypatch.setattr(Path, "hardlink_to", refuse)
    else:
        monkeypatch.setattr(adapters, "keep_base", lambda *arguments: (pretrain(2), keep(*arguments)))
    lm = finetune("run", "adapter", 1, **LORA)
    assert same_weights(permlm.load("adapter/base-model"), first) and same_weights(permlm.load("adapter"), lm)


def test_a_base_that_permlm_never_changes_is_not_copied_and_a_refused_run_leaves_no_copy():
    pretrain(1).save("saved")
    finetune("saved", "adapter", 1, **LORA)
    assert [path.name for path in Path("adapter").glob("*/*.safetensors")] == []
    with pytest.raises(permlm.SettingsError, match="`seq_len`"):
        finetune("run", "refused", 1, seq_len=4, **LORA)
    assert not Path("refused").exists()
