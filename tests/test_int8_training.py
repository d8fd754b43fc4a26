"""Adapters that are trained over frozen weights in int8."""

from pathlib import Path

import pytest
import torch
from checkpoints import TEXT, language_model
from helpers import close, random_batch, random_model, same_weights
from torch import nn

import permlm
from permlm.engine.modes import training
from permlm.kernels import apply_kernels, remove_kernels
from permlm.kernels.cpu.linear import linear
from permlm.kernels.cpu.native import library
from permlm.kernels.precision import answering_in
from permlm.kernels.wrappers import wrapped_layers
from permlm.model.adapters import AdaptedLinear, add_adapters, is_adapter

LABELS = Path(__file__).parent / "stored/v1/labels.csv"


@pytest.fixture(params=["compiled", "plain"], autouse=True)
def products(request, monkeypatch):
    if request.param == "plain":
        monkeypatch.setattr(library, "LIBRARY", None)


def test_only_the_two_products_with_the_frozen_matrix_are_rounded():
    torch.manual_seed(0)
    apply_kernels(layer := AdaptedLinear(nn.Linear(100, 70).requires_grad_(False), 3))
    up, down = layer.lora_up.weight, layer.lora_down.weight
    nn.init.normal_(up)
    x, grad = torch.randn(2, 5, 100, requires_grad=True), torch.randn(2, 5, 70)
    with answering_in(torch.int8):
        result = layer(x)
    result.backward(grad)
    with torch.no_grad(), answering_in(torch.int8):
        assert (linear(x, layer.weight, None) - x @ layer.weight.T).abs().max() > 1e-3
        close(result, linear(x, layer.weight, layer.bias) + x @ down.T @ up.T)
        close(x.grad, linear(grad, layer.weight.T.contiguous(), None) + grad @ up @ down)
        close(up.grad, torch.einsum("bto,btr->or", grad, x @ down.T))
        close(down.grad, torch.einsum("btr,bti->ri", grad @ up, x))


@pytest.mark.parametrize("family", ["xlnet", "bert", "modernbert"])
def test_gradients_are_near_float32s_and_recomputing_does_not_change_them(family):
    model = random_model("plm", "abcdefghijkl", family=family)
    network, batch = model.network.train(), random_batch(0)
    add_adapters(network, 2)
    for name, weight in network.named_parameters():
        weight.requires_grad_(is_adapter(name))
        if is_adapter(name):
            nn.init.normal_(weight, std=0.1)
    model.place(torch.device("cpu"), "int8")

    def gradient(recompute=False):
        network.zero_grad()
        torch.manual_seed(0)
        with wrapped_layers(network, model.dtype, compile=False, recompute=recompute):
            with training(model):
                loss = network(batch).query.sin().sum()
            loss.backward()
        return torch.cat([weight.grad.flatten() for weight in network.parameters() if weight.grad is not None])

    assert torch.equal(gradient(), gradient(recompute=True))
    network.eval()
    rounded = gradient()
    remove_kernels(network)
    assert 1e-3 < (rounded - gradient()).norm() / rounded.norm() < 0.15


def test_fine_tuning_learns_nearly_the_same_and_resumes_in_int8(tmp_path):
    language_model(base := tmp_path / "base", "bert")
    options = {"lora": 2, "steps": 4, "save_every": 2, "lr": 0.01, "dropout": 0}
    exact = permlm.finetune(base, LABELS, "classify", tmp_path / "exact", **options)
    permlm.finetune(base, LABELS, "classify", run := tmp_path / "run", precision="int8", **options)
    lm, start = permlm.load(run), permlm.load(base).embed(TEXT)
    ours, theirs = (torch.as_tensor(x.embed(TEXT) - start).flatten() for x in (lm, exact))
    assert torch.cosine_similarity(ours, theirs, dim=0) > 0.9 and not same_weights(lm, exact)
    (run / "checkpoints/step-00000004").rename(tmp_path / "aside")
    assert same_weights(permlm.finetune(base, LABELS, "classify", run, **options), lm)


def test_it_needs_adapters_from_a_flag_or_the_settings_file_and_is_refused_before_anything_is_written(
    tmp_path, corpus, cli
):
    (settings := tmp_path / "settings.toml").write_text("lora = 2")
    command = "pretrain", corpus, "--out", tmp_path / "run", "--precision", "int8", "--steps", 1
    for flags, cause in [((), "without --lora"), (("--config", settings, "--compile"), "with --compile")]:
        status, _, message = cli(*command, *flags)
        assert status == 2 and f"int8 cannot train {cause}" in message and not (tmp_path / "run").exists()
    assert cli(*command, "--config", settings)[0] == 0
    status, _, message = cli(*command[:4], "--steps", 2, "--lora", 2, "--compile")
    assert status == 2 and "stopped in int8" in message
