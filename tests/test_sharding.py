"""`--shard`, in real processes: the same results as one process gives, from a share of the memory."""

import json
import shutil
import signal
import sys

import psutil
import pytest
import safetensors
import torch
from checkpoints import language_model
from helpers import REFERENCE, close
from processes import command, launch, losses, outcome, succeeded

import permlm

POSIX = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX processes")


def same_models(first, second, tolerance):
    ours, theirs = (permlm.load(run).network.state_dict() for run in (first, second))
    for name, weight in ours.items():
        close(weight, theirs[name], tolerance)


@POSIX
@pytest.mark.parametrize(("optimizer", "tolerance"), [("adamw", 1e-4), ("muon", 1e-3)])
def test_a_run_moves_between_sharded_and_plain_processes_and_keeps_its_loss_curve(
    tmp_path, corpus, cli, optimizer, tolerance
):
    """Four processes get one or two of the six rows, so some make passes that count for nothing."""
    options = ["--dropout", 0, "--predict-fraction", 0.4, "--optimizer", optimizer]
    assert cli(*command(corpus, tmp_path / "one", *options))[0] == 0
    moved = command(corpus, tmp_path / "moved", *options)
    launch([*moved, "--shard", "--recompute"], 2, KILL_AT="step:3")
    assert "from step 2" in launch(moved, 1, KILL_AT="step:5")[0][1]
    grouping = ["--shard-size", 2] * (optimizer == "muon")
    messages = succeeded(launch([*moved, "--shard", *grouping, "--micro-batch", 1], 4))
    assert "from step 4" in messages and ".py:" not in messages
    close(losses(tmp_path / "moved"), losses(tmp_path / "one"), tolerance)
    same_models(tmp_path / "moved", tmp_path / "one", 1e-3)


@POSIX
def test_a_killed_run_ends_with_the_same_bits_and_each_process_saves_its_own_share(tmp_path, corpus):
    whole, broken = (command(corpus, tmp_path / name, "--shard") for name in ("whole", "broken"))
    succeeded(launch(whole, 2))
    for moment in ("step:3", "save:6"):
        assert -signal.SIGKILL in [status for status, _ in launch(broken, 2, KILL_AT=moment)]
    assert "from step 4" in succeeded(launch(broken, 2))
    assert outcome(tmp_path / "broken") == outcome(tmp_path / "whole")

    files = {path.name: path for path in (tmp_path / "whole/checkpoints/step-00000008").iterdir()}
    assert files.keys() == {"state.json", "state.safetensors", "state-1.safetensors"}
    assert 0.9 < files["state.safetensors"].stat().st_size / files["state-1.safetensors"].stat().st_size < 1.1
    second = safetensors.safe_open(files["state-1.safetensors"], "pt").keys()
    assert [name for name in second if name.startswith("memory/real")] == [f"memory/real/{row}" for row in (3, 4, 5)]


@POSIX
@pytest.mark.parametrize(
    ("family", "options", "tolerance"),
    [
        ("llama", ["--optimizer", "muon"], 1e-3),
        ("modernbert", ["--lora", 2, "--recompute"], 1e-4),
        ("gpt2", ["--lora", 2, "--precision", "bf16"], 0.02),
    ],
)
def test_a_conversion_with_a_teacher_learns_the_same_when_it_is_sharded(
    tmp_path, corpus, cli, family, options, tolerance
):
    """Of three processes, some have no row with gaps, or no open-ended one."""
    language_model(tmp_path / "base", family)
    flags = ["--init", tmp_path / "base", "--steps", 3, "--batch-size", 4, "--dropout", 0, "--log-every", 1, *options]
    assert cli("pretrain", corpus, *flags, "--out", tmp_path / "one")[0] == 0
    assert ".py:" not in succeeded(launch(["pretrain", corpus, *flags, "--out", tmp_path / "three", "--shard"], 3))
    close(losses(tmp_path / "three"), losses(tmp_path / "one"), tolerance)
    same_models(tmp_path / "three", tmp_path / "one", 10 * tolerance)


@POSIX
def test_a_new_network_and_its_fine_tuning_learn_the_same_when_they_are_sharded(tmp_path, corpus, cli):
    (data := tmp_path / "a.csv").write_text("text,label\n" + "".join(f"{'a ' * i}b,{i % 2}\n" for i in range(30)))
    flags = ["--steps", 4, "--batch-size", 5, "--dropout", 0, "--log-every", 1, "--out"]
    jobs = {
        "pretrained": ["pretrain", corpus, "--layers", 2, "--width", 16, "--seq-len", 16, "--characters", *flags],
        "tuned": ["finetune", tmp_path / "pretrained", data, "--task", "classify", *flags],
    }
    for name, arguments in jobs.items():
        assert cli(*arguments, tmp_path / name)[0] == 0
        succeeded(launch([*arguments, tmp_path / f"{name}-sharded", "--shard"], 2))
        close(losses(tmp_path / f"{name}-sharded"), losses(tmp_path / name), 1e-4)
    assert json.loads((tmp_path / "tuned-sharded/permlm.json").read_text())["head"]["labels"] == ["0", "1"]


def test_one_process_says_that_it_cannot_shard_and_gives_a_model_that_answers(tmp_path, corpus, capsys):
    lm = permlm.pretrain(corpus, tmp_path / "run", init=REFERENCE / "tf-checkpoint", steps=1, seq_len=16, shard=True)
    assert "changes nothing" in capsys.readouterr().err
    assert lm.score("The cat") == permlm.load(tmp_path / "run").score("The cat")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--shard", "--precision", "fp16"], "fp16 cannot train with --shard"),
        (["--shard", "--compile"], "--shard does not go with --compile"),
        (["--shard-size", 2], "--shard-size needs --shard"),
        (["--shard", "--shard-size", 2], "must divide the number of processes, 1"),
        (["--layers", 900, "--width", 16384], "--shard under torchrun, over at least"),
    ],
)
def test_what_cannot_run_is_refused_and_leaves_nothing(tmp_path, corpus, cli, flags, cause):
    status, _, message = cli("pretrain", corpus, "--out", tmp_path / "run", "--characters", *flags)
    assert status == 2 and cause in message and not list(tmp_path.glob("run*"))


@pytest.mark.parametrize(("options", "n_bytes"), [({"optimizer": "adamw"}, 16), ({"optimizer": "muon"}, 12)])
def test_a_run_is_refused_only_if_its_state_cannot_fit(tmp_path, corpus, monkeypatch, options, n_bytes):
    options |= {"init": REFERENCE / "tf-checkpoint", "steps": 1, "seq_len": 16}
    needed = n_bytes * sum(map(torch.numel, permlm.load(options["init"]).network.parameters()))
    memory = psutil.virtual_memory()
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory._replace(total=needed - 1))
    with pytest.raises(permlm.TrainingError, match=r"at least 2 devices.*`lora`"):
        permlm.pretrain(corpus, tmp_path / "run", **options)
    permlm.pretrain(corpus, tmp_path / "adapters", lora=1, **options)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory._replace(total=needed))
    permlm.pretrain(corpus, tmp_path / "run", **options)


def test_a_stored_checkpoint_of_two_sharded_processes_resumes_in_one(tmp_path, cli):
    """`stored/checkpoint-v3` is this run, killed after its second step. expected.json has an unbroken run's losses."""
    stored = REFERENCE.parent / "stored"
    shutil.copytree(stored / "checkpoint-v3/run", tmp_path / "run")
    flags = ["--layers", 1, "--width", 16, "--characters", "--seq-len", 16, "--mem-len", 8, "--batch-size", 3]
    flags += ["--steps", 4, "--save-every", 2, "--log-every", 1, "--out", tmp_path / "run"]
    assert "from step 2" in cli("pretrain", stored / "v1/text.txt", *flags)[2]
    close(losses(tmp_path / "run"), json.loads((stored / "checkpoint-v3/expected.json").read_text()), 1e-3)
