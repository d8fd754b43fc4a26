"""The work that speed.py times, each piece set up for permlm and for transformers.

Weights and tokens are random, which changes no timing. transformers gets its best case: a compact target mapping,
masks and batches built beforehand, and the same fused AdamW. Our side runs the code that the commands run.
"""

import csv
import itertools
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import tokenizers
import torch
import torch.nn.functional as F
import transformers

from permlm.api import LanguageModel
from permlm.engine.devices import find_device
from permlm.engine.model import Model
from permlm.engine.modes import answering
from permlm.engine.provenance import Pretraining
from permlm.formats.families.xlnet import XLNet
from permlm.formats.loading import load_tokenizer
from permlm.kernels.wrappers import wrapped_layers
from permlm.model.batch import Batch
from permlm.model.config import SIZES, NetworkConfig
from permlm.model.heads import HeadConfig, make_head
from permlm.model.network import Network
from permlm.model.objectives import OBJECTIVES
from permlm.pretraining.heldout import HeldOut
from permlm.pretraining.pretraining_job import PretrainingJob
from permlm.pretraining.recipes import Recipe
from permlm.pretraining.sampler import Sampler
from permlm.pretraining.stream import Stream
from permlm.settings import LoadOptions, VocabularyOptions
from permlm.tasks.classify import Classify
from permlm.tasks.common.finetuning_job import FinetuningJob
from permlm.tasks.common.tabular import TableExample
from permlm.text.vocabulary import learn_tokenizer
from permlm.training.config import TrainingConfig
from permlm.training.updater import Updater
from permlm.training.world import World

ALPHABET = [chr(0x4E00 + index) for index in range(4000)]  # one token each, so that lengths are exact
FINETUNING_STEPS = 4


class Work(NamedTuple):
    ours: Callable
    theirs: Callable
    flops: float  # of the matrix products that the work cannot do without
    forwards: tuple[Callable, Callable] | None = None  # each side's forward pass alone, which returns its loss
    close: Callable = lambda: None
    peer: str = "transformers"
    note: str = ""


class Seconds(float):
    """What work gives that has timed itself."""


@dataclass(frozen=True)
class Setting:
    options: LoadOptions
    sentences: str | None = None  # a TSV file like SST-2's
    tokenizer: str | None = None  # that gives those sentences their lengths
    compile_peer: bool = False  # its layers, in a training step


def models(setting, size, vocab_size=32_000, kind=transformers.XLNetLMHeadModel, **theirs):
    config = NetworkConfig(vocab_size, **SIZES[size], dropout=0.1, lm_head=kind is transformers.XLNetLMHeadModel)
    tokenizer, options = learn_tokenizer(ALPHABET, VocabularyOptions(characters=True)), setting.options
    model = Model(Network(config).eval(), tokenizer, Pretraining()).place(
        find_device(options.device), options.precision
    )
    settings = transformers.XLNetConfig(vocab_size=vocab_size, **XLNet().write_config(config, None), **theirs)
    return model, kind(settings).to(model.network.device).eval()


def text_of(length, seed=0):
    return "".join(np.random.default_rng(seed).choice(ALPHABET, length))


def forward_flops(config, n_tokens, n_targets=0, n_keys=None, n_remembered=0):
    """For one row. With targets, the last layer needs no content stream. Projecting R is left out: rows share it."""
    width, n_keys = config.width, n_keys or n_tokens + n_remembered
    n_queries = config.n_layers * (n_tokens + n_targets) - (n_tokens if n_targets else 0)
    each_query = 2 * width + 2 * config.ff_width + 3 * n_keys
    keys_and_values = config.n_layers * (n_tokens + n_remembered) * 2 * width
    return 2 * width * (n_queries * each_query + keys_and_values + n_targets * config.vocab_size)


def updater_of(job, rows, compile=False):
    training = TrainingConfig(
        batch_size=rows, optimizer="adamw", lr=1e-5, warmup=0, cooldown=1, weight_decay=0.01, steps=1
    )
    return Updater(job.train(), replace(training, compile=compile), World())


def peer_inputs(batch):
    mapping = F.one_hot(batch.targets, batch.tokens.shape[1]).float()
    blocked = (batch.ranks[:, None] > batch.ranks[:, :, None]) | torch.diag_embed(mapping.sum(1) > 0)
    return {"input_ids": batch.tokens, "perm_mask": blocked.float(), "target_mapping": mapping}


def peer_collator(own):
    pieces = tokenizers.models.WordLevel({own.piece(token): token for token in range(own.vocab_size)})
    names = {f"{name}_token": own.piece(getattr(own.special, name)) for name in ("mask", "pad", "sep", "cls")}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(pieces), **names)
    return transformers.DataCollatorForPermutationLanguageModeling(tokenizer)


def peer_update(peer):
    optimizer = torch.optim.AdamW(peer.train().parameters(), lr=1e-5, fused=True)

    def update(loss):
        loss.backward()
        torch.nn.utils.clip_grad_norm_(peer.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    return update


def training_step(setting, size, vocab_size, rows, seq_len, mem_len):
    """The paper's recipe with AdamW. Our time includes making the batch."""
    recipe = Recipe(
        OBJECTIVES["plm"], seq_len, 1 / 6, True, mem_len, seq_len // 2, two_segments=True, reversed_rows=True
    )
    model, peer = models(setting, size, vocab_size, mem_len=mem_len, reuse_len=recipe.reuse_len, bi_data=True)
    stream, device = Stream(np.array(model.tokenizer.encode(text_of(100_000)))), model.network.device
    windows = Sampler(stream, model.tokenizer, recipe, framed=False, rows=rows, seed=0)
    job = PretrainingJob(model, windows, HeldOut(model, stream, seq_len))
    compile, cleanup = bool(setting.options.compile), ExitStack()
    cleanup.enter_context(wrapped_layers(model.network, model.dtype, compile=compile, recompute=False))
    updater, steps = updater_of(job, rows, compile), itertools.cycle(range(1, 64))
    cleanup.callback(updater.close)
    for layer in peer.transformer.layer if setting.compile_peer else ():
        layer.compile()
    updater.memory.of(range(rows)).real.fill_(True)  # full from the start

    batch, update = windows.make_batch(1, range(rows)).to(device), peer_update(peer)
    ours, mems = batch.inputs, [torch.zeros(mem_len, rows, peer.config.d_model, device=device)] * peer.config.n_layer
    inputs = peer_inputs(ours) | {"token_type_ids": ours.segments, "labels": batch.answers["labels"]}

    @model.autocast()
    def their_loss():
        output = peer(**inputs, mems=mems, use_mems=True)
        mems[:] = output.mems
        return output.loss

    flops = 3 * rows * forward_flops(model.network.config, seq_len, recipe.n_targets, n_remembered=mem_len)
    forwards = model.autocast()(lambda: job(batch, updater.memory.of(range(rows)))), their_loss
    return Work(
        lambda: updater.update(next(steps), 1.0),
        lambda: update(their_loss()),
        flops,
        None if compile else forwards,
        cleanup.close,
    )


def batch_making(setting, recipe, rows):
    """Beside transformers' collator, which also builds the masks. The words are of one to three tokens."""
    rng = np.random.default_rng(0)
    text = " ".join("".join(rng.choice(list("abcdefgh"), length)) for length in rng.integers(1, 6, 50_000))
    tokenizer = learn_tokenizer([text], VocabularyOptions(vocab_size=500))
    stream, steps = Stream(np.array(tokenizer.encode(text), dtype=np.uint16)), itertools.count()

    sampler, collator = Sampler(stream, tokenizer, recipe, False, rows, 0), peer_collator(tokenizer)
    windows = stream.read(0, rows * recipe.seq_len).reshape(rows, -1).tolist()
    return Work(
        lambda: sampler.make_batch(next(steps), range(rows)),
        lambda: collator(windows),
        0,
        note=f"{rows * recipe.seq_len:,} tokens a batch",
    )


def sentence_lengths(setting):
    if setting.sentences is None:
        return np.random.default_rng(0).gamma(4.4, 5.8, 7000).astype(int) + 1  # 26 ± 12, much like SST-2
    with open(setting.sentences, encoding="utf-8", newline="") as file:  # noqa: PTH123
        texts = [row["sentence"] for row in csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)]
    return np.array([len(ids) for ids in load_tokenizer(setting.tokenizer).encode_batch(texts)])


def finetuning(setting, sort_theirs, rows=32):
    """One epoch over a random sample of the sentences. Each side makes its own batches of them."""
    model, peer = models(setting, "base", kind=transformers.XLNetForSequenceClassification)
    config, device = model.network.config, model.network.device
    model.head = make_head(config, HeadConfig("classify", "sequence", ["0", "1"]))
    model.place(device, setting.options.precision)
    rng, task = np.random.default_rng(0), Classify().on(model)
    lengths = rng.choice(sentence_lengths(setting), rows * FINETUNING_STEPS, replace=False)
    items = task.training_items([TableExample(texts=(text_of(n, n),), label=str(n % 2)) for n in lengths])
    updater, update = updater_of(FinetuningJob(task, items, [], rows, seed=0), rows), peer_update(peer)

    ordered, batches = sorted(items, key=lambda item: item.n_tokens) if sort_theirs else items, []
    for start in range(0, len(items), rows):
        batch = task.make_batch(ordered[start : start + rows]).to(device)
        tokens, real, segments = (x.flip(1) for x in (batch.inputs.tokens, batch.inputs.real, batch.inputs.segments))
        inputs = {"input_ids": tokens, "attention_mask": real.float(), "token_type_ids": segments}  # padded on the left
        batches.append(inputs | {"labels": batch.answers["targets"].long()})

    their_loss = model.autocast()(lambda inputs: peer(**inputs, use_mems=False).loss)
    return Work(
        lambda: [updater.update(step, 1.0) for step in range(FINETUNING_STEPS)],
        lambda: [update(their_loss(inputs)) for inputs in batches],
        3 * sum(forward_flops(config, item.n_tokens) for item in items),
        close=updater.close,
    )


def generation(setting, n_tokens, precision=None):
    """Greedy, after a prompt of 128 tokens, whose reading is included. `precision` is for our side alone."""
    model, peer = models(setting, "base")
    as_set = model.autocast()
    model.place(model.network.device, precision or setting.options.precision)
    lm, prompt, config = (
        LanguageModel(model.compile() if setting.options.compile else model),
        text_of(128),
        model.network.config,
    )
    ids = torch.tensor([lm.tokenizer.encode(prompt)], device=model.network.device)
    return Work(
        lambda: lm.generate(prompt, n_tokens, min_tokens=n_tokens),
        as_set(lambda: peer.generate(ids, do_sample=False, max_new_tokens=n_tokens, min_new_tokens=n_tokens)),
        forward_flops(config, 128, 1) + sum(forward_flops(config, 1, 1, 128 + n) for n in range(1, n_tokens)),
    )


def scoring(setting, rows, length):
    model, peer = models(setting, "base")
    lm, texts, device = LanguageModel(model), [text_of(length, seed) for seed in range(rows)], model.network.device
    ids = torch.tensor(lm.tokenizer.encode_batch(texts), device=device)
    blocked = torch.ones(length, length, device=device).triu().expand(rows, -1, -1)
    mapping = torch.eye(length, device=device).expand(rows, -1, -1)

    def theirs():
        with torch.inference_mode(), model.autocast():
            logits = peer(ids, perm_mask=blocked, target_mapping=mapping, use_mems=False).logits
            return logits.log_softmax(-1).gather(2, ids[..., None]).sum((1, 2)).tolist()

    return Work(lambda: lm.score(texts), theirs, rows * forward_flops(model.network.config, length, length))


def encoding(setting, rows, length):
    model, peer = models(setting, "base")
    ids = torch.randint(32_000, (rows, length), device=model.network.device)
    return Work(
        answering(model)(lambda: model.network(Batch(ids))),
        torch.inference_mode()(model.autocast()(lambda: peer.transformer(ids, use_mems=False))),
        rows * forward_flops(model.network.config, length),
    )
