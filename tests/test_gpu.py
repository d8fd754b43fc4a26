"""What only a GPU can show. Where there is one, the rest of the suite runs on it too."""

from dataclasses import replace

import pytest
import torch
from helpers import close, json_rows, random_network
from test_network import gradients, random_batch

import permlm
from permlm import Memory
from permlm.training import replay
from permlm.training.learner import Learner

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")

OPTIONS = {"steps": 12, "batch_size": 6, "seq_len": 16, "vocab_size": 120, "log_every": 1, "device": "cuda"}


def losses(run):
    return [row["loss"] for row in json_rows((run / "metrics.jsonl").read_text())]


def test_a_gpu_gives_the_numbers_of_the_cpu(run):
    cpu, gpu, text = permlm.load(run, device="cpu"), permlm.load(run, device="cuda"), "The cat drinks milk. " * 50
    close(gpu.score(text, "backward").log_prob, cpu.score(text, "backward").log_prob, 1e-2)
    close(gpu.embed(text), cpu.embed(text), 1e-4)
    assert gpu.fill("The <mask:2> milk.")[0].text == cpu.fill("The <mask:2> milk.")[0].text


@pytest.mark.parametrize("changes", [{}, {"clamp_len": 3}, {"positions": "absolute"}])
def test_fused_attention_matches_the_plain_one_on_a_cpu_with_gradients(changes):
    network, batch, memory = random_network(head_width=16, **changes), random_batch(0, n_targets=11), None
    if network.config.relative:
        batch = replace(batch, backwards=torch.tensor([False, False, True]))
        memory = Memory(torch.randn(2, 3, 5, 16), torch.arange(5) >= torch.tensor([[0], [5], [2]]))
    network.kernel = "plain"
    plain = [tensor.clone() for tensor in gradients(network, batch, memory)]
    network.cuda().kernel = None
    fused = gradients(network, batch.to("cuda"), memory and Memory(memory.states.cuda(), memory.real.cuda()))
    for pair in zip(plain, fused, strict=True):
        close(*pair, 5e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"recipe": "paper", "micro_batch": 4},
        {"recipe": "paper", "precision": "fp16"},
        {"objective": "mlm", "positions": "absolute", "precision": "bf16"},
        {"objective": "clm", "mem_len": 8},
    ],
)
def test_replayed_passes_give_the_curve_of_plain_ones(tmp_path, corpus, monkeypatch, options):
    replays, original = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(original(graph)))
    permlm.pretrain(corpus, tmp_path / "replayed", **OPTIONS | options)
    assert (n_replays := len(replays)) >= 5
    monkeypatch.setattr(replay, "_MOST_GRAPHS", 0)
    permlm.pretrain(corpus, tmp_path / "plain", **OPTIONS | options)
    assert len(replays) == n_replays
    close(losses(tmp_path / "replayed"), losses(tmp_path / "plain"), 2e-2 if "precision" in options else 1e-3)


def test_a_step_waits_for_the_gpu_only_to_check_its_loss_and_gradient(tmp_path, corpus, monkeypatch):
    waits, learn = [], Learner.learn

    def watched(self, step, rate_factor):
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with pytest.warns(UserWarning, match="synchronizing") as caught:
                update = learn(self, step, rate_factor)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        waits.append(sum("called a synchronizing" in str(warning.message) for warning in caught))
        return update

    monkeypatch.setattr(replay, "_MOST_GRAPHS", 0)
    monkeypatch.setattr(Learner, "learn", watched)
    permlm.pretrain(corpus, tmp_path / "run", **OPTIONS, recipe="paper", precision="bf16", micro_batch=3)
    assert set(waits[1:]) == {1}
