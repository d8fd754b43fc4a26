"""The paths for GPUs, as far as a CPU can show them: Triton's interpreter and compiler, and a stand-in for graphs."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import QUICK, close, letters, random_model, random_network, with_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import permlm
from permlm.api import LanguageModel
from permlm.kernels import attention as kernels
from permlm.kernels.cuda import attention, graphs
from permlm.training import loop, run, updater


@pytest.mark.parametrize(
    "arguments", ["cpu whole_networks dropout under_compile", "80 ahead_of_time", "90 ahead_of_time"]
)
def test_the_triton_attention_matches_the_plain_one_and_compiles(tmp_path, arguments):
    pytest.importorskip("triton")
    settings = {"TRITON_INTERPRET": str(int("cpu" in arguments)), "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, Path(__file__).with_name("triton_checks.py"), *arguments.split()]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-3000:]


class Recording(TorchDispatchMode):
    """As a CUDA graph does, it notes each kernel with its tensors, and refuses to read a value."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags) or (
            func is torch.ops.aten.index.Tensor and all(x is None or x.dtype != torch.bool for x in args[1])
        ), f"{func} waits for the device"
        self.calls.append((func, args, kwargs or {}, result := func(*args, **kwargs or {})))
        return result

    def replay(self, outputs):
        made = {}

        def latest(x):
            return made.get(id(x), x) if isinstance(x, torch.Tensor) else x

        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for func, args, kwargs, result in self.calls:
                again = func(*tree_map(latest, args), **tree_map(latest, kwargs))
                made |= {id(old): new for old, new in zip(tree_leaves(result), tree_leaves(again), strict=True)}
            for output in outputs:
                output.copy_(latest(output))


@pytest.fixture
def replays(monkeypatch):
    """Graphs are recorded on the CPU, with the kernels that a GPU would run. It lists the replays."""
    done = []

    def record(step, inputs):
        with Recording() as recording:
            outputs = [x.clone() for x in step(*inputs)]
        return graphs.Graph(lambda: done.append(recording.replay(outputs)), inputs, outputs)

    monkeypatch.setattr(graphs, "record", record)
    monkeypatch.setattr(graphs, "can_record", lambda _: True)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr(attention, "_in_triton", lambda: kernels.fused)
    monkeypatch.setattr(torch, "compile", lambda forward: forward)
    return done


@pytest.mark.parametrize(
    ("objective", "changes"),
    [
        ("plm", {"mem_len": 8}),
        ("clm", {"family": "llama", "n_key_heads": 1}),
        ("plm", {"family": "gpt2", "query_start": "left"}),
        ("plm", {"family": "modernbert", "placeholders": True, "local_layers": (1,), "local_window": 3}),
    ],
)
def test_replayed_decoding_writes_what_the_plain_one_does(replays, capsys, objective, changes):
    model, prompts = random_model(objective, **changes), [letters(140 if "mem_len" in changes else 9), "ab"]

    def answers(lm):
        return lm.generate(prompts, 14, seed=0), lm.fill("ab<mask:13>" + "c" * model.objective.sees_right, 3, beam=7)

    texts, fillings = answers(LanguageModel(model))
    again, found = answers(LanguageModel(model.compile()))
    assert len(replays) > 12 and "did not pass" not in capsys.readouterr().err
    assert again == texts and [x.text for x in found] == [x.text for x in fillings]
    close([x.log_prob for x in found], [x.log_prob for x in fillings], 1e-4)


@pytest.mark.parametrize("options", [{"recipe": "paper", "micro_batch": 3}, {"precision": "fp16"}])
def test_replayed_training_ends_with_the_weights_of_the_plain_one(replays, monkeypatch, tmp_path, corpus, options):
    options |= QUICK | {"steps": 4, "optimizer": "adamw"}
    plain, fast = (permlm.pretrain(corpus, tmp_path / str(x), compile=x, **options) for x in (False, True))
    assert len(replays) >= 5
    for pair in zip(fast.network.parameters(), plain.network.parameters(), strict=True):
        close(*(x.detach() for x in pair), 1e-5)


def test_a_graph_that_fails_or_differs_steps_aside_with_a_notice(replays, capsys):
    counter = iter(range(1, 9))
    for step, cause in [(lambda x: [x * int(x[0])], "waits for the device"), (lambda x: [x * next(counter)], "differ")]:
        replayed = graphs.Replayed("a step", step)
        assert replayed(torch.full([2], 3.0))[0].tolist() == [9, 9]
        assert cause in capsys.readouterr().err and not replayed.is_sound


def test_a_wrong_attention_steps_aside_with_a_notice(replays, monkeypatch, capsys):
    def without_distances(self, query, seen, layout):
        return kernels.fused(self, query, type(seen)(seen.distance_key * 0.5, seen.key, seen.value), layout)

    monkeypatch.setattr(attention, "_in_triton", lambda: without_distances)
    assert attention.checked_attention(with_kernel(random_network(), "plain"), torch.float32) is kernels.fused
    assert "The Triton attention did not pass its check here (its results differ)" in capsys.readouterr().err


def test_a_new_run_takes_the_devices_precision_and_a_stopped_one_keeps_its_own(monkeypatch, tmp_path, corpus):
    used = []
    monkeypatch.setattr(loop, "Updater", lambda job, *how: used.append(job.model.dtype) or updater.Updater(job, *how))
    permlm.pretrain(corpus, tmp_path / "earlier", **QUICK)
    monkeypatch.setattr(run, "training_precision", lambda _: "bf16")
    for name, options in [("earlier", {}), ("new", {}), ("new", {"precision": "fp16"}), ("new", {})]:
        permlm.pretrain(corpus, tmp_path / name, **QUICK | options)
    assert used == [torch.float32, torch.float32, torch.bfloat16, torch.float16, torch.float16]
    assert "precision" not in json.loads((tmp_path / "earlier/run.json").read_text())
