"""Properties of the network that hold for any weights."""

import itertools
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import REFERENCE, close, joint, random_batch, random_lm, random_network, with_kernel
from hypothesis import given
from hypothesis import strategies as st

import permlm
from permlm import Batch, Memory, PermlmError
from permlm.errors import SettingsError
from permlm.model.cache import KeyValues, LayerCache

SCHEMES = pytest.mark.parametrize("positions", ["relative", "absolute"])
SEEDS = given(seed=st.integers(0, 10**6))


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


@pytest.mark.parametrize("shape", [(1, 11), (11,)])
def test_one_row_stands_for_all(kernel, shape):
    network, batch = with_kernel(random_network(), kernel), random_batch(0)
    shared = {"ranks": batch.ranks[0], "positions": 2 * torch.arange(11), "segments": batch.segments[0]}
    shared |= {"real": torch.arange(11) < 10, "targets": torch.arange(11) % 5}
    memory = network(random_batch(1), Memory.empty(network.config, 3, 6)).memory
    one = network(Batch(batch.tokens, **{name: row.view(shape) for name, row in shared.items()}), memory)
    every = network(Batch(batch.tokens, **{name: row.repeat(3, 1) for name, row in shared.items()}), memory)
    close(one.query, every.query)
    close(one.memory.states, every.memory.states)


@SCHEMES
@pytest.mark.parametrize("dtype", [torch.int32, torch.int16, torch.uint8, torch.float32])
def test_tensors_of_any_type_give_the_same_result(kernel, positions, dtype):
    network = with_kernel(random_network(positions=positions), kernel)
    batch = random_batch(0, real=torch.arange(11) < torch.tensor([[11], [9], [4]]), positions=torch.arange(11)[None])
    other = Batch(**{name: x.to(dtype) for name, x in vars(batch).items() if x is not None})
    assert torch.equal(network(other).query, network(batch).query)


@pytest.mark.parametrize(
    "change", [lambda ranks: ranks / 7, lambda ranks: ranks * 1e-9 - 5e-9, lambda ranks: ranks - 9]
)
def test_only_the_order_of_the_ranks_counts(kernel, change):
    network, batch = with_kernel(random_network(), kernel), random_batch(0)
    memory = network(random_batch(1), Memory.empty(network.config, 3, 6)).memory
    assert torch.equal(network(replace(batch, ranks=change(batch.ranks)), memory).query, network(batch, memory).query)


def test_relative_positions_may_start_anywhere():
    network, batch = random_network(), random_batch(0)
    for start in (-30, -5, 100):
        close(network(replace(batch, positions=torch.arange(11) + start)).query, network(batch).query)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tokens": torch.arange(11)}, r"tokens must have the shape \[rows, tokens\]"),
        ({"ranks": torch.zeros(2, 11)}, r"ranks has the shape \[2, 11\], and needs \[3, 11\]"),
        ({"real": torch.ones(3, 11, 11)}, "real has the shape"),
        ({"ranks": torch.full((3, 11), torch.nan)}, "NaN"),
        ({"positions": torch.arange(11) / 2}, "positions must hold whole numbers"),
    ],
)
def test_a_batch_that_has_no_meaning_is_refused(change, message):
    with pytest.raises(SettingsError, match=message):
        random_network()(replace(random_batch(0), **change))


def test_each_layers_states_and_weights_are_those_of_transformers():
    lm, peer = (
        permlm.load(REFERENCE / "hf-checkpoint"),
        transformers.XLNetModel.from_pretrained(REFERENCE / "hf-checkpoint"),
    )
    batch = random_batch(0, length=8)
    hidden = (batch.ranks[:, None] >= batch.ranks[:, :, None]) & (batch.ranks[:, None] > 0)
    asked = {"output_hidden_states": True, "output_attentions": True}
    mapping = F.one_hot(batch.targets, 8).float()
    theirs = peer(
        batch.tokens, token_type_ids=batch.segments, perm_mask=hidden.float(), target_mapping=mapping, **asked
    )
    ours = lm.network(batch, **asked)
    assert len(ours.hidden_states) == len(ours.attentions) + 1 == lm.network.config.n_layers + 1
    for states, h, g in zip(ours.hidden_states, theirs.hidden_states[::2], theirs.hidden_states[1::2], strict=True):
        close(states, torch.cat([h, g], 1))
    for weights, (h, g) in zip(ours.attentions, theirs.attentions, strict=True):
        close(weights, torch.cat([h, mapping[:, None] @ g], 2))
    assert lm.network(batch, Memory.empty(lm.network.config, 3, 4)).hidden_states is None


def test_the_cache_never_moves_and_refuses_more_than_its_capacity():
    cache, keys = LayerCache(KeyValues(), capacity=4), torch.randn(2, 3, 4, 5)
    addresses = {cache.append_keys(part, -part).key.data_ptr() for part in keys.split([2, 1, 1], dim=2)}
    assert len(addresses) == 1 and torch.equal(cache.key, keys) and torch.equal(cache.value, -keys)
    with pytest.raises(IndexError, match="holds 4 tokens"):
        cache.append_keys(keys[:, :, :1], keys[:, :, :1])


def test_the_mathematics_names_no_device_and_has_no_backward_pass_of_its_own():
    for path in Path(permlm.__file__).with_name("model").rglob("*.py"):
        assert not re.search(r"cpu|cuda|\bmps\b|autograd|compil|checkpoint\(", path.read_text(encoding="utf-8")), path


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
