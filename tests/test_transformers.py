"""Checkpoints from transformers and for it, with transformers itself as the oracle."""

import json
import pickle
import shutil
import unicodedata

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers as hf
from checkpoints import CONFIGS, DECODERS, MASKED, TEXT, saved
from helpers import CHINESE, PICKLES, REFERENCE, close, from_hub, joint, public_data, random_lm, same_weights

import permlm
from permlm import PermlmError
from permlm.formats.tensors import read_tensors
from permlm.tasks.common.registry import TASKS


def agree_on_masked_text(lm, model, tokenizer, of_states=1e-4):
    inputs = tokenizer(TEXT, "北京", return_tensors="pt")
    ids, segments = inputs["input_ids"][0].tolist(), inputs.get("token_type_ids")
    assert lm.tokenizer.pack(*lm.tokenizer.encode_batch([TEXT, "北京"])).ids == ids
    with torch.no_grad():
        states = model.base_model(**inputs).last_hidden_state[0]
        close(lm.hidden_states(ids, None if segments is None else segments[0]), states, of_states)
        if lm.network.config.lm_head:
            masked = torch.tensor([[*ids[:2], tokenizer.mask_token_id, *ids[3:]]])
            close(lm.log_probs(ids, [2])[0], model(masked).logits[0, 2].log_softmax(0), 1e-4)


@pytest.mark.parametrize("family", MASKED)
def test_bert_family_matches_adapts_and_goes_back_bit_for_bit(tmp_path, corpus, family):
    model, tokenizer = saved(tmp_path / "in", family, hf.AutoModelForMaskedLM)
    agree_on_masked_text(lm := permlm.load(tmp_path / "in"), model, tokenizer)
    lm.export(tmp_path / "same", "transformers")
    exported = (
        hf.AutoModelForMaskedLM.from_pretrained(tmp_path / "same"),
        hf.AutoTokenizer.from_pretrained(tmp_path / "same"),
    )
    agree_on_masked_text(lm, *exported)
    assert lm.tokenizer.special.sep not in lm.tokenizer.encode("[SEP] </s>")

    adapted = permlm.pretrain(
        corpus, tmp_path / "run", init=tmp_path / "in", steps=1, batch_size=8, add_tokens="crêpes"
    )
    adapted.export(tmp_path / "out", "transformers")
    again, long_text = permlm.load(tmp_path / "out"), TEXT * 12
    assert same_weights(adapted, again)
    close(again.score(long_text).log_prob, adapted.score(long_text).log_prob, 1e-3)
    assert len(again.tokenizer.encode(" crêpes")) == 1 and adapted._model.pretraining.objective == "plm"
    for method in ("forward", "backward", "random", "pseudo"):
        for one, end in ((lm, 0), (adapted, 1)):
            score = one.score(long_text, method, per_token=True, orders=1)
            assert (
                all(x.log_prob < 0 for x in score.tokens)
                and score.n_tokens == len(one.tokenizer.encode(long_text)) + end
            )
    assert lm.generate(long_text, 25, seed=0) and adapted.generate(long_text, 25, suffix=" cat", seed=0)
    best = adapted.fill("the <mask> drink<mask>.")[0]
    close(best.log_prob, joint(adapted, best.ids, best.targets).sum(), 1e-4)


@pytest.mark.parametrize(
    "name",
    [
        "distilbert/distilbert-base-uncased",
        "google-bert/bert-base-chinese",
        "FacebookAI/roberta-base",
        "answerdotai/ModernBERT-base",
        "sentence-transformers/all-MiniLM-L6-v2",
    ],
)
def test_real_bert_family_weights_match_transformers(name):
    lm = from_hub(name)
    kind = hf.AutoModelForMaskedLM if lm.network.config.lm_head else hf.AutoModel
    of_states = 1e-3 if "ModernBERT" in name else 1e-4  # a few of its features are far larger than 1
    agree_on_masked_text(lm, kind.from_pretrained(name).eval(), hf.AutoTokenizer.from_pretrained(name), of_states)
    if "MiniLM" in name:
        with pytest.raises(PermlmError, match="no language-model head"):
            lm.fill("a <mask>")
    elif "chinese" in name:
        assert lm.fill("北<mask>是中国的首都。")[0].text == "北京是中国的首都。"
    else:
        assert lm.fill("The capital of France is <mask>.", candidates=["Rome", "Paris"])[0].fills == ["Paris"]


def agree_on_an_order(lm, model):
    ids, order = lm.tokenizer.encode(TEXT), [3, 1, 4]
    ranks = torch.zeros(len(ids)).index_put((torch.tensor(order),), torch.tensor([1.0, 2, 3]))
    blocked = (ranks[None] >= ranks[:, None]) & (ranks[None] > 0)
    with torch.no_grad():
        output = model(
            torch.tensor([ids]), perm_mask=blocked[None].float(), target_mapping=torch.eye(len(ids))[None, order]
        )
    close(lm.log_probs(ids, order), output.logits[0].log_softmax(-1), 1e-4)


@pytest.mark.parametrize("name", ["xlnet/xlnet-base-cased", "hfl/chinese-xlnet-base"])
def test_real_xlnet_weights_match_transformers(name):
    agree_on_an_order(from_hub(name), hf.XLNetLMHeadModel.from_pretrained(name).eval())


@pytest.mark.parametrize("name", ["xlnet-base-cased", "chinese-xlnet-base"])
def test_the_released_configurations_match_at_full_size_with_random_weights(tmp_path, name):
    source = public_data(f"tokenizers/{name}")
    model = hf.XLNetLMHeadModel(hf.XLNetConfig.from_pretrained(source)).eval()
    model.save_pretrained(tmp_path)
    for file in ("spiece.model", "config.json"):
        shutil.copyfile(source / file, tmp_path / file)
    agree_on_an_order(permlm.load(tmp_path), model)
    (tmp_path / "model.safetensors").unlink()


@pytest.mark.parametrize(
    "storage", ["shards", pytest.param("bin", marks=PICKLES), pytest.param("old bin", marks=PICKLES)]
)
def test_sharded_and_pickled_weights_load(tmp_path, storage):
    model, _ = saved(tmp_path, "xlnet", hf.AutoModelForCausalLM)
    (tmp_path / "model.safetensors").unlink()
    if storage == "shards":
        model.save_pretrained(tmp_path, max_shard_size="10KB")
    else:
        torch.save(model.state_dict(), tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=storage == "bin")
    agree_on_an_order(permlm.load(tmp_path), model)


@PICKLES
def test_a_pickle_is_never_run(tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    folder = shutil.copytree(
        REFERENCE / "hf-checkpoint", tmp_path / "copy", ignore=shutil.ignore_patterns("*.safetensors")
    )
    (folder / "pytorch_model.bin").write_bytes(pickle.dumps({"weight": Touch()}, protocol=2))
    with pytest.raises(PermlmError, match="would run code"):
        permlm.load(folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        ({"model_type": "t5"}, {}, "architecture 't5'"),
        ({"attn_type": "uni"}, {}, "attn_type"),
        ({"same_length": True}, {}, "same_length"),
        ({"ff_activation": "mish"}, {}, "ff_activation 'mish'"),
        ({"vocab_size": 400}, {}, "tokenizer has 500 tokens"),
        ({"n_layer": 2}, {}, "a layer more"),
        ({"n_layer": 10**9}, {}, "n_layers"),
        ({"d_model": "wide"}, {}, "config.json"),
        ({"d_inner": 10**9}, {}, r"layer_1.weight has shape \[48, 32\]"),
        ({}, {"transformer.layer.1.rel_attn.k": None}, "lacks the tensor transformer.layer.1.rel_attn.k"),
        ({}, {"lm_loss.bias": torch.full((500,), torch.nan)}, "not finite"),
        ({}, {"lm_loss.weight": torch.zeros(500, 32)}, "tie_word_embeddings"),
    ],
)
def test_what_would_change_the_numbers_is_refused_by_name(tmp_path, settings, tensors, message):
    folder = shutil.copytree(REFERENCE / "hf-checkpoint", tmp_path / "copy")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | settings))
    weights = safetensors.torch.load_file(REFERENCE / "hf-checkpoint" / "model.safetensors") | tensors
    safetensors.torch.save_file({k: v for k, v in weights.items() if v is not None}, folder / "model.safetensors")
    with pytest.raises(PermlmError, match=message):
        permlm.load(folder)


@pytest.mark.parametrize("source", ["run", "tf-checkpoint", "tf-tied-relu"])
def test_an_exported_xlnet_gives_our_numbers_and_ids_and_comes_back_the_same(tmp_path, run, cli, source):
    source = run if source == "run" else shutil.copytree(REFERENCE / source, tmp_path / "in")
    if not (source / "spiece.model").exists():
        shutil.copy(REFERENCE / "tf-checkpoint" / "spiece.model", source)
    assert cli("export", source, "--format", "transformers", "--out", tmp_path / "out")[0] == 0
    lm, (model, report) = (
        permlm.load(source),
        hf.AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True),
    )
    assert not any(report.values())
    agree_on_an_order(lm, model)
    tokenizer = hf.AutoTokenizer.from_pretrained(tmp_path / "out")
    cases = json.loads((REFERENCE / "tokenization.json").read_text(encoding="utf-8"))["tiny"]["cases"]
    for text in [case["text"] for case in cases if "<" not in case["text"]] + [
        f"in {n}, so" for n in range(0, 3000, 7)
    ]:
        if "19," in unicodedata.normalize(
            "NFKC", text
        ):  # the digit-comma rule makes an <unk> of this piece, which tokenizer.json cannot do
            continue
        assert tokenizer(text)["input_ids"] == lm.tokenizer.pack(lm.tokenizer.encode(text)).ids, text
    again = permlm.load(tmp_path / "out")
    assert same_weights(lm, again) and again._model.pretraining == lm._model.pretraining
    assert again.tokenizer.fingerprint() == lm.tokenizer.fingerprint()


def test_a_model_that_transformers_cannot_hold_is_refused_with_the_reason(tmp_path):
    with pytest.raises(PermlmError, match="heads × head width"):
        random_lm().export(tmp_path / "out", "transformers")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("positions", "out"), [("relative", "out"), ("absolute", "out/encoder.onnx")])
def test_onnx_serves_any_batch_and_length_with_its_tokenizer(tmp_path, positions, out):
    import onnxruntime
    import tokenizers

    lm = random_lm(alphabet="".join(CHINESE), positions=positions, clamp_len=9)
    lm.export(tmp_path / out, "onnx")
    session = onnxruntime.InferenceSession(next((tmp_path / "out").glob("*.onnx")))
    tokenizer = tokenizers.Tokenizer.from_file(str(tmp_path / "out" / "tokenizer.json"))
    tokenizer.enable_padding()
    rows = tokenizer.encode_batch([*CHINESE, "".join(CHINESE)])
    names = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    [states] = session.run(
        None, {name: np.array([getattr(row, field) for row in rows]) for name, field in names.items()}
    )
    packed = lm.tokenizer.pack(lm.tokenizer.encode(CHINESE[0]))
    close(states[0, : len(packed.ids)], lm.hidden_states(packed.ids, packed.segments), 1e-4)


@pytest.mark.parametrize(
    ("task", "family"),
    [(task, family) for task in TASKS for family in CONFIGS if task != "choice" or family not in DECODERS],
)
def test_fine_tuned_checkpoints_keep_their_heads_in_both_directions(tmp_path, family, task):
    kinds = {"tag": "TokenClassification", "qa": "QuestionAnswering", "choice": "MultipleChoice"}
    kind = getattr(hf, f"AutoModelFor{kinds.get(task, 'SequenceClassification')}")
    labels = {"classify": ["bad", "fair", "good"], "tag": ["O", "B-X", "I-X"], "regress": ["value"]}.get(
        task, ["a", "b"]
    )
    problem = "multi_label_classification" if task == "multilabel" else None
    model, _ = saved(tmp_path / "in", family, kind, id2label=dict(enumerate(labels)), problem_type=problem)
    lm = permlm.load(tmp_path / "in")
    lm.export(tmp_path / "out", "transformers")
    assert same_weights(lm, permlm.load(tmp_path / "out"))
    assert lm._model.head.config.labels == (labels if task in ("classify", "multilabel", "tag") else [])
    packed = lm.tokenizer.pack(lm.tokenizer.encode(TEXT), lm.tokenizer.encode("cat"))
    ids, states = torch.tensor([packed.ids]), lm.hidden_states(packed.ids, packed.segments)[None]
    inputs = {"input_ids": ids} | (
        {"token_type_ids": torch.tensor([packed.segments])} if lm.network.config.has_segments else {}
    )
    head, everywhere = lm._model.head, torch.ones_like(ids).bool()
    for theirs in (model, kind.from_pretrained(tmp_path / "out")):
        output = theirs(**{name: x[None] if task == "choice" else x for name, x in inputs.items()})
        if task == "qa":
            close(head.start_log_probs(states, everywhere), output.start_logits.log_softmax(-1), 1e-4)
            close(head.end_log_probs(states, everywhere, ids[:, :1] * 0)[0], output.end_logits.log_softmax(-1), 1e-4)
        else:
            close(head(states) if task == "tag" else head(states, everywhere), output.logits, 1e-4)
        if task in ("classify", "multilabel"):
            expected = output.logits[0].sigmoid() if problem else output.logits[0].softmax(0)
            close(list(lm.predict([(TEXT, "cat")])[0]["probabilities"].values()), expected, 1e-4)
            assert theirs.config.problem_type == problem
    assert lm.predict(
        [{"text": TEXT, "context": TEXT, "question": "cat", "options": ["the", "milk"]} if task != "tag" else TEXT]
    )[0]


def test_real_fine_tuned_checkpoints_predict_directly():
    assert (
        from_hub("distilbert/distilbert-base-uncased-finetuned-sst-2-english").predict("I loved it")["label"]
        == "POSITIVE"
    )
    spans = from_hub("dslim/bert-base-NER").predict("Wolfgang Schmidt lives in New York.")["spans"]
    assert [(span["text"], span["label"]) for span in spans] == [("Wolfgang Schmidt", "PER"), ("New York", "LOC")]
    question = {"question": "Where does he live?", "context": "Wolfgang lives in New York, and works."}
    assert from_hub("distilbert/distilbert-base-cased-distilled-squad").predict(question)["answer"] == "New York"


def test_the_family_is_stored_and_not_guessed_from_the_number_of_segments(tmp_path):
    saved(tmp_path / "in", "bert", hf.AutoModelForMaskedLM, type_vocab_size=1)
    permlm.load(tmp_path / "in").save(tmp_path / "ours")
    permlm.load(tmp_path / "ours").export(tmp_path / "out", "transformers")
    assert hf.AutoConfig.from_pretrained(tmp_path / "out").model_type == "bert"


def test_a_pickle_is_refused_under_a_torch_whose_unpickler_can_run_code(tmp_path, monkeypatch):
    torch.save({"weight": torch.ones(1)}, path := tmp_path / "pytorch_model.bin")
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion("2.9.1"))
    with pytest.raises(permlm.UnsupportedError, match=r"install torch 2\.10"):
        read_tensors(path)


@pytest.mark.parametrize("family", ["bert", "distilbert", "gpt2"])
def test_fine_tuning_goes_on_from_a_foreign_taggers_head_and_resumes_with_it(tmp_path, family):
    labels, rows = ["B-PET", "I-PET", "O"], [{"tokens": ["the", "cat", "drinks"], "tags": ["B-PET", "I-PET", "O"]}] * 4
    peer, _ = saved(tmp_path / "in", family, hf.AutoModelForTokenClassification, id2label=dict(enumerate(labels)))
    for steps in (1, 2):
        tuned = permlm.finetune(tmp_path / "in", rows, "tag", tmp_path / "run", valid=rows, steps=steps, lr=1e-9)
        assert tuned._model.head.config.labels == labels
        close(tuned._model.head.output.weight, peer.classifier.weight)
