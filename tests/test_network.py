"""Properties of the network that hold for any weights."""

import itertools
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from helpers import close, joint, random_lm, random_network
from hypothesis import given
from hypothesis import strategies as st

from permlm import Batch, Memory, PermlmError
from permlm.model import sight, tiled, vocabulary
from permlm.model.dense import dense
from permlm.model.dropout import dropout
from permlm.model.ranks import ranks_of
from permlm.model.sight import Sight, Terms

SCHEMES = pytest.mark.parametrize("positions", ["relative", "absolute"])
SEEDS = given(seed=st.integers(0, 10**6))


def random_batch(seed, rows=3, length=11, n_targets=4, **extra):
    torch.manual_seed(seed)
    targets = torch.stack([torch.randperm(length)[:n_targets] for _ in range(rows)])
    ranks = torch.stack([torch.from_numpy(ranks_of(length, order.tolist())) for order in targets])
    return Batch(torch.randint(20, (rows, length)), ranks, targets, segments=torch.randint(2, (rows, length)), **extra)


@SCHEMES
@SEEDS
def test_tokens_fed_in_their_order_give_the_numbers_of_a_mask_over_tokens_in_place(positions, seed):
    network, batch = random_network(positions=positions), random_batch(seed)
    memory = network(random_batch(1), Memory.empty(network.config, 3, 6)).memory if positions == "relative" else None
    order = batch.ranks.argsort(1)
    tokens, ranks, segments = (x.gather(1, order) for x in (batch.tokens, batch.ranks, batch.segments))
    fed = network(
        Batch(tokens, ranks, order.argsort(1).gather(1, batch.targets), order, segments), memory, with_content=True
    )
    in_place = network(batch, memory, with_content=True)
    close(fed.query, in_place.query)
    close(fed.content, in_place.content.take_along_dim(order[..., None], 1))
    if memory:
        close(fed.memory.states, in_place.memory.states)


@SCHEMES
@pytest.mark.parametrize("objective", ["plm", "mlm", "clm"])
def test_probabilities_of_all_sequences_sum_to_one_in_every_order(objective, positions):
    lm = random_lm(objective, positions=positions)
    lm.network.head.bias.data[:-3] = -1e4  # which leaves a vocabulary of three
    tokens = range(lm.tokenizer.vocab_size - 3, lm.tokenizer.vocab_size)
    for order in [(0, 1, 2)] if objective == "clm" else itertools.permutations(range(3)):
        close(sum(joint(lm, ids, order).sum().exp() for ids in itertools.product(tokens, repeat=3)), 1.0)


@SCHEMES
@given(seed=st.integers(0, 10**6), left=st.integers(0, 4), right=st.integers(0, 4))
def test_a_row_does_not_depend_on_its_batch_or_its_padding(positions, seed, left, right):
    network, batch = random_network(positions=positions), random_batch(seed)
    memory = Memory.empty(network.config, 3, 14) if positions == "relative" else None
    tokens, ranks, segments, real = (
        F.pad(x, (left, right)) for x in (batch.tokens, batch.ranks, batch.segments, torch.ones(3, 11).bool())
    )
    padded = Batch(tokens, ranks, batch.targets + left, segments=segments, real=real)
    own_memory = memory and Memory.empty(network.config, 1, 14)
    for _ in range(2):
        together, alone = network(padded, memory), network(batch.rows(slice(1, 2)), own_memory)
        close(together.query[1], alone.query[0])
        memory, own_memory = together.memory, alone.memory


@pytest.mark.parametrize("kernel", [None, "tiled", "fused"])
def test_one_row_of_ranks_positions_and_segments_stands_for_all(kernel):
    network, batch = random_network(), random_batch(0)
    network.kernel = kernel
    shared = {"ranks": batch.ranks[:1], "positions": 2 * torch.arange(11)[None], "segments": batch.segments[:1]}
    repeated = {name: row.repeat(3, 1) for name, row in shared.items()}
    close(network(Batch(batch.tokens, **shared)).content, network(Batch(batch.tokens, **repeated)).content)


def test_a_reset_row_has_no_memory_and_the_others_keep_theirs():
    network, batch = random_network(), random_batch(0)
    memory = network(random_batch(1), Memory.empty(network.config, 3, 8)).memory
    reset = network(batch, memory.reset(torch.tensor([False, True, False]))).query
    close(reset[1], network(batch).query[1])
    close(reset[[0, 2]], network(batch, memory).query[[0, 2]])
    assert (reset[0] - network(batch).query[0]).abs().max() > 0.01


def test_a_reversed_row_reads_as_the_text_itself():
    network, batch = random_network(), random_batch(0)
    tokens, ranks, segments = (x.flip(1) for x in (batch.tokens, batch.ranks, batch.segments))
    turned = Batch(tokens, ranks, 10 - batch.targets, segments=segments, backwards=torch.ones(3).bool())
    close(network(turned).query, network(batch).query)


def test_absolute_positions_refuse_memory_reversed_rows_and_long_input():
    network = random_network(positions="absolute")
    with pytest.raises(PermlmError, match="relative positions"):
        Memory.empty(network.config, 1, 4)
    with pytest.raises(PermlmError, match="relative positions"):
        network(random_batch(0, backwards=torch.ones(3).bool()))
    with pytest.raises(PermlmError, match="64 tokens"):
        network(random_batch(0, length=65))


def gradients(network, batch, memory):
    network.zero_grad()
    output = network(batch, memory)
    network.loss(output.query, batch.tokens.gather(1, batch.targets), torch.ones_like(batch.targets).bool()).backward()
    return [output.query, *(weight.grad for weight in network.parameters() if weight.grad is not None)]


@pytest.mark.parametrize("kept_weights", [0, 2**22])
@pytest.mark.parametrize("tile_scores", [100, 700, 2**19])
@pytest.mark.parametrize("changes", [{}, {"clamp_len": 3, "tied_biases": True}, {"positions": "absolute"}])
def test_fast_kernels_match_the_plain_one_with_gradients(monkeypatch, changes, tile_scores, kept_weights):
    monkeypatch.setattr(sight, "TILE_SCORES", tile_scores)
    monkeypatch.setattr(sight, "TILE_QUERIES", 4)
    monkeypatch.setattr(tiled, "KEPT_WEIGHTS", kept_weights)
    network = random_network(**changes).double()
    batch, memory = random_batch(0, real=torch.arange(11) < torch.tensor([[11], [9], [11]])), None
    batch = replace(batch, ranks=batch.ranks + 20 * (torch.arange(11) >= 5), targets=batch.targets % 9)
    if network.config.relative:
        batch = replace(batch, backwards=torch.tensor([False, False, True]))
        memory = Memory(torch.randn(2, 3, 5, 16).double(), torch.arange(5) >= torch.tensor([[0], [5], [2]]))
    results = {}
    for network.kernel in ("plain", "tiled", "fused"):
        with torch.no_grad():
            inferred = network(batch, memory).query
        results[network.kernel] = [inferred, *gradients(network, batch, memory)]
    for plain, *fast in zip(*results.values(), strict=True):
        close(torch.stack(fast), torch.stack([plain, plain]), 1e-9)


@pytest.mark.parametrize("kept_weights", [0, 2**22])
def test_tiled_attention_has_the_gradient_of_its_own_dropout(monkeypatch, kept_weights):
    monkeypatch.setattr(tiled, "KEPT_WEIGHTS", kept_weights)
    places = random_batch(0, rows=1, length=5).places()
    view = Sight(places, places, reach=4, n_heads=2, n_content=5)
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
    for network.recompute_layers in (False, True):
        torch.manual_seed(0)
        results.append(gradients(network, batch, None))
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


@pytest.mark.parametrize("kernel", ["tiled", "fused"])
def test_bf16_stays_near_float32_on_both_streams(kernel):
    network, batch = random_network(), random_batch(0, n_targets=11)
    network.kernel = kernel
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
def test_dense_matches_linear_with_gradients(shape, with_bias):
    inputs = [torch.randn(size, requires_grad=True) for size in (shape, (4, 5), (4,))[: 2 + with_bias]]
    fast, plain = dense(*inputs, *[None] * (not with_bias)), F.linear(*inputs)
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
