"""Training, storing and reopening low-rank adapters."""

import json
import runpy
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from checkpoints import TEXT, language_model
from helpers import close, from_hub, same_weights
from torch import nn

import permlm
from permlm.formats import loading

OPTIONS = {"lora": 2, "steps": 4, "batch_size": 5, "lr": 0.02, "save_every": 2}
LABELS = Path(__file__).parent / "stored/v1/labels.csv"


@pytest.fixture
def base(tmp_path):
    language_model(tmp_path / "base", "modernbert")
    return tmp_path / "base"


def stored(folder):
    return safetensors.torch.load_file(folder / "adapter.safetensors", backend="pread")


@pytest.mark.parametrize("precision", ["fp32", "bf16", "int8"])
@pytest.mark.parametrize("family", ["modernbert", "gpt2", "xlnet"])
def test_only_what_was_trained_is_stored_and_it_is_merged_and_resumes_bit_for_bit(tmp_path, corpus, family, precision):
    language_model(base := tmp_path / "base", family)
    options = OPTIONS | {"init": base, "precision": precision, "seq_len": 24}
    lm, original = permlm.pretrain(corpus, run := tmp_path / "run", **options), permlm.load(base)._model.weights()
    trained, weights = stored(run), lm._model.weights()
    assert not (run / "model.safetensors").exists() and not trained.keys() & original.keys()
    for name, weight in original.items():
        owner = name.removesuffix("weight")
        update = (
            trained[f"{owner}lora_up.weight"] @ trained[f"{owner}lora_down.weight"]
            if f"{owner}lora_up.weight" in trained
            else 0
        )
        close(weights[name], weight + update, 1e-6)
        assert torch.equal(weights[name], weight) != (
            name.startswith("network.layers.") and weight.ndim == 2 and name.endswith(".weight")
        )
    assert all(type(x) is nn.Linear for x in lm.network.modules() if isinstance(x, nn.Linear))
    shutil.rmtree(run / "checkpoints" / "step-00000004")
    assert same_weights(permlm.pretrain(corpus, run, **options), lm)


def test_the_merged_model_computes_what_was_trained_and_saves_and_exports_whole(tmp_path, base, corpus):
    lm = permlm.pretrain(
        corpus, tmp_path / "run", init=base, valid=shutil.copy(corpus, tmp_path), add_tokens="crêpes", **OPTIONS
    )
    logged = json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[-1])["valid_loss"]
    close(lm.evaluate(corpus)["loss"], logged, 1e-4)
    assert "network.embeddings.tokens.weight" in stored(tmp_path / "run")
    lm.save(tmp_path / "saved")
    lm.export(tmp_path / "exported", "transformers")
    shutil.rmtree(base)
    assert all(same_weights(permlm.load(tmp_path / name), lm) for name in ("saved", "exported"))


def test_adapters_are_reopened_over_their_own_base(tmp_path, base, corpus):
    first = permlm.pretrain(corpus, tmp_path / "first", init=base, **OPTIONS)
    second = permlm.pretrain(corpus, tmp_path / "second", init=tmp_path / "first", **OPTIONS | {"lr": 1e-9})
    close(second.score(TEXT).log_prob, first.score(TEXT).log_prob, 1e-4)
    tuned = permlm.finetune(tmp_path / "first", LABELS, "classify", tmp_path / "tuned", **OPTIONS | {"lr": 1e-9})
    close(tuned.embed(TEXT), first.embed(TEXT), 1e-5)
    assert "task.output.weight" in stored(tmp_path / "tuned")
    with pytest.raises(permlm.SettingsError, match="give `lora=2`"):
        permlm.pretrain(corpus, tmp_path / "third", init=tmp_path / "first", **OPTIONS | {"lora": 3})
    shutil.rmtree(tmp_path / "first")
    assert permlm.load(tmp_path / "tuned").predict(TEXT) == tuned.predict(TEXT)


def test_a_base_without_a_name_is_saved_whole(tmp_path):
    lm = permlm.finetune(None, LABELS, "classify", tmp_path / "run", size="tiny", **OPTIONS)
    assert [path.name for path in (tmp_path / "run").glob("*.safetensors")] == ["model.safetensors"]
    shutil.rmtree(tmp_path / "run/checkpoints/step-00000004")
    assert same_weights(permlm.finetune(None, LABELS, "classify", tmp_path / "run", size="tiny", **OPTIONS), lm)


def test_a_moved_base_is_found_beside_its_adapter_and_a_changed_or_missing_one_is_named(tmp_path, base):
    lm = permlm.finetune(base, LABELS, "classify", tmp_path / "run", **OPTIONS)
    (moved := tmp_path / "moved").mkdir()
    for name in ("base", "run"):
        (tmp_path / name).rename(moved / name)
    assert same_weights(permlm.load(moved / "run"), lm)
    description = json.loads((moved / "run/permlm.json").read_text())
    for name in ("C:\\Users\\ada\\base", "/home/ada/base"):  # trained on another system
        description["base"]["name"] = name
        (moved / "run/permlm.json").write_text(json.dumps(description))
        assert same_weights(permlm.load(moved / "run"), lm)
    language_model(moved / "base", "modernbert", mlp_bias=True)
    with pytest.raises(permlm.FormatError, match="checksum differs"):
        permlm.load(moved / "run")
    shutil.rmtree(moved / "base")
    with pytest.raises(permlm.FormatError, match="base, which does not exist"):
        permlm.load(moved / "run")


@pytest.mark.parametrize("name", ["english", "chinese"])
def test_a_ready_model_is_small_and_says_what_to_fetch_without_a_network(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    folder = loading._READY / name
    assert sum(path.stat().st_size for path in folder.iterdir()) <= 10_000_000
    assert {weight.dtype for weight in stored(folder).values()} == {torch.float16}
    # A user's run takes its window from its --init model, and resumes only with the same one.
    assert json.loads((folder / "permlm.json").read_text())["pretraining"]["seq_len"] == 128
    with pytest.raises(
        permlm.HubError, match=f"model.safetensors from https://huggingface.co/.*put them in .*{tmp_path.name}"
    ):
        permlm.load(name)
    shutil.copytree(Path(__file__).parent / "stored/v1/model", name)  # a local path of that name wins
    assert permlm.load(name).network.config.width == 4


@pytest.mark.parametrize(
    ("name", "gap", "filling", "right", "wrong"),
    [
        ("english", "She flew to <mask:2> City.", "New York", "The cats drink milk.", "The cats drinks milk."),
        ("chinese", "中国的首都是<mask:2>。", "北京", "他喜欢看书。", "他喜看欢书。"),
    ],
)
def test_a_ready_model_fills_and_scores(name, gap, filling, right, wrong):
    lm = from_hub(name)
    assert lm.fill(gap)[0].fills == [filling] and lm.score(right).log_prob > lm.score(wrong).log_prob


@pytest.mark.parametrize("name", ["english", "chinese"])
def test_the_recipe_packs_the_model_that_it_trained(tmp_path, monkeypatch, corpus, base, name):
    recipe = runpy.run_path(str(Path(__file__).parent.parent / "recipes/ready_model.py"))
    recipe["MODELS"][name] |= {"init": base, "seq_len": 24}
    if "teacher" in recipe["MODELS"][name]:
        language_model(teacher := tmp_path / "teacher", "gpt2")
        recipe["MODELS"][name]["teacher"] = teacher
    monkeypatch.setitem(recipe["main"].__globals__, "PACKAGE", tmp_path / "ready")
    monkeypatch.setattr("sys.argv", ["", name, str(corpus), "--steps", "2", "--out", str(tmp_path / "run")])
    recipe["main"]()
    packed, trained, untrained = (permlm.load(path) for path in (tmp_path / "ready" / name, tmp_path / "run", base))
    close(packed.embed(TEXT), trained.embed(TEXT), 1e-3)
    assert abs(packed.embed(TEXT) - untrained.embed(TEXT)).max() > 1e-3
