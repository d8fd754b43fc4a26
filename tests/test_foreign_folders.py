"""Other people's checkpoints open as they do in their own library."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers as hf
from checkpoints import TEXT, WORDS, edit, language_model, saved
from helpers import REFERENCE, close, from_hub, same_weights

import permlm


@pytest.mark.parametrize(
    ("kind", "named", "notice", "purpose"),
    [
        ("ForMaskedLM", "BertForSequenceClassification", "without its task's head", "mlm"),
        ("", "BertForMaskedLM", "without its language-model head", "encoder"),
        ("ForSequenceClassification", "BertForMaskedLM", "holds a task's head", "encoder"),
        ("ForTokenClassification", "BertModel", "holds a task's head", "encoder"),
    ],
)
def test_a_head_that_only_the_configuration_or_only_the_weights_have(tmp_path, capsys, kind, named, notice, purpose):
    model, _ = saved(tmp_path, "bert", getattr(hf, f"AutoModel{kind}"))
    edit(tmp_path / "config.json", architectures=[named])
    lm = permlm.load(tmp_path)
    assert notice in capsys.readouterr().err and f"<permlm {purpose} " in repr(lm)
    close(lm.hidden_states([5, 6]), model.base_model(torch.tensor([[5, 6]])).last_hidden_state[0].detach(), 1e-4)


def test_a_tied_embedding_may_be_stored_as_the_output_matrix_alone(tmp_path):
    folder = shutil.copytree(REFERENCE / "hf-checkpoint", tmp_path / "copy")
    weights = safetensors.torch.load_file(REFERENCE / "hf-checkpoint/model.safetensors")
    weights["lm_loss.weight"] = weights.pop("transformer.word_embedding.weight")
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    assert same_weights(permlm.load(folder), permlm.load(REFERENCE / "hf-checkpoint"))


def test_a_tensorflow_checkpoint_opens_by_its_prefix():
    folder = REFERENCE / "tf-checkpoint"
    assert same_weights(permlm.load(folder / "xlnet_model.ckpt"), permlm.load(folder))


@pytest.mark.parametrize("files", ["tokenizer.json", "added_tokens.json", "added_tokens_decoder"])
@pytest.mark.parametrize("family", ["bert", "xlnet"])
def test_added_tokens_keep_their_ids(tmp_path, family, files):
    _, tokenizer = language_model(tmp_path, family)
    tokenizer.add_tokens(["covid19"])
    tokenizer.add_special_tokens({"additional_special_tokens": ["<e1>"]})
    tokenizer.save_pretrained(tmp_path)
    if family == "xlnet":
        model = hf.XLNetLMHeadModel.from_pretrained(tmp_path)
        model.resize_token_embeddings(len(tokenizer))
        model.save_pretrained(tmp_path)
    added = {text: tokenizer.convert_tokens_to_ids(text) for text in ("covid19", "<e1>")}
    if files != "tokenizer.json":
        (tmp_path / "tokenizer.json").unlink()
        (tmp_path / "vocab.txt").write_text("\n".join(WORDS), encoding="utf-8")
        shutil.copy(REFERENCE / "hf-checkpoint/spiece.model", tmp_path)
        listed = {number: {"content": text, "special": text == "<e1>"} for text, number in added.items()}
        edit(tmp_path / "tokenizer_config.json", added_tokens_decoder=listed if files == "added_tokens_decoder" else {})
        edit(tmp_path / "added_tokens.json", **added if files == "added_tokens.json" else {})
    text = "the covid19 cat <e1> milk"
    ids = permlm.load(tmp_path).tokenizer.encode(text)
    assert ids == tokenizer(text, add_special_tokens=False)["input_ids"] and set(added.values()) < set(ids)


@pytest.mark.parametrize("bare", [True, False])
def test_chinese_characters_stay_together_where_the_settings_say_so(tmp_path, bare):
    language_model(tmp_path, "bert")
    if bare:
        (tmp_path / "tokenizer.json").unlink()
        (tmp_path / "vocab.txt").write_text("\n".join(WORDS), encoding="utf-8")
    edit(tmp_path / "tokenizer_config.json", tokenize_chinese_chars=False)
    expected = hf.AutoTokenizer.from_pretrained(tmp_path)("北京", add_special_tokens=False)["input_ids"]
    assert permlm.load(tmp_path).tokenizer.encode("北京") == expected == [WORDS.index("[UNK]")]


def sentence_model(folder, flag, *more):
    model, tokenizer = saved(folder, "bert", hf.AutoModel)
    kinds = {"Transformer": "", "Pooling": "1_Pooling"} | {name: f"2_{name}" for name in more}
    modules = [{"path": path, "type": f"sentence_transformers.models.{name}"} for name, path in kinds.items()]
    (folder / "modules.json").write_text(json.dumps(modules))
    edit(folder / "1_Pooling/config.json", **{"pooling_mode_mean_tokens": False, f"pooling_mode_{flag}": True})
    edit(folder / "sentence_bert_config.json", max_seq_length=6)
    return lambda **how: model(**tokenizer(TEXT, return_tensors="pt", **how)).last_hidden_state[0].detach()


@pytest.mark.parametrize(
    ("flag", "pool"),
    [("cls_token", lambda x: x[0]), ("mean_tokens", lambda x: x.mean(0)), ("max_tokens", lambda x: x.amax(0))],
)
def test_a_sentence_transformers_folder_is_followed_unless_a_pooling_is_given(tmp_path, capsys, flag, pool):
    states = sentence_model(tmp_path / "in", flag, "Normalize")
    lm = permlm.load(tmp_path / "in")
    lm.save(tmp_path / "ours")
    lm.export(tmp_path / "theirs", "transformers")
    for folder in ("in", "ours", "theirs"):
        expected = torch.nn.functional.normalize(pool(states(truncation=True, max_length=6)), dim=0)
        close(permlm.load(tmp_path / folder).embed(TEXT), expected, 1e-4)
        assert "max_seq_length of 6 tokens (`pooling` reads all): 1 text" in capsys.readouterr().err
    close(lm.embed(TEXT, "mean"), states().mean(0), 1e-4)


@pytest.mark.parametrize(
    ("flag", "more", "general", "named"),
    [
        ("weightedmean_tokens", ["LayerNorm"], {}, "the module LayerNorm, weightedmean_tokens pooling"),
        ("mean_tokens", [], {"truncate_dim": 8}, "truncate_dim = 8"),
    ],
)
def test_vectors_that_would_differ_are_refused_but_the_encoder_serves(tmp_path, flag, more, general, named):
    states = sentence_model(tmp_path / "in", flag, *more)
    edit(tmp_path / "in/config_sentence_transformers.json", **general)
    permlm.load(tmp_path / "in").save(tmp_path / "ours")
    for lm in (permlm.load(tmp_path / "in"), permlm.load(tmp_path / "ours")):
        with pytest.raises(permlm.UnsupportedError, match=named):
            lm.embed(TEXT)
        close(lm.embed(TEXT, "mean"), states().mean(0), 1e-4)


@pytest.mark.parametrize(("include_prompt", "first_pooled"), [(True, 0), (False, 3)])
def test_the_default_prompt_goes_before_each_text_and_survives_an_export(tmp_path, include_prompt, first_pooled):
    sentence_model(tmp_path / "in", "mean_tokens")
    prompts = {"prompts": {"query": "北京 ", "passage": "milk "}, "default_prompt_name": "query"}
    edit(tmp_path / "in/config_sentence_transformers.json", **prompts)
    edit(tmp_path / "in/sentence_bert_config.json", max_seq_length=20)
    edit(tmp_path / "in/1_Pooling/config.json", include_prompt=include_prompt)
    inputs = hf.AutoTokenizer.from_pretrained(tmp_path / "in")("北京 " + TEXT, return_tensors="pt")
    states = hf.AutoModel.from_pretrained(tmp_path / "in")(**inputs).last_hidden_state[0].detach()
    permlm.load(tmp_path / "in").save(tmp_path / "ours")
    permlm.load(tmp_path / "ours").export(out := tmp_path / "out", "transformers")
    for folder in ("in", "ours", "out"):
        close(permlm.load(tmp_path / folder).embed(TEXT), states[first_pooled:].mean(0), 1e-4)
    assert [module["path"] for module in json.loads((out / "modules.json").read_text())] == ["", "1_Pooling"]
    assert json.loads((out / "1_Pooling/config.json").read_text())["pooling_mode_mean_tokens"]
    assert json.loads((out / "config_sentence_transformers.json").read_text()).items() >= prompts.items()


def test_a_real_sentence_model_gives_unit_vectors_of_its_first_tokens():
    lm, start = from_hub("sentence-transformers/all-MiniLM-L6-v2"), "the cat " * 127
    first, second = lm.embed([start + "drinks milk", start + "hunts mice"])
    close([np.linalg.norm(first), first @ second], [1, 1])


@pytest.fixture
def hub(monkeypatch):
    """It serves one checkpoint under any name. The test may give a file an error."""
    errors = {}

    def download(name, file, **_):
        if file in errors:
            raise errors[file]
        if not (REFERENCE / "hf-checkpoint" / file).exists():
            raise huggingface_hub.errors.RemoteEntryNotFoundError.__new__(
                huggingface_hub.errors.RemoteEntryNotFoundError
            )
        return REFERENCE / "hf-checkpoint" / file

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return errors


def test_a_local_folder_with_an_owners_name_hides_none_of_their_models(tmp_path, monkeypatch, hub):
    monkeypatch.chdir(tmp_path)
    Path("someone").mkdir()
    assert same_weights(permlm.load("someone/model"), permlm.load(REFERENCE / "hf-checkpoint"))


def test_a_tokenizer_far_smaller_than_its_model_gets_a_warning(tmp_path):
    language_model(tmp_path, "bert")
    with pytest.warns(permlm.PermlmWarning, match="has 13 tokens, but its model has 300"):
        permlm.load(tmp_path)


def test_an_onnx_graph_takes_what_its_tokenizer_gives_and_holds_no_local_path(tmp_path):
    import onnxruntime

    language_model(tmp_path / "in", "distilbert")
    (lm := permlm.load(tmp_path / "in")).export(tmp_path / "out", "onnx")
    inputs = dict(hf.AutoTokenizer.from_pretrained(tmp_path / "out")(TEXT, return_tensors="np"))
    session = onnxruntime.InferenceSession(tmp_path / "out/model.onnx")
    assert "token_type_ids" not in inputs
    for more in ({}, {"token_type_ids": 0 * inputs["input_ids"]}):
        close(session.run(None, inputs | more)[0][0], lm.hidden_states(inputs["input_ids"][0]), 1e-4)
    assert b".py" not in (tmp_path / "out/model.onnx").read_bytes()


def test_the_fill_mask_pipeline_serves_a_masked_export(tmp_path):
    language_model(tmp_path / "in", "bert")
    (lm := permlm.load(tmp_path / "in")).export(tmp_path / "out", "transformers")
    [best] = hf.pipeline("fill-mask", str(tmp_path / "out"), device="cpu")("the [MASK] drinks", targets=["cat"])
    close(np.log(best["score"]), lm.fill("the [MASK] drinks", candidates=["cat"])[0].log_prob, 1e-4)
