"""The decoders and ModernBERT against transformers, and what holds for every family once it is converted."""

import itertools
import json
import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from checkpoints import CONFIGS, DECODERS, MASKED, TEXT, language_model, saved
from helpers import close, decoded, from_hub, gradients, joint, random_batch, with_kernel

import permlm
from permlm.engine.provenance import Pretraining
from permlm.engine.weights import rebuilt
from permlm.model.adapters import add_adapters
from permlm.pretraining.start import converted
from permlm.settings import PretrainOptions

LONGER = {"factor": 4.0, "original_max_position_embeddings": 16, "rope_theta": 30.0}
VARIANTS = [(family, {}) for family in DECODERS] + [
    ("gpt2", {"tie_word_embeddings": False, "n_inner": 12, "activation_function": "relu"}),
    ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False, "rope_theta": 50.0}),
    ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}),
    ("llama", {"rope_scaling": {"rope_type": "llama3", "low_freq_factor": 0.05, "high_freq_factor": 4.0} | LONGER}),
    ("qwen2", {"rope_scaling": {"type": "yarn"} | LONGER}),
    ("qwen3", {"rope_scaling": {"rope_type": "yarn", "beta_fast": 2.0, "beta_slow": 0.1, "truncate": False} | LONGER}),
    ("mistral", {"sliding_window": None}),
    ("qwen3", {"attention_bias": True, "use_sliding_window": True, "sliding_window": 3, "max_window_layers": 0}),
]


def agree_from_left_to_right(lm, peer, tokenizer, text, tolerance=1e-4):
    assert lm.tokenizer.encode(text) == tokenizer.encode(text, add_special_tokens=False)
    ids = torch.tensor([tokenizer.bos_token_id, *lm.tokenizer.encode(text)])
    with torch.no_grad():
        output = peer(ids[None], output_hidden_states=True)
    theirs = output.logits[0, :-1].log_softmax(-1)
    close(lm.log_probs(ids, range(1, len(ids))), theirs, tolerance)
    close(lm.hidden_states(ids), output.hidden_states[-1][0], 10 * tolerance)
    return theirs.gather(1, ids[1:, None])[:, 0]


@pytest.mark.parametrize(("family", "settings"), VARIANTS)
def test_a_decoder_scores_generates_and_goes_back_as_in_transformers(tmp_path, family, settings, kernel):
    peer, tokenizer = language_model(tmp_path / "in", family, **settings)
    with_kernel((lm := permlm.load(tmp_path / "in")).network, kernel)
    own = agree_from_left_to_right(lm, peer, tokenizer, TEXT)
    close([token.log_prob for token in lm.score(TEXT, per_token=True).tokens], own, 1e-4)  # and no end token
    prompt = torch.tensor([[0, *lm.tokenizer.encode("the cat")]])
    unused = [0, *range(lm.tokenizer.vocab_size, 300)]
    theirs = peer.generate(prompt, do_sample=False, max_new_tokens=9, suppress_tokens=unused)[0, prompt.shape[1] :]
    assert lm.generate("the cat", 9, min_tokens=9) == lm.tokenizer.continuation(theirs.tolist()).rstrip("\ufffd")
    lm.save(tmp_path / "saved")
    permlm.load(tmp_path / "saved").export(out := tmp_path / "out", "transformers")
    agree_from_left_to_right(
        lm, hf.AutoModelForCausalLM.from_pretrained(out), hf.AutoTokenizer.from_pretrained(out), TEXT
    )


def test_a_decoder_with_a_sentencepiece_vocabulary_that_adds_its_start_token(tmp_path):
    peer, _ = language_model(tmp_path, "mistral", bos_token_id=1, eos_token_id=2)
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁thecadrinksml.", "▁c", "▁t", "▁m"]
    merges = [("▁", "c"), ("▁", "t"), ("▁", "m")]
    tokenizer = hf.LlamaTokenizer({piece: i for i, piece in enumerate(pieces)}, merges, add_bos_token=True)
    tokenizer.save_pretrained(tmp_path)
    lm, text = permlm.load(tmp_path), "the cat drinks café"
    own = agree_from_left_to_right(lm, peer, tokenizer, text)
    assert lm.tokenizer.decode(lm.tokenizer.encode(text)) == text
    assert lm.tokenizer.pack(lm.tokenizer.encode(text)).ids == tokenizer.encode(text)
    after = lm.score("cat drinks café", context="the")
    close(after.log_prob, own[-after.n_tokens :].sum(), 1e-4)
    assert after.n_tokens == len(own) - len(lm.tokenizer.encode("the"))


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_real_decoders_match_transformers(name):
    lm, text = from_hub(name), "In 1984,  the café sold 1,250 crêpes — 北京\n\tcalled. " * 5
    peer = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    agree_from_left_to_right(lm, peer, hf.AutoTokenizer.from_pretrained(name), text, 1e-3)


@pytest.mark.parametrize(
    "settings", [{}, {"norm_bias": True, "mlp_bias": True, "attention_bias": True, "tie_word_embeddings": False}]
)
def test_modernbert_matches_beyond_its_local_window(tmp_path, settings, kernel):
    peer, _ = language_model(tmp_path, "modernbert", **settings)
    with_kernel((lm := permlm.load(tmp_path)).network, kernel)
    ids = torch.randint(5, 13, (30,)).index_fill(0, torch.tensor(17), 4)
    close(lm.log_probs(ids, [17])[0], peer(ids[None]).logits[0, 17].log_softmax(0), 1e-4)


@pytest.mark.parametrize(
    ("family", "setting", "message"),
    [
        ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 8.0}}, "rope_scaling.rope_type = 'dynamic'"),
        ("qwen2", {"rope_parameters": {"rope_type": "yarn", "factor": 2, "mscale": 2}}, "rope_parameters.mscale = 2"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("qwen2", {"layer_types": ["chunked_attention"] * 2}, "layer_types"),
        ("mistral", {"hidden_act": "relu2"}, "hidden_act 'relu2'"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"scale_attn_weights": False}, "scale_attn_weights"),
        ("modernbert", {"classifier_activation": "silu"}, "classifier_activation"),
    ],
)
def test_a_setting_that_is_not_honoured_is_refused_by_name(tmp_path, family, setting, message):
    language_model(tmp_path, family)
    (tmp_path / "config.json").write_text(json.dumps(json.loads((tmp_path / "config.json").read_text()) | setting))
    with pytest.raises(permlm.UnsupportedError, match=message):
        permlm.load(tmp_path)


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bases")
    for family in CONFIGS:
        language_model(folder / family, family)
    return folder


def permutation_model(bases, family, **changes):
    model = converted(permlm.load(bases / family)._model, PretrainOptions())
    model = rebuilt(model, replace(model.network.config, **changes), model.weights())
    return replace(model, pretraining=Pretraining("plm", 40, text_end=model.tokenizer.special.line_end)).place(
        torch.device("cpu")
    )


EVERY_KIND = pytest.mark.parametrize(
    ("family", "changes"),
    [(family, {}) for family in CONFIGS] + [(family, {"placeholders": False}) for family in MASKED],
)


@EVERY_KIND
def test_no_target_sees_its_own_token_or_a_later_one_and_each_sees_the_one_before(bases, family, changes, kernel):
    lm = permlm.LanguageModel(permutation_model(bases, family, **changes))
    with_kernel(lm.network, kernel)
    ids, order = torch.randint(9, 13, (14,), generator=torch.Generator().manual_seed(0)), [4, 6, 5, 8, 10, 13, 12]
    before = lm.log_probs(ids, order)
    for step, target in enumerate(order):
        moved = (lm.log_probs(ids.index_fill(0, torch.tensor(target), 7), order) - before).abs().amax(1)
        assert not moved[: step + 1].any()
        assert step + 1 == len(order) or order[step + 1] < target or moved[step + 1] > 0


@EVERY_KIND
def test_the_probabilities_of_all_fillings_sum_to_one_in_every_order(bases, family, changes):
    model = permutation_model(bases, family, **changes)
    whole = model.network.logits
    model.network.logits = lambda states: whole(states).masked_fill(
        ~torch.isin(torch.arange(len(whole(states).T)), torch.tensor([9, 10])), -1e9
    )
    for order in itertools.permutations([1, 2, 4]):
        texts = ([8, a, b, 11, c] for a, b, c in itertools.product([9, 10], repeat=3))
        close(sum(joint(permlm.LanguageModel(model), ids, order).sum().exp() for ids in texts), 1.0)


@EVERY_KIND
def test_cached_steps_agree_with_one_pass_in_any_order(bases, family, changes):
    model, rng = permutation_model(bases, family, **changes), random.Random(0)
    rows = [[rng.randrange(9, 13) for _ in range(length)] for length in (19, 6, 11)]
    orders = [rng.sample(range(len(ids)), 6) for ids in rows]
    for ids, order, found in zip(rows, orders, decoded(model, rows, orders), strict=True):
        close(found, permlm.LanguageModel(model).log_probs(ids, order), 1e-4)


@pytest.mark.parametrize("family", CONFIGS)
def test_the_forward_score_of_a_prefix_does_not_depend_on_what_follows(bases, family):
    lm = permlm.LanguageModel(permutation_model(bases, family))
    short, long = ([x.log_prob for x in lm.score(text, per_token=True).tokens] for text in ("the cat", TEXT))
    close(short[:-1], long[: len(short) - 1], 1e-4)


@pytest.mark.parametrize("family", DECODERS)
def test_a_converted_decoder_starts_equal_to_the_original_from_left_to_right(bases, family):
    ids = [0, *(original := permlm.load(bases / family)).tokenizer.encode(TEXT)]
    ours = permlm.LanguageModel(permutation_model(bases, family)).log_probs(ids, range(1, len(ids)))
    close(ours, original.log_probs(ids, range(1, len(ids))), 1e-4)


@pytest.mark.parametrize("family", MASKED)
def test_with_placeholders_the_first_target_is_the_masked_models_own_prediction(bases, family):
    ids, order = [2, *range(5, 13), 3], [4, 2, 5]
    ours = permlm.LanguageModel(permutation_model(bases, family)).log_probs(ids, order)[0]
    close(ours, permlm.load(bases / family).log_probs(ids, order)[0], 1e-4)


@pytest.mark.parametrize("family", ["modernbert", "gpt2", "mistral", "qwen3"])
def test_kernels_and_adapters_match_the_plain_network_with_gradients(bases, family, kernel):
    network, batch, results = permutation_model(bases, family).network, replace(random_batch(0), segments=None), []
    add_adapters(network, 2)
    for name, weight in network.named_parameters():
        if name.endswith(("lora_up.weight", "right_gate")):
            weight.data.normal_(std=0.3)
    for name in ("plain", kernel):
        results.append([x.clone() for x in gradients(with_kernel(network, name), batch, None)])
    for plain, fast in zip(*results, strict=True):
        close(fast, plain, 1e-4 * max(1, plain.abs().max().item()))
    with torch.autocast("cpu", torch.bfloat16):
        half = gradients(network, batch, None)
    assert F.cosine_similarity(*(torch.cat([x.flatten() for x in side]) for side in (half, results[0])), dim=0) > 0.97


@pytest.mark.parametrize("family", ["modernbert", "xlm-roberta", *DECODERS])
def test_a_family_is_converted_used_exported_and_fine_tuned(tmp_path, bases, corpus, cli, family):
    lm = permlm.pretrain(corpus, tmp_path / "run", init=bases / family, steps=2, batch_size=5, add_tokens="crêpes")
    config = lm.network.config
    assert (config.placeholders, config.query_start) == ((False, "left") if family in DECODERS else (True, "mask"))
    best = lm.fill("the <mask:1-2> drinks <mask>.")[0]
    close(best.log_prob, joint(lm, best.ids, best.targets).sum(), 1e-4)
    assert lm.generate("the", 30, min_tokens=30, suffix=" cat") and lm.embed(TEXT * 9).shape == (16,)
    assert cli("explain", "the cat", "--model", tmp_path / "run", "--cut", 1)[0] == 0
    lm.export(tmp_path / "out", "transformers")
    for again in (permlm.load(tmp_path / "run"), permlm.load(tmp_path / "out")):
        close(again.score(TEXT * 4, "random").log_prob, lm.score(TEXT * 4, "random").log_prob, 1e-3)

    (data := tmp_path / "data.csv").write_text(
        "text,label\n" + "".join(f"the cat{' milk' * n},{n * 2.5 + 9}\n" for n in range(9))
    )
    tuned = permlm.finetune(bases / family, data, "regress", tmp_path / "tuned", steps=2)
    tuned.export(out := tmp_path / "head", "transformers")
    peer, tokenizer = hf.AutoModelForSequenceClassification.from_pretrained(out), hf.AutoTokenizer.from_pretrained(out)
    close(tuned.predict(TEXT)["value"], peer(**tokenizer(TEXT, return_tensors="pt")).logits[0, 0], 1e-3)


@pytest.mark.parametrize("family", ["modernbert", "qwen2"])
def test_onnx_holds_local_windows_and_a_decoders_mask(tmp_path, family):
    import onnxruntime

    peer, _ = saved(tmp_path / "in", family, hf.AutoModel)
    permlm.load(tmp_path / "in").export(tmp_path / "out", "onnx")
    session, ids = onnxruntime.InferenceSession(tmp_path / "out" / "model.onnx"), torch.randint(5, 13, (2, 23))
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "token_type_ids": torch.zeros_like(ids)}
    close(session.run(None, {name: x.numpy() for name, x in inputs.items()})[0], peer(ids).last_hidden_state, 1e-4)


def test_a_decoder_goes_on_from_left_to_right_but_cannot_be_masked(tmp_path, bases, corpus):
    lm = permlm.pretrain(corpus, tmp_path / "run", init=bases / "llama", objective="clm", steps=1, batch_size=2)
    assert "clm" in repr(lm) and lm.network.config.query_start != "left"
    with pytest.raises(permlm.UnsupportedError, match="no mask token"):
        permlm.pretrain(corpus, tmp_path / "other", init=bases / "llama", objective="mlm")
