"""The compiled kernels against PyTorch in float64, and the index where they have to stand aside."""

import copy
import platform
import shutil
import sysconfig
from dataclasses import replace
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from helpers import close, random_network, with_kernel
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

from permlm import Batch, Memory
from permlm.kernels import apply_kernels
from permlm.kernels.cpu import native
from permlm.kernels.cpu.native import library
from permlm.model.attention import AttentionLayout
from permlm.model.cache import KeyValues
from permlm.model.config import ACTIVATIONS
from permlm.model.ranks import HIDDEN, TokenIndex

NATIVE = pytest.mark.usefixtures("compiled_kernels")
SEED, THREADS = st.integers(0, 10**6), st.sampled_from([1, 2, 3])


def test_installation_builds_the_kernels_where_it_can():
    compiler = (sysconfig.get_config_var("CC") or "none").split()[0]
    if (platform.system(), platform.machine()) != ("Linux", "x86_64") or not (
        "gcc" in compiler and shutil.which(compiler)
    ):
        pytest.skip("needs GCC on x86-64 Linux")
    for name in ("_kernels", "_kernels_avx512"):
        assert find_spec(f"permlm.kernels.cpu.native.{name}"), "`pip install -v` shows why they did not compile"


@pytest.mark.parametrize(
    ("wish", "capability", "has_vnni", "used"),
    [
        ("", "AVX2", False, "_kernels"),
        ("0", "AVX2", False, None),
        ("", "AVX512", True, "_kernels_avx512"),
        ("avx2", "AVX512", True, "_kernels"),
        ("", "AVX512", False, None),
        ("1", "AVX512", False, "_kernels"),
        ("1", "DEFAULT", False, None),
    ],
)
def test_the_widest_kernels_that_suit_the_processor_are_chosen(monkeypatch, wish, capability, has_vnni, used):
    monkeypatch.setenv("PERMLM_NATIVE", wish)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    monkeypatch.setattr(library, "_open", lambda name: SimpleNamespace(name=name, has_avx512=lambda: has_vnni))
    assert getattr(library.load(), "name", None) == used


@NATIVE
@settings(max_examples=200)
@given(
    rows=st.integers(1, 20) | st.integers(120, 300),
    depth=st.integers(1, 100),
    n_out=st.integers(1, 120),
    layout=st.sampled_from(["contiguous", "padded", "transposed", "repeated"]),
    with_bias=st.booleans(),
    threads=THREADS,
)
def test_linear_matches_pytorch_at_any_shape_and_layout(rows, depth, n_out, layout, with_bias, threads):
    torch.manual_seed(0)
    torch.set_num_threads(threads)
    x = {
        "contiguous": torch.randn(rows, depth),
        "padded": torch.randn(1, rows, depth + 3)[..., 1:-2],
        "transposed": torch.randn(depth, rows).T,
        "repeated": torch.randn(depth).expand(rows, depth),
    }[layout]
    weight = torch.randn(depth, n_out).T if layout == "transposed" else torch.randn(n_out, depth)
    bias = torch.randn(n_out, 2)[:, 0] if with_bias else None
    close(native.linear(x, weight, bias), F.linear(x.double(), weight.double()) + (bias if with_bias else 0), 3e-5)


@NATIVE
@pytest.mark.parametrize("rows", [2, 100, 1100])
def test_long_sums_lose_only_a_few_bits(rows):
    torch.manual_seed(0)
    x, weight = torch.randn(rows, 3072), torch.randn(100, 3072)
    exact = F.linear(x.double(), weight.double())
    assert (native.linear(x, weight, None) - exact).std() < 6e-7 * exact.std()


@NATIVE
def test_linear_refuses_shapes_that_do_not_fit():
    for x, bias in [(torch.ones(2, 10), None), (torch.ones(2, 5), torch.ones(3))]:
        with pytest.raises(RuntimeError, match="does not fit"):
            native.linear(x, torch.ones(4, 5), bias)


@NATIVE
@pytest.mark.parametrize("name", ["relu", "gelu", "gelu_tanh", "silu"])
@pytest.mark.parametrize(("rows", "width"), [(1, 21), (20, 21), (130, 21), (130, 1024)])
def test_activations_match_pytorch_from_tiny_to_huge_and_keep_nan(name, rows, width):
    sizes = torch.linspace(1, 0.5, rows)[:, None]
    for weight in (torch.linspace(-12, 12, width), torch.logspace(-40, 38, width), -torch.logspace(-40, 38, width)):
        result, exact = (
            native.linear(sizes, weight[:, None], None, name),
            ACTIVATIONS[name]()((sizes * weight).double()),
        )
        torch.testing.assert_close(result.double(), exact, atol=4e-7, rtol=2e-7)
    assert native.linear(sizes * torch.nan, torch.ones(width, 1), None, name).isnan().all()


def attended(attention, layout, x, key, value, distance_key=None):
    return attention.attend(attention.heads(attention.query(x)), KeyValues(distance_key, key, value), layout)[0]


def random_index(rows, length, ranks, positions, with_segments):
    ranks = {
        "equal": torch.zeros(rows, length).long(),
        "rising": torch.arange(length).expand(rows, -1),
        "random": torch.randint(-1, 6, (rows, length)).masked_fill(torch.rand(rows, length) < 0.2, HIDDEN),
    }[ranks]
    positions = {
        "in a row": torch.arange(length) + torch.randint(-20, 20, (rows, 1)),
        "reversed": -torch.arange(length).expand(rows, -1),
        "random": torch.randint(-50, 50, (rows, length)),
    }[positions]
    return TokenIndex(ranks, positions, torch.randint(3, (rows, length)) if with_segments else None)


@NATIVE
@settings(max_examples=250)
@given(
    n_queries=st.integers(1, 4) | st.integers(1, 50) | st.integers(125, 150),
    n_keys=st.integers(1, 70),
    width=st.sampled_from([1, 4, 7, 18, 64]),
    max_distance=st.sampled_from([None, 0, 3, 20, 200]),
    ranks=st.sampled_from(["equal", "rising", "random"]),
    positions=st.sampled_from(["in a row", "reversed", "random"]),
    with_segments=st.booleans(),
    window=st.sampled_from([None, None, 0, 9]),
    seed=SEED,
    threads=THREADS,
)
def test_attention_matches_the_plain_one_with_gradients(
    n_queries, n_keys, width, max_distance, ranks, positions, with_segments, window, seed, threads
):
    torch.manual_seed(seed)
    torch.set_num_threads(threads)
    scheme = "absolute" if max_distance is None else "relative"
    network = random_network(seed=seed, head_width=width, positions=scheme)
    queries, keys = (random_index(2, n, ranks, positions, with_segments) for n in (n_queries, n_keys))
    layout = AttentionLayout(queries.strictly_earlier() if seed % 2 else queries, keys, max_distance or 0, n_queries)
    layout = replace(layout, window=window)
    distance_key = None if max_distance is None else torch.randn(3, 2 * max_distance + 5, width)[:, 2:-2]
    seen = [torch.randn(2, n_keys, 3, width).transpose(1, 2), torch.randn(2, 3, width, n_keys).mT, distance_key]
    x, results = torch.randn(2, n_queries, 16), []
    for kernel, dtype in (("compiled", torch.float32), ("plain", torch.float64)):
        inputs = [part.to(dtype).detach().requires_grad_() for part in (x, *seen) if part is not None]
        attention = with_kernel(network, kernel).layers[0].attention.to(dtype)
        result = attended(attention, layout, *inputs)
        wrt = [*inputs, *attention.parameters()]
        results.append([result, *torch.autograd.grad(result.sin().sum(), wrt, allow_unused=True)])
    for fast, plain in zip(*results, strict=True):
        assert (fast is None) == (plain is None)
        if plain is not None:
            close(fast, plain, 2e-5 * max(5, plain.abs().max().item()))


def kept_by_dropout(rows, heads, n_queries, n_keys, rate, seed):
    """Equal weights on one-hot values show the mask."""
    layout = AttentionLayout(*(random_index(rows, n, "equal", "in a row", False) for n in (n_queries, n_keys)), 0, 0)
    unit = torch.eye(n_keys).expand(rows, heads, -1, -1)
    torch.manual_seed(seed)
    return native.attend([torch.zeros(rows, heads, n_queries, n_keys), unit, unit], layout, rate) > 0


@NATIVE
@pytest.mark.parametrize("ranks", ["equal", "random"])
def test_attention_with_dropout_matches_the_plain_one_under_the_same_mask(monkeypatch, ranks):
    network, kept = random_network(dropout=0.3).train(), kept_by_dropout(2, 3, 37, 29, 0.3, seed=5)
    monkeypatch.setattr(F, "dropout", lambda weights, rate, *_: weights * kept / (1 - rate))
    queries, keys = (random_index(2, n, ranks, "in a row", True) for n in (37, 29))
    keys = replace(keys, ranks=keys.ranks.index_fill(1, torch.arange(3), 2 * HIDDEN))  # the groups start at key 3
    inputs = [torch.randn(shape).requires_grad_() for shape in [(2, 37, 16), (2, 3, 29, 4), (2, 3, 29, 4), (3, 121, 4)]]
    results = []
    for kernel in ("compiled", "plain"):
        attention = with_kernel(network, kernel).layers[0].attention
        torch.manual_seed(5)
        result = attended(attention, AttentionLayout(queries, keys, 60, 37), *inputs)
        learned = [*attention.biases.parameters(), attention.segment_keys]
        results.append([result, *torch.autograd.grad(result.sin().sum(), [*inputs, *learned])])
    for pair in zip(*results, strict=True):
        close(*pair, 5e-5)


@NATIVE
def test_dropout_drops_its_share_independently_along_every_axis():
    kept = torch.stack([kept_by_dropout(6, 6, 64, 64, 0.1, seed) for seed in range(6)]).double()
    close(kept.mean(), 0.9, 0.001)
    for axis, shift in [*((axis, 1) for axis in range(5)), (3, 8), (3, 16)]:
        close(((kept - 0.9) * (kept.roll(shift, axis) - 0.9)).mean() / 0.09, 0, 0.004)


@NATIVE
def test_attention_is_precise_takes_huge_scores_and_keeps_nan():
    torch.manual_seed(0)
    index = random_index(1, 64, "equal", "in a row", False)
    layout, scores, unit = AttentionLayout(index, index, 0, 64), -30 * torch.rand(64, 64), torch.eye(64)[None, None]
    scores.fill_diagonal_(0)

    def weights(scores):
        return native.attend([8 * unit, scores.T[None, None], unit], layout, 0.0)[0, 0]

    torch.testing.assert_close(weights(scores).double(), scores.double().softmax(-1), atol=0, rtol=8e-7)
    close(weights(scores * 1e30 + 1e10), torch.eye(64), 0)
    scores[3, 7] = torch.nan
    assert weights(scores)[3].isnan().all()


@NATIVE
@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 3, 21), (1, 30, 768)])
@pytest.mark.parametrize("mean", [0, 30])
def test_norm_matches_pytorch(shape, mean):
    torch.manual_seed(0)
    x, update = torch.randn(shape) + mean, torch.randn(shape[::-1]).permute(2, 1, 0)
    for norm in (nn.LayerNorm(shape[2], 0.01), nn.LayerNorm(shape[2], bias=False), nn.RMSNorm(shape[2], 0.01)):
        for weight in norm.parameters():
            weight.data.normal_()
        close(native.norm_of_sum(x, update, norm), norm.double()(x.double() + update), 6e-6 + 2e-7 * mean)


@NATIVE
@pytest.mark.parametrize("changes", [{}, {"clamp_len": 5, "activation": "relu"}, {"positions": "absolute"}])
def test_a_network_uses_every_kernel_and_matches_the_plain_one(monkeypatch, changes):
    network, called = random_network(**changes), set()
    ranks = torch.stack([torch.randperm(50) for _ in range(3)])
    real = torch.arange(50) < torch.tensor([[50], [45], [50]])
    batch = Batch(torch.randint(20, (3, 50)), ranks, torch.arange(0, 45, 2).expand(3, -1), None, ranks % 2, real)
    memory = Memory(torch.randn(2, 3, 9, 16), torch.rand(3, 9) < 0.7) if network.config.relative else None
    plain = with_kernel(copy.deepcopy(network).double(), "plain")
    wanted = plain(batch, memory and Memory(memory.states.double(), memory.real), with_content=True)

    real_library = library.LIBRARY

    class Watched:
        def __getattr__(self, name):
            called.add(name)
            return getattr(real_library, name)

    monkeypatch.setattr(library, "LIBRARY", Watched())
    with torch.no_grad():
        output = network(batch, memory, with_content=True)
        close(network.logits(output.query), plain.logits(wanted.query))
    close(output.content, wanted.content)
    assert called == {"attend", "dense", "norm_of_sum"}
    network(batch, memory).query.sum().backward()
    assert "attend_back" in called


@NATIVE
@pytest.mark.parametrize("form", [torch.clone, torch.Tensor.int, lambda x: x / 100])
def test_ranks_may_come_in_any_form_and_be_refilled_before_the_backward_pass(form):
    network, tokens, results = random_network(), torch.randint(20, (2, 20)), []
    for kernel in ("compiled", "plain"):
        with_kernel(network, kernel)
        ranks = form(torch.arange(20).repeat(2, 1))
        content = network(Batch(tokens, ranks)).content
        ranks.zero_()
        results.append([content, *torch.autograd.grad(content.sin().sum(), network.embeddings.tokens.weight)])
    for pair in zip(*results, strict=True):
        close(*pair, 1e-4)


@NATIVE
def test_not_a_bit_depends_on_the_number_of_threads():
    network, batch, results = random_network(), Batch(torch.randint(20, (2, 200))), []
    shapes = [(2, 3, 200, 4)] * 3 + [(3, 41, 4), (3, 4), (3, 4), (3, 4), (2, 3, 4)]
    operands, index = [torch.randn(shape).requires_grad_() for shape in shapes], batch.index()
    for threads in (1, 3):
        torch.set_num_threads(threads)
        torch.manual_seed(0)
        result = native.attend(operands, AttentionLayout(index, index, 20, 200), 0.1)
        with torch.no_grad():
            content = network(batch).content
        results.append([content, result, *torch.autograd.grad(result, operands[:3], torch.ones_like(result))])
    assert all(torch.equal(*pair) for pair in zip(*results, strict=True))


@NATIVE
@pytest.mark.filterwarnings("ignore:.*torch.jit:DeprecationWarning", "ignore:.*torch.jit:FutureWarning")
@torch.no_grad()
def test_tools_that_watch_pytorch_still_see_the_work():
    layer, x, other = nn.Linear(5, 4), torch.randn(300, 5), torch.randn(300, 5)
    apply_kernels(layer)
    wanted = F.linear(other, layer.weight, layer.bias)
    close(torch.jit.trace(layer, x, check_trace=False)(other), wanted)
    close(torch.export.export(layer, (x,)).module()(other), wanted)
    close(torch.compile(layer, backend="eager", fullgraph=True)(other), wanted)
    close(torch.vmap(layer)(torch.stack([x, other]))[1], wanted)
    with forward_ad.dual_level():
        close(forward_ad.unpack_dual(layer(forward_ad.make_dual(x, other))).tangent, wanted - layer.bias)
    with FlopCounterMode(display=False) as counter:
        layer(x)
    assert counter.get_total_flops() == 2 * 300 * 5 * 4
    with torch.autocast("cpu", torch.bfloat16):
        assert layer(x).dtype == torch.bfloat16
