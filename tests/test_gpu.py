"""What only a GPU can show."""

from dataclasses import replace

import pytest
import torch
from helpers import close, gradients, random_batch, random_network

import permlm
from permlm import Memory
from permlm.kernels import apply_kernels, remove_kernels
from permlm.training.updater import Updater

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")

OPTIONS = {"steps": 12, "batch_size": 6, "seq_len": 16, "vocab_size": 120, "log_every": 1, "device": "cuda"}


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
    remove_kernels(network)
    plain = [tensor.clone() for tensor in gradients(network, batch, memory)]
    apply_kernels(network.cuda())
    fused = gradients(network, batch.to("cuda"), memory and Memory(memory.states.cuda(), memory.real.cuda()))
    for pair in zip(plain, fused, strict=True):
        close(*pair, 5e-4)


def test_a_step_waits_for_the_gpu_only_to_check_its_loss_and_gradient(tmp_path, corpus, monkeypatch):
    waits, learn = [], Updater.update

    def watched(self, step, rate_factor):
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with pytest.warns(UserWarning, match="synchronizing") as caught:
                update = learn(self, step, rate_factor)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        waits.append(sum("called a synchronizing" in str(warning.message) for warning in caught))
        return update

    monkeypatch.setattr(Updater, "update", watched)
    permlm.pretrain(corpus, tmp_path / "run", **OPTIONS, recipe="paper", precision="bf16", micro_batch=3)
    assert set(waits[1:]) == {1}


@pytest.mark.parametrize("check", ["whole_networks", "dropout"])
def test_the_triton_attention_matches_the_plain_one(check):
    getattr(pytest.importorskip("triton_checks"), check)("cuda")


def test_compiled_training_passes_its_checks_and_follows_the_plain_one(tmp_path, corpus, capsys):
    options = OPTIONS | {"recipe": "paper", "dropout": 0, "precision": "fp32"}
    plain, fast = (permlm.pretrain(corpus, tmp_path / str(x), compile=x, **options) for x in (False, True))
    assert "did not pass" not in capsys.readouterr().err
    close(fast.evaluate(corpus)["loss"], plain.evaluate(corpus)["loss"], 1e-2)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_replayed_decoding_passes_its_checks_and_writes_the_same(run, capsys, precision):
    plain, fast = (permlm.load(run, device="cuda", precision=precision, compile=x) for x in (False, True))
    assert fast.generate("The cat", 16, min_tokens=16)[:12] == plain.generate("The cat", 16, min_tokens=16)[:12]
    assert "did not pass" not in capsys.readouterr().err
