"""PEFT's LoRA adapters, in both directions, against peft."""

import json

import peft
import pytest
import torch
import transformers as hf
from checkpoints import TEXT, language_model
from helpers import close, prose

import permlm

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")
ROWS = [{"text": line, "label": "abc"[number % 3]} for number, line in enumerate(prose(3).split(". "))]


def their_adapter(folder, family, kind=hf.AutoModel, **settings):
    _, tokenizer = language_model(folder / "base", family)
    base = kind.from_pretrained(folder / "base", num_labels=3, pad_token_id=1)
    config = peft.LoraConfig(**{"r": 3, "lora_alpha": 5, "target_modules": "all-linear"} | settings)
    model = peft.get_peft_model(base, config).eval()
    for weight in model.parameters():
        weight.data += 0.2 * weight.requires_grad * torch.randn_like(weight)
    model.save_pretrained(folder / "adapter")
    return model, tokenizer


def states(model, ids):
    return model(input_ids=torch.tensor([ids]), output_hidden_states=True).hidden_states[-1][0].detach()


@pytest.mark.parametrize(
    ("family", "kind", "settings"),
    [
        ("llama", hf.AutoModelForCausalLM, {"task_type": "CAUSAL_LM", "use_rslora": True}),
        ("gpt2", hf.AutoModelForCausalLM, {"rank_pattern": {"c_attn": 2}}),
        ("qwen2", hf.AutoModel, {"bias": "all", "target_modules": ["q_proj"]}),
        ("modernbert", hf.AutoModel, {}),
        ("bert", hf.AutoModelForMaskedLM, {"target_modules": ["query", "value"], "modules_to_save": ["LayerNorm"]}),
    ],
)
def test_their_adapters_open_and_ours_can_be_trained_over_them(tmp_path, corpus, family, kind, settings):
    model, _ = their_adapter(tmp_path, family, kind, **settings)
    lm = permlm.load(tmp_path / "adapter")
    ids = lm.tokenizer.pack(lm.tokenizer.encode(TEXT)).ids
    close(lm.hidden_states(ids), states(model, ids), 1e-3)
    assert not torch.allclose(lm.hidden_states(ids), permlm.load(tmp_path / "base").hidden_states(ids), atol=0.01)
    tuned = permlm.finetune(tmp_path / "adapter", ROWS, "classify", tmp_path / "run", lora=1, epochs=1)
    assert permlm.load(tmp_path / "run").predict(TEXT)["label"] == tuned.predict(TEXT)["label"]


def probabilities(model, lm):
    ids = lm.tokenizer.pack(lm.tokenizer.encode(TEXT)).ids
    return model(input_ids=torch.tensor([ids])).logits[0].softmax(0).detach()


@pytest.mark.parametrize("family", ["llama", "roberta", "modernbert"])
def test_their_classifier_predicts(tmp_path, family):
    model, _ = their_adapter(tmp_path, family, hf.AutoModelForSequenceClassification, task_type="SEQ_CLS")
    expected, found = probabilities(model, lm := permlm.load(tmp_path / "adapter")), lm.predict(TEXT)
    assert found["label"] == f"LABEL_{expected.argmax()}"
    close(found["probability"], expected.max(), 1e-4)


@pytest.mark.parametrize(
    ("settings", "named"),
    [({"use_dora": True}, "use_dora"), ({"init_lora_weights": "pissa"}, "pissa"), ({"peft_type": "IA3"}, "IA3")],
)
def test_other_kinds_and_a_missing_base_are_refused_by_name(tmp_path, settings, named):
    their_adapter(tmp_path, "llama")
    (tmp_path / "base").rename(tmp_path / "elsewhere")
    with pytest.raises(permlm.FormatError, match=r"PEFT adapter over .*base does not exist"):
        permlm.load(tmp_path / "adapter")
    path = tmp_path / "adapter" / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    with pytest.raises(permlm.UnsupportedError, match=named):
        permlm.load(tmp_path / "adapter")


@pytest.mark.parametrize("family", ["llama", "gpt2", "bert", "distilbert", "modernbert"])
def test_our_classifiers_adapters_go_to_peft_and_come_back(tmp_path, family):
    language_model(tmp_path / "base", family, **({"classifier_pooling": "mean"} if family == "modernbert" else {}))
    permlm.finetune(tmp_path / "base", ROWS, "classify", tmp_path / "run", lora=2, epochs=1, lr=0.03)
    (lm := permlm.load(tmp_path / "run")).export(tmp_path / "out", "peft")
    model = peft.AutoPeftModelForSequenceClassification.from_pretrained(tmp_path / "out", num_labels=3).eval()
    found, again = lm.predict(TEXT), permlm.load(tmp_path / "out").predict(TEXT)
    close(probabilities(model, lm)["abc".index(found["label"])], found["probability"], 1e-4)
    assert (again["label"], again["probability"]) == (found["label"], pytest.approx(found["probability"], abs=1e-4))


def test_a_decoders_adapters_go_to_peft_unless_it_was_converted(tmp_path, corpus):
    language_model(tmp_path / "base", "llama")
    how = {"init": tmp_path / "base", "lora": 2, "steps": 3, "lr": 0.03, "seq_len": 16, "batch_size": 4}
    lm = permlm.pretrain(corpus, tmp_path / "clm", objective="clm", **how)
    lm.export(tmp_path / "out", "peft")
    ids = lm.encode(TEXT)
    close(states(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out"), ids), lm.hidden_states(ids), 1e-3)
    with torch.no_grad():
        lm.network.final_norm.weight.add_(1)
    refused = {"changed since": lm, "converted": permlm.pretrain(corpus, tmp_path / "plm", objective="plm", **how)}
    for cause, model in (refused | {"not loaded from a run": permlm.load(tmp_path / "base")}).items():
        with pytest.raises(permlm.UnsupportedError, match=cause):
            model.export(tmp_path / "refused", "peft")
    assert not (tmp_path / "refused").exists()
