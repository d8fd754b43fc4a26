"""The model that pretraining starts from: a new one, or the one that --init names."""

import os
from dataclasses import replace
from itertools import cycle
from pathlib import Path

import torch
import torch.nn.functional as F

from permlm.console import say
from permlm.data.decoding import TextFile
from permlm.errors import SettingsError
from permlm.formats.loading import load_model, load_tokenizer
from permlm.model.attention import Attention
from permlm.model.config import SIZES, NetworkConfig
from permlm.model.initialisation import initialise
from permlm.model.network import Network
from permlm.model.positions import sinusoids
from permlm.model.vocabulary import VocabularyHead
from permlm.pretraining.cooccurrence import token_vectors
from permlm.pretraining.data import Data
from permlm.runtime.model import Model, Pretraining
from permlm.runtime.weights import rebuilt
from permlm.settings import MAX_SEQ_LEN, PretrainOptions
from permlm.text.no_tokenizer import NoTokenizer
from permlm.text.tokenizer import Tokenizer

_VECTOR_LENGTH = 2.8  # of a new token's embedding, which is also the spread of the first logits


def new_model(config: NetworkConfig, tokenizer: Tokenizer) -> Model:
    return Model(Network(config), tokenizer, Pretraining())


@torch.no_grad()
def warm_start(network: Network, data: Data) -> None:
    """Start a new network with what it would otherwise be slow to learn."""
    config, embeddings = network.config, network.embeddings
    assert network.head is not None
    network.head.bias.copy_(torch.from_numpy(data.unigram(config.vocab_size)))
    embeddings.tokens.weight += _VECTOR_LENGTH * token_vectors(data.training, config.vocab_size, config.width)
    if embeddings.positions is not None:  # near positions start alike, and as loud as the tokens
        waves_TD = sinusoids(config.max_positions, config.width, network.device)[: config.max_positions]
        embeddings.positions.weight.copy_(_VECTOR_LENGTH * F.normalize(waves_TD))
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


def continued_model(options: PretrainOptions) -> Model:
    assert options.init is not None
    model = load_model(options.init, options.revision)
    if isinstance(model.tokenizer, NoTokenizer) and options.tokenizer:
        model.tokenizer = load_tokenizer(options.tokenizer)
    _refuse_contradictions(model, options)
    config, weights, tokenizer = model.network.config, model.weights(), model.tokenizer
    if options.dropout is not None:
        config = replace(config, dropout=options.dropout)
    if not config.lm_head:
        say(f"{options.init} has no language-model head, so a new one is trained; expect a high loss at first")
        config = replace(config, lm_head=True)
        initialise(head := VocabularyHead(config))
        weights |= {f"network.head.{name}": weight.detach() for name, weight in head.named_parameters()}
        weights["network.embeddings.query_start"] = torch.randn(config.width) * 0.02
    if options.add_tokens:
        tokenizer = tokenizer.with_terms(_terms(options))
        config = replace(config, vocab_size=max(config.vocab_size, tokenizer.vocab_size))
        _grow(weights, model.tokenizer, tokenizer)
    return rebuilt(replace(model, tokenizer=tokenizer, head=None), config, weights)


def _refuse_contradictions(model: Model, options: PretrainOptions) -> None:
    config, tokenizer = model.network.config, model.tokenizer
    shape = {name: value for name, value in SIZES.get(options.size or "", {}).items() if name != "activation"}
    fits = {
        f"--size {options.size}": all(getattr(config, name) == value for name, value in shape.items()),
        f"--positions {options.positions}": options.positions in (None, config.positions),
        f"--vocab-size {options.vocab_size}": options.vocab_size in (None, tokenizer.vocab_size),
        "--characters": not options.characters or tokenizer.spaces == "tokens",
        f"--seq-len {options.seq_len}": (options.seq_len or 0) <= (config.position_limit or MAX_SEQ_LEN),
        f"--tokenizer {options.tokenizer}": not options.tokenizer
        or load_tokenizer(options.tokenizer).fingerprint() == tokenizer.fingerprint(),
    }
    positions = f"{config.position_limit or ''} {config.positions} positions".lstrip()
    for option, fit in fits.items():
        SettingsError.require(
            fit,
            f"{option} contradicts --init {options.init}, which has {config.n_layers} layers of width {config.width}, "
            f"{positions} and its own tokenizer of {tokenizer.vocab_size:,} tokens; leave that flag out",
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
    embedding, bias = weights["network.embeddings.tokens.weight"], weights["network.head.bias"]
    n_missing = max(0, new.vocab_size - len(bias))
    embedding = torch.cat([embedding, embedding.new_zeros(n_missing, embedding.shape[1])])
    bias = torch.cat([bias, bias.new_zeros(n_missing)])
    for token in range(old.vocab_size, new.vocab_size):
        pieces = old.tokenize(new.continuation([token]), continues=True).ids or [old.special.mask]
        embedding[token], bias[token] = embedding[pieces].mean(0), bias[pieces].min()
    weights["network.embeddings.tokens.weight"], weights["network.head.bias"] = embedding, bias
