"""Last-token pooling, Dense layers and prompts, against sentence-transformers."""

import pickle

import numpy as np
import pytest
import torch
import transformers as hf
from checkpoints import TEXT, saved
from helpers import close, prose
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import permlm

TEXTS = [TEXT, "milk"]


def sentence_model(folder, family, pooling, **dense):
    model, tokenizer = saved(folder / "encoder", family, hf.AutoModel)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    tokenizer.save_pretrained(folder / "encoder")
    width = model.config.hidden_size
    layers = [modules.Transformer(str(folder / "encoder")), modules.Pooling(width, pooling)]
    layers += [modules.Dense(width, 7, **dense), modules.Dense(7, 5, False, torch.nn.Identity()), modules.Normalize()]
    peer = SentenceTransformer(modules=layers, prompts={"query": "the cat ", "document": ""}, device="cpu")
    peer.save(str(folder / "in"), create_model_card=False)
    return peer


@pytest.mark.parametrize(("family", "pooling"), [("qwen3", "lasttoken"), ("bert", "mean"), ("modernbert", "cls")])
def test_vectors_are_theirs_in_every_form_of_the_model(tmp_path, cli, family, pooling):
    peer, lm = sentence_model(tmp_path, family, pooling), permlm.load(tmp_path / "in")
    lm.save(tmp_path / "ours")
    permlm.load(tmp_path / "ours").export(tmp_path / "out", "transformers")
    exported = SentenceTransformer(str(tmp_path / "out"), device="cpu")
    for name in (None, "query"):
        expected = peer.encode(TEXTS, prompt_name=name)
        close(exported.encode(TEXTS, prompt_name=name), expected, 1e-4)
        for model in (
            lm,
            permlm.load(tmp_path / "ours"),
            permlm.load(tmp_path / "out"),
            pickle.loads(pickle.dumps(lm)),
        ):
            close(model.embed(TEXTS, prompt_name=name), expected, 1e-4)
    (tmp_path / "texts.txt").write_text("\n".join(TEXTS), encoding="utf-8")
    cli("embed", tmp_path / "in", tmp_path / "texts.txt", "--prompt-name", "query", "--out", tmp_path / "x.npy")
    close(np.load(tmp_path / "x.npy"), expected, 1e-4)
    with pytest.raises(permlm.SettingsError, match=r"no prompt 'passage'; the model has .*query"):
        lm.embed(TEXT, prompt_name="passage")


@pytest.mark.parametrize(
    ("dense", "named"), [({"use_residual": True}, "use_residual"), ({"activation_function": torch.nn.ELU()}, "ELU")]
)
def test_another_kind_of_dense_layer_is_refused(tmp_path, dense, named):
    sentence_model(tmp_path, "bert", "mean", **dense)
    with pytest.raises(permlm.UnsupportedError, match=named):
        permlm.load(tmp_path / "in").embed(TEXT)


def test_a_fine_tuned_model_keeps_its_dense_layers(tmp_path):
    sentence_model(tmp_path, "bert", "mean")
    rows = [{"text": line, "label": "ab"[number % 2]} for number, line in enumerate(prose(3).split(". "))]
    for name, lora in (("whole", None), ("adapted", 1)):
        permlm.finetune(tmp_path / "in", rows, "classify", tmp_path / name, epochs=1, lora=lora)
        assert permlm.load(tmp_path / name).embed(TEXT).shape == (5,)
