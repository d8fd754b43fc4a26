"""The model that pretraining starts from: a new one, or the one that --init names."""

import os
from dataclasses import replace
from itertools import cycle
from pathlib import Path

import torch
import torch.nn.functional as F

from permlm.data.textfile import TextFile
from permlm.engine.model import Model
from permlm.engine.provenance import Pretraining
from permlm.engine.weights import rebuilt
from permlm.errors import SettingsError, UnsupportedError
from permlm.formats.loading import load_tokenizer
from permlm.messages import arg, either, note, say
from permlm.model.attention import Attention, sinusoids
from permlm.model.config import SIZES, NetworkConfig
from permlm.model.network import Network, VocabularyHead, initialise
from permlm.model.objectives import Objective, objective_named
from permlm.pretraining.cooccurrence import token_vectors
from permlm.pretraining.stream import Data
from permlm.settings import MAX_SEQ_LEN, PretrainOptions
from permlm.text.no_tokenizer import NoTokenizer
from permlm.text.tokenizer import Tokenizer

_CLOSED_GATE = -16.0  # GPT-2's scores are so large that at -8 the keys on the right still cost it a nat
_VECTOR_LENGTH = 2.8  # of a new token's embedding, which is also the spread of the first logits


def new_model(config: NetworkConfig, tokenizer: Tokenizer) -> Model:
    return Model(Network(config), tokenizer, Pretraining())


@torch.no_grad()
def warm_start(network: Network, data: Data, objective: Objective, is_small_corpus: bool = False) -> None:
    """Start a new network with what it would otherwise be slow to learn."""
    config, embeddings = network.config, network.embeddings
    vector_length = 1.0 if is_small_corpus else _VECTOR_LENGTH  # few tokens give noisy counts
    assert network.head is not None and network.head.bias is not None
    network.head.bias.copy_(torch.from_numpy(data.unigram(config.vocab_size)))
    embeddings.tokens.weight += vector_length * token_vectors(data.training, config.vocab_size, config.width)
    if embeddings.positions is not None:  # nearby positions get similar vectors, as long as those of the tokens
        waves_TD = sinusoids(config.max_positions, config.width, network.device)[: config.max_positions]
        embeddings.positions.weight.copy_(vector_length * F.normalize(waves_TD))
    if objective.shift and not config.head_transform:
        # The state that predicts is then the previous token's, and is at first little more than that token's embedding.
        # The output matrix is the same embedding, so the network would be sure that each token repeats. With every
        # other feature negated, the state is no nearer to its own token than to any other.
        network.layers[-1].output_norm.weight[1::2] *= -1
    look_at_neighbours(network)


@torch.no_grad()
def look_at_neighbours(network: Network) -> None:
    """Start each head attending to a token one or two places away.

    From random weights a query attends evenly to the whole window, and stays at the unigram loss until it has found
    the positions. If W_r picks out R's fast waves, and v is those waves at distance d, then v·(R W_r) peaks at d.
    """
    config = network.config
    if not config.relative:
        return
    waves = torch.arange(config.head_width // 2) * max(1, config.width // (4 * config.head_width))
    picked_H = torch.cat([waves, waves + config.width // 2])
    at_distance = dict(zip((2, 1, 0, -1, -2), sinusoids(2, config.width, network.device)[:, picked_H], strict=True))
    for attention in network.modules():
        if isinstance(attention, Attention):
            attention.distance.weight.copy_(torch.eye(config.width)[picked_H].repeat(config.n_heads, 1))
            for bias_H, distance in zip(attention.biases.position, cycle((1, -1, 2, -2))):
                bias_H.copy_(at_distance[distance] * (128 / config.head_width) ** 0.5)


def continued_model(model: Model, options: PretrainOptions) -> Model:
    if isinstance(model.tokenizer, NoTokenizer) and options.tokenizer:
        model.tokenizer = load_tokenizer(options.tokenizer)
    _refuse_contradictions(model, options)
    config, weights, tokenizer = model.network.config, model.weights(), model.tokenizer
    if options.dropout is not None:
        config = replace(config, dropout=options.dropout)
    if not config.lm_head:
        note(f"{options.init} has no language-model head, so a new one is trained; expect a high loss at first")
        config = replace(config, lm_head=True)
        initialise(head := VocabularyHead(config))
        weights |= {f"network.head.{name}": weight.detach() for name, weight in head.named_parameters()}
        weights["network.embeddings.query_start"] = torch.randn(config.width) * 0.02
    if options.add_tokens:
        tokenizer = tokenizer.with_terms(_terms(options))
        config = replace(config, vocab_size=max(config.vocab_size, tokenizer.vocab_size))
        _grow(weights, model.tokenizer, tokenizer)
    return rebuilt(replace(model, tokenizer=tokenizer, head=None), config, weights)


def converted(model: Model, options: PretrainOptions) -> Model:
    """Give a masked model or a decoder what it needs to start as a permutation model. Others are left as they are."""
    config, weights, was = model.network.config, model.weights(), model.objective
    is_ours = model.pretraining.text_end is not None
    objective = objective_named(options.objective or (was.name if is_ours else "plm"))
    can_mask = objective.autoregressive or not config.causal
    UnsupportedError.require(
        can_mask, f"{options.init} is a decoder, which has no mask token for {arg('objective', objective.name)}"
    )
    if was.uses_query_stream or not objective.uses_query_stream:
        return model
    if not config.causal:
        # Only gaps before context of rank 0 get placeholders, and after --reuse-len a window has no such context.
        placeholders = config.query_start == "mask" and was.sees_right and not options.reuse_len
        return rebuilt(model, replace(config, placeholders=placeholders), weights)
    # A decoder has never seen keys on its right. Rotary ones all but ignore them; GPT-2 needs a gate against them.
    config = replace(config, query_start="left", right_gate=config.positions == "absolute")
    start = {"network.embeddings.query_start": weights["network.embeddings.tokens.weight"].mean(0)}
    for layer in range(config.n_layers):
        start[f"network.layers.{layer}.attention.right_gate"] = torch.full([config.n_heads], _CLOSED_GATE)
    return rebuilt(model, config, start | weights)


def frozen_copy(model: Model, pretraining: Pretraining) -> Model:
    """A teacher: the model as it is now, under its base's objective. Frozen weights are shared, not copied."""
    weights = model.weights() | {name: weight.clone() for name, weight in model.trained_weights().items()}
    copy = replace(rebuilt(model, model.network.config, weights), pretraining=pretraining)
    copy.network.requires_grad_(False)
    return copy


def _refuse_contradictions(model: Model, options: PretrainOptions) -> None:
    config, tokenizer = model.network.config, model.tokenizer
    shape = {name: value for name, value in SIZES.get(options.size or "", {}).items() if name != "activation"}
    fits = {
        arg("size", options.size): all(getattr(config, name) == value for name, value in shape.items()),
        arg("layers", options.layers): options.layers in (None, config.n_layers),
        arg("width", options.width): options.width in (None, config.width),
        arg("heads", options.heads): options.heads in (None, config.n_heads),
        arg("ff_width", options.ff_width): options.ff_width in (None, config.ff_width),
        arg("positions", options.positions): options.positions in (None, config.positions),
        arg("vocab_size", options.vocab_size): options.vocab_size in (None, tokenizer.vocab_size),
        arg("characters"): not options.characters or tokenizer.spaces == "tokens",
        arg("seq_len", options.seq_len): (options.seq_len or 0) <= (config.position_limit or MAX_SEQ_LEN),
        arg("tokenizer", options.tokenizer): not options.tokenizer
        or load_tokenizer(options.tokenizer).fingerprint() == tokenizer.fingerprint(),
    }
    positions = f"{config.position_limit or ''} {config.positions} positions".lstrip()
    for option, fit in fits.items():
        SettingsError.require(
            fit,
            f"{option} contradicts {arg('init', options.init)}, which has {config.n_layers} layers of width "
            f"{config.width}, {positions} and its own tokenizer of {tokenizer.vocab_size:,} tokens; "
            f"leave that {either('flag', 'argument')} out",
        )


def _terms(options: PretrainOptions) -> list[str]:
    terms: list[str] = []
    for entry in options.add_tokens or []:
        is_file = os.path.isfile(entry) or entry.endswith(".txt")
        terms += TextFile(Path(entry), options.encoding).lines() if is_file else [entry]
    return list(dict.fromkeys(term.strip() for term in terms if term.strip()))


def _grow(weights: dict[str, torch.Tensor], old: Tokenizer, new: Tokenizer) -> None:
    """A new token starts as the mean of the pieces that used to spell it, and as rare as the rarest of them."""
    say(f"Adding {new.vocab_size - old.vocab_size} token(s) to the vocabulary")
    spellings = [
        old.tokenize(new.continuation([token]), continues=True).ids or [old.special.mask]
        for token in range(old.vocab_size, new.vocab_size)
    ]
    for name in weights.keys() & {
        "network.embeddings.tokens.weight",
        "network.head.output.weight",
        "network.head.bias",
    }:
        rows = weights[name]
        rows = weights[name] = torch.cat([rows, rows.new_zeros(max(0, new.vocab_size - len(rows)), *rows.shape[1:])])
        for token, pieces in enumerate(spellings, old.vocab_size):
            rows[token] = rows[pieces].mean(0) if rows.ndim == 2 else rows[pieces].min()
