"""A checkpoint gives transformers' result, or is refused with the name of what permlm does not follow."""

import json

import pytest
import safetensors.torch
import tokenizers
import torch
import transformers as hf
from checkpoints import CONFIGS, TEXT, WORDS, edit, language_model, saved
from helpers import close
from tokenizers import normalizers, processors

import permlm
from permlm.text.json_tokenizer import JsonTokenizer


@pytest.mark.parametrize(
    ("family", "file", "settings", "named"),
    [
        ("qwen3", "config", {"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ("llama", "config", {"is_causal": False}, "is_causal = False"),
        ("modernbert", "config", {"is_causal": True}, "is_causal = True"),
        ("bert", "config", {"is_decoder": True}, "is_decoder = True"),
        ("gpt2", "config", {"add_cross_attention": True}, "add_cross_attention = True"),
        ("llama", "config", {"rope_parameters": {"rope_theta": 9.0, "factor": 2}}, "rope_parameters.factor = 2"),
        ("bert", "tokenizer_config", {"tokenizer_class": "BertJapaneseTokenizer"}, "BertJapaneseTokenizer"),
        ("bert", "tokenizer_config", {"never_split": ["cat."]}, "never_split"),
        ("gpt2", "tokenizer_config", {"next_years_setting": 1}, "next_years_setting = 1"),
        ("llama", "adapter_config", {"peft_type": "LORA"}, "PEFT adapter"),
        *((family, "config", {"next_years_setting": 0}, "next_years_setting = 0") for family in CONFIGS),
    ],
)
def test_a_setting_that_is_neither_followed_nor_harmless_is_refused(tmp_path, family, file, settings, named):
    language_model(tmp_path, family)
    edit(tmp_path / f"{file}.json", **settings)
    with pytest.raises(permlm.UnsupportedError, match=named):
        permlm.load(tmp_path)


@pytest.mark.parametrize("family", ["bert", "gpt2", "xlnet"])
def test_the_defaults_that_older_transformers_wrote_out_are_harmless(tmp_path, family):
    language_model(tmp_path, family)
    expected = permlm.load(tmp_path).generate(TEXT, 3)
    older = {"is_decoder": False, "pruned_heads": {}, "output_past": True, "_num_labels": 2, "bad_words_ids": None}
    older |= {"num_beams": 1, "max_length": 20, "top_k": 50, "do_sample": False, "torch_dtype": "float32"}
    edit(tmp_path / "config.json", **older)
    (tmp_path / "generation_config.json").unlink(missing_ok=True)
    assert permlm.load(tmp_path).generate(TEXT, 3) == expected


def add_tensor(folder, name):
    weights = safetensors.torch.load_file(folder / "model.safetensors", backend="pread") | {name: torch.ones(16)}
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("qwen3", "model.layers.0.mlp.up_proj.weight_scale_inv"),
        ("mistral", "model.layers.1.self_attn.q_proj.bias"),
        ("bert", "bert.encoder.layer.0.attention.self.query.lora_A.weight"),
        ("gpt2", "value_head.weight"),
    ],
)
def test_a_tensor_that_has_no_place_is_refused(tmp_path, family, name):
    language_model(tmp_path, family)
    add_tensor(tmp_path, name)
    with pytest.raises(permlm.UnsupportedError, match=name):
        permlm.load(tmp_path)


def test_adapters_open_even_if_their_base_is_refused(tmp_path, corpus):
    """Earlier releases trained adapters over such checkpoints."""
    language_model(base := tmp_path / "base", "bert")
    permlm.pretrain(corpus, tmp_path / "run", init=base, lora=1, steps=1, seq_len=16, batch_size=2)
    expected = permlm.load(tmp_path / "run").score(TEXT).log_prob
    edit(base / "config.json", next_years_setting=1)
    edit(base / "tokenizer_config.json", tokenizer_class="BertJapaneseTokenizer")
    add_tensor(base, "value_head.weight")
    assert permlm.load(tmp_path / "run").score(TEXT).log_prob == expected


def generic_tokenizer(folder, backend, single, pair, **roles):
    """Saved under the class that takes tokenizer.json as it is."""
    added = [(token, backend.token_to_id(token)) for token in set(f"{single} {pair}".split()) if token[0] != "$"]
    backend.post_processor = processors.TemplateProcessing(single, pair, added)
    hf.PreTrainedTokenizerFast(tokenizer_object=backend, **roles).save_pretrained(folder)
    return hf.AutoTokenizer.from_pretrained(folder)


def word_backend(*special):
    vocabulary = {word: n for n, word in enumerate([*special, "<s>", "</s>", *WORDS[5:]])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary, unk_token="<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    return backend


def copies(folder):
    """The model as it opens, as permlm stores it, and as it is exported from there."""
    permlm.load(folder).save(ours := folder.with_name("ours"))
    permlm.load(ours).export(out := folder.with_name("out"), "transformers")
    return [permlm.load(each) for each in (folder, ours, out)]


def test_an_encoders_special_tokens_come_from_its_settings_and_not_from_their_spelling(tmp_path):
    """As in mmBERT, whose vocabulary has <s> as an HTML tag."""
    peer, _ = language_model(folder := tmp_path / "in", "modernbert")
    roles = {
        "pad_token": "<pad>",
        "unk_token": "<unk>",
        "cls_token": "<bos>",
        "sep_token": "<eos>",
        "mask_token": "<gap>",
    }
    backend = word_backend(*roles.values())
    theirs = generic_tokenizer(folder, backend, "<bos> $A <eos>", "<bos> $A <eos> $B <eos>", **roles)
    masked = theirs("the <gap> drinks", return_tensors="pt")
    expected = peer(**masked).logits[0, 2].log_softmax(0)[theirs.convert_tokens_to_ids("cat")].item()
    for lm in copies(folder):
        assert lm.encode(TEXT) == theirs.encode(TEXT)
        assert lm.tokenizer.pack(*lm.tokenizer.encode_batch([TEXT, "cat"])).ids == theirs.encode(TEXT, "cat")
        close(lm.fill("the <mask> drinks", candidates=["cat"])[0].log_prob, expected, 1e-4)
    exported = hf.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert exported.encode("the <gap>", "cat") == theirs.encode("the <gap>", "cat")
    assert exported.special_tokens_map == theirs.special_tokens_map


def test_an_encoder_whose_texts_have_another_frame_is_refused(tmp_path):
    language_model(tmp_path, "modernbert")
    generic_tokenizer(tmp_path, word_backend("<unk>", "<eos>"), "$A <eos>", "$A <eos> $B <eos>")
    with pytest.raises(permlm.UnsupportedError, match=r"post_processor puts \[\] before a text and \['<eos>'\] after"):
        permlm.load(tmp_path)


def test_an_end_token_that_a_decoders_tokenizer_appends_is_the_one_that_is_pooled(tmp_path):
    """As in Qwen3-Embedding."""
    peer, plain = saved(folder := tmp_path / "in", "qwen3", hf.AutoModel)
    end = "<|endoftext|>"
    theirs = generic_tokenizer(folder, plain.backend_tokenizer, f"$A {end}", f"$A $B {end}", eos_token=end)
    kinds = {"Transformer": "", "Pooling": "1_Pooling"}
    modules = [{"path": path, "type": f"sentence_transformers.models.{name}"} for name, path in kinds.items()]
    (folder / "modules.json").write_text(json.dumps(modules))
    edit(folder / "1_Pooling/config.json", pooling_mode_lasttoken=True)
    assert theirs.encode(TEXT)[-1] == 0 and theirs.encode(TEXT)[0] != 0
    expected = peer(**theirs(TEXT, return_tensors="pt")).last_hidden_state[0, -1].detach()
    for lm in copies(folder):
        close(lm.embed(TEXT), expected, 1e-4)
    assert hf.AutoTokenizer.from_pretrained(tmp_path / "out").encode(TEXT, "cat") == theirs.encode(TEXT, "cat")


def test_an_export_keeps_a_normaliser_that_berts_own_class_would_replace(tmp_path):
    _, plain = language_model(tmp_path / "in", "bert")
    permlm.load(tmp_path / "in").save(tmp_path / "changed")
    backend = tokenizers.Tokenizer.from_str(plain.backend_tokenizer.to_str())
    backend.normalizer = normalizers.Sequence([normalizers.Replace("…", "."), normalizers.BertNormalizer()])
    JsonTokenizer(backend.to_str().encode()).save(tmp_path / "changed")
    for lm in copies(tmp_path / "changed"):
        assert lm.encode("The CAT…") == plain.encode("the cat.")
    assert hf.AutoTokenizer.from_pretrained(tmp_path / "out").encode("The CAT…") == plain.encode("the cat.")


def written_by(peer, tokenizer, **options):
    prompt = torch.tensor([[0, *tokenizer.encode("the cat")]])
    return peer.generate(prompt, do_sample=False, max_new_tokens=12, **options)[0, prompt.shape[1] :].tolist()


def ascii_only(tokenizer):
    """The tokens that a random model must not write, if its text is to be compared."""
    return [n for n in range(300) if n >= len(tokenizer) or not tokenizer.decode(n).isascii() or n == 0]


def test_generation_follows_the_models_own_settings(tmp_path):
    peer, tokenizer = language_model(folder := tmp_path / "in", "llama")
    settings = {"suppress_tokens": ascii_only(tokenizer), "repetition_penalty": 1.7}
    unended = written_by(peer, tokenizer, **settings)
    edit(folder / "generation_config.json", **settings, eos_token_id=[0, unended[5]])
    expected = written_by(hf.AutoModelForCausalLM.from_pretrained(folder), tokenizer)
    assert expected == unended[:6]
    for lm in copies(folder):
        assert lm.generate("the cat", 12) == tokenizer.decode(expected)
    assert written_by(hf.AutoModelForCausalLM.from_pretrained(tmp_path / "out"), tokenizer) == expected


def test_a_generation_setting_that_is_not_followed_stops_only_generation(tmp_path):
    language_model(tmp_path, "gpt2")
    edit(tmp_path / "generation_config.json", num_beams=4)
    lm = permlm.load(tmp_path)
    assert lm.score(TEXT).log_prob < 0
    with pytest.raises(permlm.UnsupportedError, match="num_beams = 4"):
        lm.generate(TEXT)


def test_an_export_keeps_the_chat_template_and_the_pad_token(tmp_path):
    _, tokenizer = language_model(folder := tmp_path / "in", "llama")
    tokenizer.add_special_tokens({"pad_token": "<pad>", "additional_special_tokens": ["<user>"]})
    tokenizer.chat_template = "{% for m in messages %}<user>{{ m.content }}{{ eos_token }}\n{% endfor %}"
    tokenizer.padding_side = "left"
    tokenizer.save_pretrained(folder)
    edit(folder / "tokenizer_config.json", padding_side="left")
    copies(folder)
    exported, chat = hf.AutoTokenizer.from_pretrained(tmp_path / "out"), [{"role": "user", "content": TEXT}]
    assert exported.apply_chat_template(chat) == tokenizer.apply_chat_template(chat)
    assert exported([TEXT, "cat"], padding=True) == tokenizer([TEXT, "cat"], padding=True)
    assert hf.AutoConfig.from_pretrained(tmp_path / "out").pad_token_id == tokenizer.pad_token_id != 0
