"""Work on pretrained models for speed.py, each beside the library that people use for it when they want speed."""

import csv
import json
import subprocess
import tempfile
import timeit
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers
from workloads import Seconds, Work, forward_flops

import permlm
from permlm.engine.modes import answering

BERT, MINILM = "google-bert/bert-base-uncased", "sentence-transformers/all-MiniLM-L6-v2"
SMOLLM, MODERNBERT = "HuggingFaceTB/SmolLM2-135M", "answerdotai/ModernBERT-base"
BATCHES = [4, 8, 16, 32, 64]
TEXT = (Path(__file__).parents[2] / "LICENSE").read_text(encoding="utf-8")
PROMPT_TOKENS, NEW_TOKENS = 32, 64


def fused_bert(bert):
    """Built from ONNX Runtime's own fused operators, which its optimiser finds only in some exports."""
    from onnx import TensorProto, helper, numpy_helper

    nodes, weights = [], []

    def op(kind, *inputs, n_outputs=1, **attributes):
        names = [x if isinstance(x, str) else f"w{len(nodes)}.{number}" for number, x in enumerate(inputs)]
        given = ((x, name) for x, name in zip(inputs, names, strict=True) if not isinstance(x, str))
        weights.extend(numpy_helper.from_array(x.detach().contiguous().numpy(), name) for x, name in given)
        outputs, domain = [f"x{len(nodes)}.{n}" for n in range(n_outputs)], "" if kind == "MatMul" else "com.microsoft"
        nodes.append(helper.make_node(kind, names, outputs, f"n{len(nodes)}", domain=domain, **attributes))
        return outputs[0]

    def added(x, inner, block):
        update, norm = op("MatMul", inner, block.dense.weight.T), block.LayerNorm
        return op("SkipLayerNormalization", update, x, norm.weight, norm.bias, block.dense.bias, epsilon=norm.eps)

    tables, norm = bert.embeddings, bert.embeddings.LayerNorm
    positions = tables.position_embeddings.weight + tables.token_type_embeddings.weight[0]
    looked_up = "ids", "", tables.word_embeddings.weight, positions, "", norm.weight, norm.bias
    x = op("EmbedLayerNormalization", *looked_up, n_outputs=2, epsilon=norm.eps)
    for layer in bert.encoder.layer:
        own, expand = layer.attention.self, layer.intermediate.dense
        weight, bias = (
            torch.cat([getattr(m, name) for m in (own.query, own.key, own.value)]) for name in ("weight", "bias")
        )
        x = added(x, op("Attention", x, weight.T, bias, num_heads=own.num_attention_heads), layer.attention.output)
        x = added(x, op("BiasGelu", op("MatMul", x, expand.weight.T), expand.bias), layer.output)
    ends = [
        [helper.make_tensor_value_info(*end)]
        for end in (("ids", TensorProto.INT32, ["B", "T"]), (x, TensorProto.FLOAT, None))
    ]
    versions = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(helper.make_graph(nodes, "bert", *ends, weights), opset_imports=versions, ir_version=8)


def onnx_session(graph, precision):
    import onnxruntime
    from onnx import TensorProto
    from onnxruntime.quantization import quantize_dynamic

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or it would slow the other side's turn
    if precision != "int8":
        return onnxruntime.InferenceSession(graph.SerializeToString(), options)
    with tempfile.TemporaryDirectory() as folder:
        how = {"per_channel": True, "reduce_range": True, "extra_options": {"DefaultTensorType": TensorProto.FLOAT}}
        quantize_dynamic(graph, path := Path(folder, "bert.onnx"), ["MatMul", "Attention"], **how)
        return onnxruntime.InferenceSession(path, options)


def bert_encoding(setting, precision):
    lm = permlm.load(BERT, device="cpu", precision=precision)
    model, peer = lm._model, transformers.AutoModel.from_pretrained(BERT, add_pooling_layer=False).eval()
    text_ids = np.reshape(lm.tokenizer.encode(TEXT)[: 8 * 126], (8, 126))
    ids = torch.tensor([lm.tokenizer.pack(row).ids for row in text_ids.tolist()])
    ours = answering(model)(lambda: model.network(permlm.Batch(ids)).content)
    theirs = torch.inference_mode()(lambda: peer(ids).last_hidden_state)
    exact = theirs()
    if precision == "bf16":
        peer.bfloat16()
    else:
        session = onnx_session(fused_bert(peer), precision)

        def theirs():
            return torch.from_numpy(session.run(None, {"ids": ids.int().numpy()})[0])

    def closeness(states):
        tokens, texts = (
            torch.cosine_similarity(x(states.float()), x(exact), dim=-1) for x in (torch.clone, lambda x: x.mean(1))
        )
        return f"texts {texts.min():.4f}, tokens {tokens.min():.3f}, mean {tokens.mean():.4f}"

    note = f"least cosine to float32: ours {closeness(ours())}; theirs {closeness(theirs())}"
    name = "transformers bf16" if precision == "bf16" else f"ONNX Runtime {precision}"
    return Work(ours, theirs, 8 * forward_flops(model.network.config, 128), peer=name, note=note)


def sentences(setting, count):
    if setting.sentences is None:
        words, lengths = TEXT.split(), np.random.default_rng(0).gamma(4.4, 4.4, count).astype(int) + 1
        return [" ".join(words[start : start + length]) for start, length in enumerate(lengths)]
    rows = csv.DictReader(permlm.read_lines(setting.sentences), delimiter="\t", quoting=csv.QUOTE_NONE)
    return [row["sentence"] for row in rows][:count]


def mask_filling(setting, count=64):
    """The middle word of each sentence, cut to 12 words, is hidden. The pipeline gets its fastest batch size."""
    cut = [words[:12] for text in sentences(setting, 4 * count) if len(words := text.split()) >= 6][:count]
    texts = [" ".join([*words[: len(words) // 2], "[MASK]", *words[len(words) // 2 + 1 :]]) for words in cut]
    lm = permlm.load("english", device="cpu")
    peer = transformers.pipeline("fill-mask", MODERNBERT, device="cpu", dtype=torch.float32)
    peer(texts[:8], batch_size=8)
    times = {size: min(timeit.repeat(partial(peer, texts, batch_size=size), number=1, repeat=2)) for size in BATCHES}
    best = min(times, key=times.get)
    found, theirs = lm.fill(texts), peer(texts, batch_size=best)
    n_alike = sum(x[0].fills[0] == y[0]["token_str"].strip() for x, y in zip(found, theirs, strict=True))
    note = f"the pipeline's best batch size is {best}; {n_alike} of {len(texts)} best fillings are the same"
    flops = sum(forward_flops(lm.network.config, len(filling.ids)) for filling, *_ in found)
    return Work(partial(lm.fill, texts), partial(peer, texts, batch_size=best), flops, peer="fill-mask", note=note)


def sentence_embedding(setting, count=872):
    from sentence_transformers import SentenceTransformer

    texts = sentences(setting, count)
    lm, peer = permlm.load(MINILM, device="cpu"), SentenceTransformer(MINILM, device="cpu")
    flops = sum(forward_flops(lm.network.config, len(lm.tokenizer.encode(text)) + 2) for text in texts)
    note = f"largest difference: {np.abs(lm.embed(texts[:64]) - peer.encode(texts[:64])).max():.0e}"
    return Work(lambda: lm.embed(texts), lambda: peer.encode(texts), flops, peer="sentence-transformers", note=note)


def writing(precision):
    """A greedy generation, the prompt's ids, and the arithmetic."""
    lm = permlm.load(SMOLLM, device="cpu", precision=precision)
    prompt = lm.tokenizer.decode(lm.tokenizer.encode(" ".join(TEXT.split()))[: PROMPT_TOKENS - 1])
    flops = 2 * sum(weight.numel() for weight in lm.network.parameters()) * (PROMPT_TOKENS + NEW_TOKENS)
    ids = [lm.tokenizer.special.cls, *lm.tokenizer.encode(prompt)]
    return lambda: lm.generate(prompt, NEW_TOKENS, min_tokens=NEW_TOKENS), ids, flops


def decoder_generation(setting, precision):
    ours, ids, flops = writing(precision)
    if precision == "bf16":
        return Work(ours, writing("fp32")[0], flops, peer="permlm fp32")
    peer = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    how = {"do_sample": False, "max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS}
    return Work(ours, lambda: peer.generate(torch.tensor([ids]), **how), flops, peer="transformers fp32")


def ctranslate2_generation(setting, precision):
    import ctranslate2

    ours, ids, flops = writing(precision)
    with tempfile.TemporaryDirectory() as folder:
        ctranslate2.converters.TransformersConverter(SMOLLM).convert(folder, force=True)
        kind = {"fp32": "float32", "int8": "int8"}[precision]
        peer = ctranslate2.Generator(folder, compute_type=kind, intra_threads=torch.get_num_threads())
    prompt = transformers.AutoTokenizer.from_pretrained(SMOLLM).convert_ids_to_tokens(ids)
    how = {"max_length": NEW_TOKENS, "min_length": NEW_TOKENS, "include_prompt_in_result": False}
    return Work(ours, lambda: peer.generate_batch([prompt], **how), flops, peer=f"CTranslate2 {precision}")


def write_gguf(path, precision):
    """SmolLM2's weights for llama.cpp. They are for timing alone: q and k are not put into its order of features."""
    import gguf

    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("no_vocab")
    for name, value in {
        "vocab_size": config.vocab_size,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "block_count": config.num_hidden_layers,
        "feed_forward_length": config.intermediate_size,
        "head_count": config.num_attention_heads,
        "head_count_kv": config.num_key_value_heads,
        "layer_norm_rms_eps": config.rms_norm_eps,
    }.items():
        getattr(writer, f"add_{name}")(value)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        kind = gguf.GGMLQuantizationType["Q8_0" if precision == "int8" and weight.ndim == 2 else "F32"]
        data = gguf.quantize(weight.detach().numpy(), kind)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), data, raw_dtype=kind)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()


def llama_cpp_generation(setting, precision):
    """llama-bench times itself, without loading, tokenising or choosing tokens."""
    (ours, _, flops), folder = writing(precision), tempfile.TemporaryDirectory()
    command = ["llama-bench", "-m", path := Path(folder.name, "model.gguf")]
    command += f"-p 0 -n 0 -pg {PROMPT_TOKENS},{NEW_TOKENS} -r 2 -t {torch.get_num_threads()} -o json".split()
    write_gguf(path, precision)

    def theirs():
        return Seconds(
            min(json.loads(subprocess.run(command, capture_output=True, check=True).stdout)[0]["samples_ns"]) / 1e9
        )

    return Work(ours, theirs, flops, close=folder.cleanup, peer=f"llama.cpp {precision}")
