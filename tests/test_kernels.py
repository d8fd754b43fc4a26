"""Every fast form against the plain part that it replaces, and the tools that must still work around them."""

import copy
import inspect
import pickle
import weakref
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import close, gradients, random_batch, random_network, with_kernel
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from permlm import Batch, Memory
from permlm.kernels import KERNELS, apply_kernels, remove_kernels
from permlm.kernels.cpu import tiled, tiles, vocabulary
from permlm.kernels.cpu.linear import linear
from permlm.kernels.operands import Terms
from permlm.kernels.wrappers import wrapped_layers
from permlm.model.attention import AttentionLayout
from permlm.model.heads import HeadConfig, make_head

SCHEMES = pytest.mark.parametrize("positions", ["relative", "absolute"])


def dropout(x, rate):
    apply_kernels(module := nn.Dropout(rate))
    return module(x)


@pytest.mark.parametrize(("kind", "name"), [(kind, name) for kind, methods in KERNELS.items() for name in methods])
def test_each_kernel_has_the_signature_of_the_method_that_it_replaces(kind, name):
    ours, plain = (list(inspect.signature(x).parameters) for x in (KERNELS[kind][name], getattr(kind, name)))
    assert ours == plain


@pytest.mark.parametrize("kept_weights", [0, 2**22])
@pytest.mark.parametrize("tile_scores", [100, 700, 2**19])
@pytest.mark.parametrize("changes", [{}, {"clamp_len": 3, "tied_biases": True}, {"positions": "absolute"}])
def test_a_network_with_kernels_matches_the_plain_one_with_gradients(monkeypatch, changes, tile_scores, kept_weights):
    monkeypatch.setattr(tiles, "TILE_SCORES", tile_scores)
    monkeypatch.setattr(tiles, "TILE_QUERIES", 4)
    monkeypatch.setattr(tiled, "KEPT_WEIGHTS", kept_weights)
    network = random_network(**changes).double()
    batch, memory = random_batch(0, real=torch.arange(11) < torch.tensor([[11], [9], [11]])), None
    batch = replace(batch, ranks=batch.ranks + 20 * (torch.arange(11) >= 5), targets=batch.targets % 9)
    if network.config.relative:
        batch = replace(batch, backwards=torch.tensor([False, False, True]))
        memory = Memory(torch.randn(2, 3, 5, 16).double(), torch.arange(5) >= torch.tensor([[0], [5], [2]]))
    results = {}
    for name in ("plain", "tiled", "fused"):
        with_kernel(network, name)
        with torch.no_grad():
            inferred = network(batch, memory).query
        results[name] = [inferred, *gradients(network, batch, memory)]
    for plain, *fast in zip(*results.values(), strict=True):
        close(torch.stack(fast), torch.stack([plain, plain]), 1e-9)


@pytest.mark.parametrize("kept_weights", [0, 2**22])
def test_tiled_attention_has_the_gradient_of_its_own_dropout(monkeypatch, kept_weights):
    monkeypatch.setattr(tiled, "KEPT_WEIGHTS", kept_weights)
    places = random_batch(0, rows=1, length=5).index()
    view = AttentionLayout(places, places, max_distance=4, n_content=5)
    shapes = [(1, 2, 5, 2)] * 4 + [(2, 9, 2), (1, 2, 5)]
    terms = [torch.randn(shape, dtype=torch.double, requires_grad=True) for shape in shapes]

    def attend(*operands, seed=0):
        torch.manual_seed(seed)
        return tiled.attend_tiled(Terms(*operands), view, 0.4)

    assert torch.autograd.gradcheck(attend, terms)
    mean = sum(attend(*terms, seed=seed) for seed in range(1000)) / 1000
    close(mean, tiled.attend_tiled(Terms(*terms), view, 0.0), 0.15)


def test_dropout_drops_its_share_and_keeps_the_mean():
    torch.manual_seed(0)
    dropped = torch.stack([dropout(torch.ones(40, 501), 0.1) for _ in range(200)])
    close((dropped == 0).float().mean(), 0.1, 0.0007)  # 26 levels of 256 would be 0.1016
    close(dropped.mean(), 1.0, 0.0008)


def test_recomputed_layers_give_the_same_gradients_under_dropout():
    network, batch, results = random_network(dropout=0.2).train(), random_batch(0), []
    calls = []
    network.layers[0].expand.register_forward_hook(lambda *_: calls.append(1))
    for recompute in (False, True):
        calls.clear()
        torch.manual_seed(0)
        with wrapped_layers(network, torch.float32, compile=False, recompute=recompute):
            results.append(gradients(network, batch, None))
        assert len(calls) == 1 + recompute
    assert all(torch.equal(*pair) for pair in zip(*results, strict=True))


@SCHEMES
def test_chunked_loss_matches_cross_entropy_with_gradients(monkeypatch, positions):
    monkeypatch.setattr(vocabulary, "CHUNK_LOGITS", 1)
    network = random_network(positions=positions).double()
    states = (100 * torch.randn(3, 150, 16, dtype=torch.double)).requires_grad_()
    labels, counted = torch.randint(20, (3, 150)), torch.rand(3, 150) < 0.9
    inputs = [states, network.embeddings.tokens.weight, *network.head.parameters()]
    plain = F.cross_entropy(network.logits(states)[counted], labels[counted], reduction="sum")
    fast = network.loss(states, labels, counted)
    close(fast, plain, 1e-7)
    for pair in zip(torch.autograd.grad(fast * 3, inputs), torch.autograd.grad(plain * 3, inputs), strict=True):
        close(*pair, 1e-7)


@pytest.mark.parametrize("kernel", ["plain", "tiled", "fused"])
def test_bf16_stays_near_float32_on_both_streams(kernel):
    network, batch = random_network(), random_batch(0, n_targets=11)
    with_kernel(network, kernel)
    with torch.autocast("cpu", torch.bfloat16):
        half = network(batch, with_content=True)
    full = network(batch, with_content=True)
    close(half.content, full.content, 0.15)
    close(half.query, full.query, 0.15)
    assert not torch.equal(half.query.float(), full.query)


@SCHEMES
def test_a_step_makes_no_tensor_on_the_wrong_device_and_reads_no_value(positions):
    network, batch, memory = random_network(positions=positions, dropout=0.1).train().to("meta"), random_batch(0), None
    if positions == "relative":
        batch, memory = replace(batch, backwards=torch.ones(3).bool()), Memory.empty(network.config, 3, 4, "meta")
    assert {tensor.device.type for tensor in gradients(network, batch.to("meta"), memory)} == {"meta"}


@pytest.mark.parametrize("shape", [(5,), (1, 1, 5), (2, 3, 5), (11, 5), (300, 5), (2, 0, 5)])
@pytest.mark.parametrize("with_bias", [False, True])
def test_the_product_of_few_rows_matches_linear_with_gradients(shape, with_bias):
    inputs = [torch.randn(size, requires_grad=True) for size in (shape, (4, 5), (4,))[: 2 + with_bias]]
    fast, plain = linear(*inputs, *[None] * (not with_bias)), F.linear(*inputs)
    close(fast, plain)
    for pair in zip(*(torch.autograd.grad(x.sin().sum(), inputs) for x in (fast, plain)), strict=True):
        close(*pair, 1e-4)


@pytest.mark.parametrize("clamp_len", [None, 3])
def test_kept_distance_keys_follow_the_weights_however_they_change(clamp_len):
    network = random_network(clamp_len=clamp_len)
    for length in (11, 5, 30, 11, 11):
        batch = random_batch(length, length=length)
        with torch.no_grad():
            kept = network(batch).query
        close(kept, network(batch).query)
        network.layers[1].attention.distance.weight.data[length % 12, 3] += 1


def test_dropout_has_the_gradient_of_its_own_mask():
    def drop(x):
        torch.manual_seed(0)
        return dropout(x.T, 0.4)

    assert torch.autograd.gradcheck(drop, torch.randn(4, 5, dtype=torch.double, requires_grad=True))


def test_the_span_heads_kernel_matches_the_plain_one_with_gradients():
    head = make_head(random_network().config, HeadConfig("qa", "span")).double()
    states, allowed, starts = (
        torch.randn(2, 7, 16).double().requires_grad_(),
        torch.ones(2, 7).bool(),
        torch.randint(7, (2, 3)),
    )
    results = []
    for change in (remove_kernels, apply_kernels):
        change(head)
        ends = head.end_log_probs(states, allowed, starts)
        results.append([ends, *torch.autograd.grad(ends.sin().sum(), [states, *head.end_hidden.parameters()])])
    for pair in zip(*results, strict=True):
        close(*pair, 1e-6)


@SCHEMES
@torch.no_grad()
def test_a_hook_on_any_layer_is_called_as_in_the_plain_network_and_changes_the_result_alike(kernel, positions):
    plain, batch = with_kernel(random_network(positions=positions), "plain"), random_batch(0)
    fast = copy.deepcopy(plain)
    apply_kernels(fast)
    untouched = fast.logits(fast(batch).query)  # which also fills whatever is kept between calls
    for name, module in plain.named_modules():
        if type(module) in (nn.Linear, nn.LayerNorm, nn.Dropout, nn.GELU):
            results = []
            for network in (plain, fast):
                assert type(network.get_submodule(name)) is type(module)
                with network.get_submodule(name).register_forward_hook(lambda _, __, output: output + output.sin()):
                    results.append(network.logits(network(batch).query))
            close(*results, 1e-4)
            assert (results[1] - untouched).abs().max() > 1e-3, name


@torch.no_grad()
def test_an_adapter_around_any_linear_layer_takes_effect(kernel):
    network, batch = random_network(), random_batch(0)
    network(batch)
    for name in [name for name, module in network.named_modules() if isinstance(module, nn.Linear)]:
        owner, _, leaf = name.rpartition(".")
        setattr(network.get_submodule(owner), leaf, nn.Sequential(network.get_submodule(name), nn.Tanh()))
    close(network(batch).query, with_kernel(network, "plain")(batch).query)


@pytest.mark.filterwarnings("ignore")
@SCHEMES
@torch.no_grad()
def test_pytorchs_quantiser_finds_every_linear_layer(kernel, positions):
    network, batch = random_network(positions=positions), random_batch(0)
    quantised = torch.ao.quantization.quantize_dynamic(network, {nn.Linear})
    assert not any(isinstance(module, nn.Linear) for module in quantised.modules())
    assert 0 < (quantised(batch).query - network(batch).query).abs().mean() < 0.05


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda network: pickle.loads(pickle.dumps(network))])
def test_a_copy_runs_on_its_own_weights_and_a_dropped_network_is_freed_at_once(duplicate):
    network, batch = random_network(), random_batch(0)
    twin, wanted, weight = (
        duplicate(network),
        network(batch).query.detach(),
        weakref.ref(network.layers[0].expand.weight),
    )
    network.layers[0].expand.weight.data.zero_()
    del network
    assert weight() is None and torch.equal(twin(batch).query, wanted)


@pytest.mark.parametrize("objective", ["encode", "predict"])
def test_no_whole_mask_is_built_for_the_tiled_kernel(monkeypatch, objective):
    monkeypatch.setattr(tiles, "TILE_SCORES", 2**12)
    largest = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            largest.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    network, batch = with_kernel(random_network(), "tiled"), random_batch(0, rows=8, length=300)
    with Watch(), torch.no_grad():
        network(batch if objective == "predict" else Batch(batch.tokens))
    assert max(largest) < 8 * 300 * 300 / 4


def test_layers_share_their_compiled_graph_and_have_their_kernels_back_afterwards(monkeypatch):
    graphs, network, batch = [], random_network(n_layers=5), Batch(torch.randint(20, (2, 9)))
    before = [dict(vars(module)).keys() for module in network.modules()]
    torch.compiler.reset()
    backend = lambda graph, _: graphs.append(graph) or graph.forward  # noqa: E731
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend, fullgraph=True))
    with wrapped_layers(network, torch.float32, compile=True, recompute=False):
        compiled = network(batch).content
    assert len(graphs) == 1 and [vars(module).keys() for module in network.modules()] == before
    close(compiled, network(batch).content)
