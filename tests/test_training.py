"""The training loop when things change or go wrong."""

import errno
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from helpers import REFERENCE, close, json_rows, prose, same_weights, with_kernel

import permlm
from permlm import PermlmError
from permlm.engine.model import Model
from permlm.kernels.overrides import Override
from permlm.pretraining.pretraining_job import PretrainingJob
from permlm.text import store
from permlm.training.muon import Muon
from permlm.training.updater import Updater
from permlm.training.world import training_device

OPTIONS = {"init": REFERENCE / "tf-checkpoint", "steps": 6, "batch_size": 4, "seq_len": 16, "mem_len": 8}
OPTIONS |= {"save_every": 2, "log_every": 1}


@pytest.fixture(scope="module")
def whole(tmp_path_factory, corpus):
    permlm.pretrain(corpus, folder := tmp_path_factory.mktemp("whole") / "run", **OPTIONS)
    return folder


@pytest.fixture
def copy(tmp_path, whole):
    return shutil.copytree(whole, tmp_path / "run")


def rows_of(run):
    return json_rows((run / "metrics.jsonl").read_text())


def checkpoints(run):
    return sorted(path.name for path in (run / "checkpoints").iterdir())


def test_a_finished_run_says_so_and_can_be_extended(copy, whole, corpus, capsys):
    assert same_weights(permlm.pretrain(corpus, copy, **OPTIONS), permlm.load(whole))
    assert "is finished" in capsys.readouterr().err and rows_of(copy) == rows_of(whole)
    permlm.pretrain(corpus, copy, **OPTIONS | {"steps": 9, "micro_batch": 1})
    assert [row["step"] for row in rows_of(copy)] == list(range(1, 10))
    assert checkpoints(copy) == ["step-00000008", "step-00000009"]


def test_a_timed_run_resumes_with_the_time_it_has_left(copy, corpus, monkeypatch):
    from permlm.training import loop

    now, learn, spent = [0.0], Updater.update, rows_of(copy)[-1]["seconds"]
    monkeypatch.setattr(loop.time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(Updater, "update", lambda *arguments: (now.append(now.pop() + 1), learn(*arguments))[1])
    permlm.pretrain(corpus, copy, **OPTIONS | {"steps": None, "minutes": (spent + 2.5) / 60})
    assert rows_of(copy)[-1]["step"] == 9


@pytest.mark.parametrize("file", ["state.safetensors", "state.json"])
def test_a_corrupt_newest_checkpoint_is_reported_and_the_one_before_is_used(copy, whole, corpus, capsys, file):
    path = copy / "checkpoints" / "step-00000006" / file
    data = path.read_bytes()
    path.write_bytes(data.replace(b'"step": 6', b'"step": 5') if file == "state.json" else data[:-9] + b"corrupted")
    assert same_weights(permlm.pretrain(corpus, copy, **OPTIONS), permlm.load(whole))
    assert "step-00000006 is corrupt" in capsys.readouterr().err and len(rows_of(copy)) == 6


def test_a_run_without_a_sound_checkpoint_does_not_overwrite_its_model(copy, whole, corpus):
    for path in copy.glob("checkpoints/*/state.safetensors"):
        path.unlink()
    with pytest.raises(PermlmError, match="every checkpoint"):
        permlm.pretrain(corpus, copy, **OPTIONS)
    shutil.rmtree(copy / "checkpoints")
    with pytest.raises(PermlmError, match="no checkpoint"):
        permlm.pretrain(corpus, copy, **OPTIONS)
    assert same_weights(permlm.load(copy), permlm.load(whole))


@pytest.mark.parametrize(
    ("change", "message"),
    [({"lr": 0.5}, "`lr` was"), ({"batch_size": 2}, "`batch_size` was 4, and is now 2"), ({"seed": 1}, "`seed`"),
     ({"mem_len": 0}, "`mem_len`"), ({"dropout": 0.3}, "`dropout`"), ({"add_tokens": "zebra"}, "tokenizer has changed"),
     ({"documents": "line"}, "data has changed"), ({"valid": __file__}, "held-out data has changed")],
)  # fmt: skip
def test_changed_settings_are_refused_by_name(copy, whole, corpus, change, message):
    with pytest.raises(PermlmError, match=message):
        permlm.pretrain(corpus, copy, **OPTIONS | {"steps": 9} | change)
    assert rows_of(copy) == rows_of(whole) and checkpoints(copy) == checkpoints(whole)


def test_moved_text_is_accepted_and_changed_text_is_refused(tmp_path, copy, corpus):
    permlm.pretrain(shutil.copy(corpus, tmp_path / "moved.txt"), copy, **OPTIONS)
    (tmp_path / "moved.txt").write_text(prose(120, seed=1), encoding="utf-8")
    with pytest.raises(PermlmError, match="data has changed"):
        permlm.pretrain(tmp_path / "moved.txt", copy, **OPTIONS)


def test_a_full_disk_is_a_clear_error_and_leaves_the_last_checkpoint_whole(copy, whole, corpus, monkeypatch):
    def write_half(path, tensors):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(PermlmError, match="No space left on device"):
        patch.setattr("permlm.training.state_files.write_tensors", write_half)
        permlm.pretrain(corpus, copy, **OPTIONS | {"steps": 9})
    assert checkpoints(copy) == checkpoints(whole)
    assert same_weights(permlm.pretrain(corpus, copy, **OPTIONS), permlm.load(whole))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda loss: loss * torch.nan, "the loss is not finite at step 7"),
        (lambda loss: loss + (loss * 0).sqrt(), "the gradient is not finite at step 7"),
        (lambda loss: torch.empty(2**60, dtype=torch.uint8), "out of memory.*`micro_batch`"),
    ],
)
def test_a_step_that_fails_stops_before_its_update(copy, whole, corpus, monkeypatch, spoil, message):
    forward = PretrainingJob.forward
    monkeypatch.setattr(PretrainingJob, "forward", lambda *arguments: (spoil(forward(*arguments)[0]), None))
    with pytest.raises(PermlmError, match=message):
        permlm.pretrain(corpus, copy, **OPTIONS | {"steps": 9, "save_every": 1})
    assert checkpoints(copy) == checkpoints(whole) and same_weights(permlm.load(copy), permlm.load(whole))


def test_a_last_step_that_ruins_the_weights_is_not_saved(tmp_path, corpus):
    with pytest.raises(PermlmError, match="not finite"):
        permlm.pretrain(corpus, tmp_path / "run", **OPTIONS | {"steps": 1, "lr": 1e30})
    assert not (tmp_path / "run" / "permlm.json").exists()


def test_an_interrupted_preparation_leaves_no_store_and_starts_again(tmp_path, whole, corpus, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(store, "write_json", interrupt)
        permlm.pretrain(corpus, tmp_path / "run", **OPTIONS)
    assert not (tmp_path / "run.tokens" / "data").exists()
    assert same_weights(permlm.pretrain(corpus, tmp_path / "run", **OPTIONS), permlm.load(whole))


def test_batches_made_ahead_are_the_same_batches(tmp_path, whole, corpus, monkeypatch):
    set_up = Updater.__init__
    monkeypatch.setattr(
        Updater, "__init__", lambda x, *more: set_up(x, *more) or setattr(x, "prefetcher", ThreadPoolExecutor(1))
    )
    assert same_weights(permlm.pretrain(corpus, tmp_path / "run", **OPTIONS), permlm.load(whole))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]
)
def test_half_precision_follows_the_float32_curve_and_resumes(tmp_path, corpus, device, precision):
    options = OPTIONS | {"dropout": 0, "recipe": "paper"}
    permlm.pretrain(corpus, tmp_path / "full", **options, device="cpu")
    permlm.pretrain(corpus, tmp_path / "half", **options, device=device, precision=precision)
    close(*([row["loss"] for row in rows_of(tmp_path / name)] for name in ("full", "half")), 0.15)
    lm = permlm.pretrain(corpus, tmp_path / "half", **options | {"steps": 7}, device=device, precision=precision)
    assert lm.fill("the <mask:2>") and lm.generate("the", 3) and lm.score("the cat " * 99).log_prob < 0


def test_a_run_that_stored_its_precision_as_bfloat16_resumes_in_it(copy, tmp_path, corpus):
    longer, path = OPTIONS | {"steps": 7}, copy / "run.json"
    wanted = permlm.pretrain(corpus, shutil.copytree(copy, tmp_path / "named"), **longer, precision="bf16")
    in_float32 = permlm.pretrain(corpus, shutil.copytree(copy, tmp_path / "plain"), **longer)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"precision": "bfloat16"}))
    assert same_weights(permlm.pretrain(corpus, copy, **longer), wanted) and not same_weights(wanted, in_float32)


def test_compiled_layers_give_the_same_curve_and_tensorboard_gets_it(tmp_path, corpus, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    # Traced as usual, but run without a C++ compiler.
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager", fullgraph=True))
    options = OPTIONS | {"dropout": 0, "steps": 2}
    permlm.pretrain(corpus, tmp_path / "plain", **options)
    lm = permlm.pretrain(corpus, tmp_path / "compiled", **options, compile=True, recompute=True, tensorboard=True)
    assert all(type(layer.forward) is Override for layer in lm.network.layers)  # both are gone
    logged = EventAccumulator(str(tmp_path / "compiled" / "tensorboard")).Reload().Scalars("loss")
    close([event.value for event in logged], [row["loss"] for row in rows_of(tmp_path / "plain")], 1e-4)


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon")
@pytest.mark.parametrize("shape", [(8, 20), (20, 8)])
def test_muon_takes_the_steps_of_pytorchs_own(shape):
    torch.manual_seed(0)
    ours, theirs = (torch.nn.Parameter(torch.ones(shape)) for _ in range(2))
    optimizers = (
        Muon([{"params": [ours], "lr": 0.1, "weight_decay": 0.1}]),
        torch.optim.Muon([theirs], lr=0.1, weight_decay=0.1, momentum=0.9),
    )
    for _ in range(3):
        ours.grad = torch.randn(shape)
        theirs.grad = ours.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    close(ours, theirs, 0.01)  # theirs is in bfloat16


def test_a_stopped_run_resumes_bit_for_bit_on_two_threads_under_every_kernel(tmp_path, corpus, kernel, monkeypatch):
    place, options = Model.place, OPTIONS | {"recipe": "paper"}
    monkeypatch.setattr(
        Model, "place", lambda model, *how, **more: with_kernel(place(model, *how, **more).network, kernel) and model
    )
    torch.set_num_threads(2)
    try:
        whole = permlm.pretrain(corpus, tmp_path / "run", **options)
        shutil.rmtree(tmp_path / "run" / "checkpoints" / "step-00000006")
        assert same_weights(permlm.pretrain(corpus, tmp_path / "run", **options), whole)
    finally:
        torch.set_num_threads(1)


def test_a_checkpoint_of_a_later_release_is_refused_and_not_set_aside(copy, whole, corpus):
    path = copy / "checkpoints" / "step-00000006" / "state.json"
    path.write_text(path.read_text().replace('"format_version": 3', '"format_version": 99'))
    with pytest.raises(permlm.NewerFormatError):
        permlm.pretrain(corpus, copy, **OPTIONS)
    assert checkpoints(copy) == checkpoints(whole)


def test_several_processes_do_not_train_on_mps(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr("permlm.engine.devices.best_device", lambda: "mps")
    assert training_device(None).type == "mps"
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert training_device(None).type == "cpu"
    with pytest.raises(permlm.UnsupportedError, match="without torchrun"):
        training_device("mps")


def test_gradients_are_clipped_on_a_device_without_foreach_kernels(tmp_path, corpus, monkeypatch):
    monkeypatch.setattr("torch.nn.utils.clip_grad._has_foreach_support", lambda *_: False)
    monkeypatch.setattr("torch.nn.utils.clip_grad._device_has_foreach_support", lambda *_: False)
    permlm.pretrain(corpus, tmp_path / "run", **OPTIONS)
    assert rows_of(tmp_path / "run")[-1]["step"] == 6
