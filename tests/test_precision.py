"""Answering in float32, bf16 and int8: whole layers in one call, packed tokens, and weights that are rounded once."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from helpers import close, json_rows, letters, random_batch, random_model, with_kernel
from hypothesis import given, settings
from hypothesis import strategies as st

import permlm
from permlm import Batch, Memory
from permlm.api import LanguageModel
from permlm.engine.modes import answering
from permlm.formats.families import FAMILIES
from permlm.kernels.cpu import native
from permlm.kernels.cpu.native import layer, library
from permlm.kernels.precision import answering_in
from permlm.kernels.quantisation import int8_matrix, linear_in_int8

NATIVE = pytest.mark.usefixtures("compiled_kernels")
SHAPES = {
    "modernbert": {"local_layers": (1,), "local_window": 3},
    "mistral": {"n_key_heads": 1, "local_layers": (0, 1), "local_window": 4},
    "qwen3": {"n_heads": 4, "n_key_heads": 2},
}


def placed(precision, family="xlnet", **changes):
    objective = "clm" if FAMILIES[family].architecture.get("causal") else "plm"
    model = random_model(objective, "abcdefghijkl", family=family, **SHAPES.get(family, {}) | changes)
    return model.place(torch.device("cpu"), precision)


def by_blocks(x, n_levels):
    """The definition, one block at a time and in float64."""
    blocks = [(block, block.abs().amax(-1, keepdim=True).clamp(min=1e-30)) for block in x.split(64, -1)]
    return torch.cat(
        [(x * (torch.tensor(n_levels) / peak)).round().double() * peak / n_levels for x, peak in blocks], -1
    )


@NATIVE
@settings(max_examples=80)
@given(
    rows=st.integers(1, 20) | st.integers(120, 200),
    depth=st.integers(1, 200) | st.just(1000),
    n_out=st.integers(1, 70),
    threads=st.sampled_from([1, 3]),
)
def test_products_with_rounded_weights_match_their_definitions(rows, depth, n_out, threads):
    torch.manual_seed(0)
    torch.set_num_threads(threads)
    x, weight, bias = torch.randn(rows, depth + 1)[:, 1:], torch.randn(n_out, depth), torch.randn(n_out)
    x[0], weight[0] = x[0].sign(), weight[0].sign()  # every byte at its limit
    with answering_in(torch.bfloat16):
        close(native.linear(x, weight, bias), F.linear(x.bfloat16().double(), weight.bfloat16().double()) + bias, 2e-4)
    with answering_in(torch.int8):
        close(native.linear(x, weight, bias), F.linear(by_blocks(x, 63), by_blocks(weight, 127)) + bias, 2e-4)
        close(native.linear(x * 0, weight, None), torch.zeros(rows, n_out), 0)
        for spikes in ([depth // 2, depth - 1], range(0, depth, 17)):  # the second are as many as there can be
            spiked = x.clone().index_fill(1, torch.tensor(spikes), -1e3)
            ratios = spiked.abs() / spiked.abs().mean(1, keepdim=True)
            outliers = spiked * (ratios > 16)
            if (ratios - 16).abs().min() > 1e-3:
                exact = F.linear(by_blocks(spiked - outliers, 63) + outliers, by_blocks(weight, 127))
                close(native.linear(spiked, weight, None), exact, 0.05)
    x[-1, -1] = torch.nan
    for dtype in (torch.bfloat16, torch.int8):
        with answering_in(dtype):
            assert native.linear(x, weight, None).isnan().all(1).tolist() == [False] * (rows - 1) + [True]


@pytest.mark.parametrize("shape", [(0,), (1,), (2, 4), (3, 5)])
@pytest.mark.parametrize(("n_out", "depth"), [(1, 3), (37, 64), (1030, 200)])
def test_without_the_compiled_kernels_int8_multiplies_by_the_same_rounded_weights(shape, n_out, depth):
    x, weight, bias = torch.randn(*shape, depth), torch.randn(n_out, depth), torch.randn(n_out)
    matrix, exact = int8_matrix(weight), F.linear(x.double(), by_blocks(weight, 127)) + bias
    found, tolerance = linear_in_int8(x, matrix, bias), 1e-5 if shape == (3, 5) else 1e-2  # few inputs go through bf16
    assert matrix.levels.dtype == torch.int8 and found.shape == exact.shape
    assert (found - exact).norm() <= tolerance * (exact - bias).norm()


def test_in_int8_a_huge_feature_does_not_magnify_the_rounding_of_the_logits(kernel):
    model, states = placed("int8", "gpt2", width=128, head_width=64), torch.randn(3, 128)
    model.network.embeddings.tokens.weight.data[:, 5] *= 0.01
    states[1, 5] = 1000
    with answering(model):
        errors = (model.network.logits(states) - states @ model.network.embeddings.tokens.weight.T).norm(dim=1)
    assert errors[1] < 3 * errors[0]


@NATIVE
@pytest.mark.parametrize("with_content", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_whole_layers_match_the_plain_ones_and_skip_padding(monkeypatch, family, with_content):
    model, calls, call = placed("fp32", family), [], layer.call
    monkeypatch.setattr(layer, "call", lambda *structs: calls.append(structs[2].longs[0]) or call(*structs))
    batch = random_batch(0, length=23)
    real = torch.arange(23) <= torch.maximum(batch.targets.amax(1), torch.tensor([22, 5, 5]))[:, None]
    real[0, :2] = False
    segments = batch.segments if model.network.config.has_segments else None
    batch = Batch(batch.tokens, batch.ranks, batch.targets.clamp(min=2), segments=segments, real=real)
    memory = Memory(torch.randn(2, 3, 9, 16), torch.rand(3, 9) < 0.7) if family == "xlnet" else None
    plain = with_kernel(copy.deepcopy(model.network), "plain")(batch, memory, with_content=with_content)
    with answering(model):
        fast = model.network(batch, memory, with_content=with_content)
    assert calls == [real.sum()] * 2
    close(fast.query, plain.query, 5e-5)
    if with_content:
        close(fast.content[real], plain.content[real], 5e-5)


@NATIVE
def test_a_hook_inside_a_layer_is_still_called():
    lm, seen = LanguageModel(placed("fp32", "llama")), []
    before = lm.score("abc").log_prob
    lm.network.layers[1].attention.value.register_forward_hook(lambda *_: seen.append(1))
    close(lm.score("abc").log_prob, before)
    assert seen


@NATIVE
@pytest.mark.parametrize("family", ["xlnet", "bert", "modernbert", "qwen3"])
def test_int8_is_nearer_to_float32_without_the_compiled_kernels_which_round_the_inputs_too(monkeypatch, capsys, family):
    text = letters(30)
    fast, exact = (
        LanguageModel(placed(precision, family)).embed_tokens(text).vectors for precision in ("int8", "fp32")
    )
    assert not capsys.readouterr().err
    monkeypatch.setattr(library, "LIBRARY", None)
    plain = LanguageModel(placed("int8", family)).embed_tokens(text).vectors
    assert "saves memory but not time" in capsys.readouterr().err
    assert 0 < abs(plain - exact).mean() < abs(fast - exact).mean() < 0.06


@pytest.mark.parametrize("precision", ["int8", "bf16"])
@pytest.mark.parametrize("family", ["xlnet", "modernbert", "gpt2"])
def test_no_target_leaks_and_results_stay_near_float32(kernel, precision, family):
    lm, exact = LanguageModel(placed(precision, family)), LanguageModel(placed("fp32", family))
    ids, order = lm.tokenizer.encode(letters(12)), range(4, 12) if family == "gpt2" else [7, 2, 9, 0, 4]
    found = lm.log_probs(ids, order)
    assert 0 < (found - exact.log_probs(ids, order)).abs().mean() < 0.05
    for step, target in enumerate(order):
        changed = lm.log_probs([*ids[:target], lm.tokenizer.encode("l")[0], *ids[target + 1 :]], order)
        assert torch.equal(changed[: step + 1], found[: step + 1])


def test_in_int8_a_result_does_not_depend_on_its_batch_or_on_the_cache():
    lm, texts = LanguageModel(placed("int8", "llama")), [letters(n, n) for n in (3, 20, 9, 14)]
    tolerance = 1e-2 if native.is_built() else 3e-2  # PyTorch's product takes few rows in bf16, and many in float32
    close([x.log_prob for x in lm.score(texts)], [lm.score(text).log_prob for text in texts], tolerance)
    for found in lm.fill("ab<mask:4>"):
        close(found.log_prob, lm.score(found.fills[0], context="ab").log_prob, tolerance)


@pytest.mark.parametrize("precision", ["int8", "bf16"])
def test_weights_stay_float32_and_changes_to_them_are_followed(tmp_path, precision):
    model, tokens = placed(precision), torch.tensor([[9, 10, 11]])
    lm, exact = LanguageModel(model), LanguageModel(placed("fp32"))
    before = lm.score("abc")
    lm.save(tmp_path / "saved")
    assert permlm.load(tmp_path / "saved", device="cpu").score("abc") == exact.score("abc") != before
    assert torch.equal(lm.network(Batch(tokens)).content, exact.network(Batch(tokens)).content)
    assert pickle.loads(pickle.dumps(lm)).score("abc") == before

    def follows():
        return lm.score("abc") == pickle.loads(pickle.dumps(lm)).score("abc") != before

    with torch.no_grad():
        lm.network.layers[0].contract.weight.mul_(2)
    assert follows()
    lm.network(Batch(tokens)).content.square().sum().backward()
    lm.network.layers[0].expand.weight.data.mul_(2)
    assert follows()


@NATIVE
def test_a_processor_with_a_matrix_unit_leaves_many_rows_to_pytorch(monkeypatch):
    lm, text = LanguageModel(placed("bf16", "bert")), letters(40)
    monkeypatch.setattr(native, "has_matrix_unit", lambda: False)
    ours = lm.embed(text)
    monkeypatch.setattr(native, "has_matrix_unit", lambda: True)
    assert 0 < abs(lm.embed(text) - ours).max() < 0.03


@NATIVE
@pytest.mark.parametrize("family", ["xlnet", "modernbert"])
def test_training_in_bf16_attends_in_float32_and_has_the_plain_gradients(monkeypatch, family):
    network, batch, calls, attend = placed("fp32", family).network, random_batch(0, length=23), [], native.attend
    batch = Batch(batch.tokens, batch.ranks, batch.targets)
    monkeypatch.setattr(native, "attend", lambda *given: calls.append(given[0][0].dtype) or attend(*given))

    def gradient(network, in_bf16):
        with torch.autocast("cpu", torch.bfloat16, enabled=in_bf16):
            network(batch).query.sin().sum().backward()
        return torch.cat([weight.grad.flatten() for weight in network.parameters() if weight.grad is not None])

    plain = gradient(with_kernel(copy.deepcopy(network), "plain"), False)
    assert 0 < (gradient(network, True) - plain).norm() < 0.05 * plain.norm()
    assert calls == [torch.float32] * 2


def test_commands_take_int8(run, cli):
    assert json_rows(cli("fill", run, "The cat drinks <mask>.", "--precision", "int8", "--json")[1])[0]["fills"] == [
        "milk"
    ]
    assert cli("generate", run, "The cat", "--max-tokens", 2, "--precision", "int8")[1] == "The cat drinks milk\n"


def test_an_onnx_export_in_int8_has_whole_weights_and_does_not_depend_on_its_batch(tmp_path):
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    lm = LanguageModel(placed("int8", "bert", width=64, head_width=32, ff_width=128, n_layers=1))
    lm.export(tmp_path / "out", "onnx")
    assert [node.op_type for node in onnx.load(tmp_path / "out/model.onnx").graph.node].count("MatMulNBits") == 6
    session, ids = runtime.InferenceSession(tmp_path / "out/model.onnx"), torch.randint(9, 20, (3, 12))

    def states(ids):
        return session.run(None, {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0})[0]

    together = torch.from_numpy(states(ids.numpy()))
    close(together[:1], states(ids[:1].numpy()), 1e-3)
    assert torch.cosine_similarity(together, lm.network(Batch(ids)).content, dim=2).min() > 0.97
