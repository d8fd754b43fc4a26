import functools
import json
import os
import random
from pathlib import Path

import pytest
import torch

import permlm
from permlm.api import LanguageModel
from permlm.cli.main import build_app
from permlm.engine.engine import Engine
from permlm.engine.model import Model
from permlm.engine.provenance import Pretraining
from permlm.engine.requests import Choice, DecodeRequest
from permlm.formats.families import FAMILIES
from permlm.kernels import apply_kernels, attention, remove_kernels
from permlm.kernels.overrides import override
from permlm.model.batch import Batch
from permlm.model.decoding import DecodeState
from permlm.model.network import Network
from permlm.model.ranks import ranks_of
from permlm.settings import VocabularyOptions
from permlm.text.vocabulary import learn_tokenizer

REFERENCE = Path(__file__).parent / "reference"
PICKLES = pytest.mark.skipif(torch.__version__ < "2.10", reason="permlm reads no pickle under this torch")
KERNEL_NAMES = ["plain", "tiled", "fused", "compiled"]
QUICK = {"steps": 2, "batch_size": 4, "seq_len": 16, "vocab_size": 120}
FACTS = [("cat", "drinks", "milk"), ("dog", "chases", "sticks"), ("owl", "hunts", "mice"), ("café", "serves", "crêpes")]
CHINESE = ["北京欢迎你。", "今天天气很好，我们去公园。", "上海是一个大城市。", "他喜欢喝茶，也喜欢看书。"]


def prose(n_documents, seed=0):
    rng = random.Random(seed)

    def line():
        return " ".join("The {} {} {}.".format(*rng.choice(FACTS)) for _ in range(rng.randint(1, 3)))

    return "\n\n".join(f"{line()}\n{line()}" for _ in range(n_documents)) + "\n"


def with_kernel(network, name):
    """No fast form at all, or all of them with this attention. The fixture `kernel` gives each name."""
    remove_kernels(network)
    if name != "plain":
        apply_kernels(network)
        for layer in network.layers:
            override(layer.attention, "attend", getattr(attention, name))
    return network


def random_network(vocab_size=20, seed=0, positions="relative", **changes):
    """Weights large enough that every term matters. Heads × head width differs from the width on purpose."""
    torch.manual_seed(seed)
    sizes = {"n_layers": 2, "width": 16, "n_heads": 3, "head_width": 4, "ff_width": 24, "max_positions": 64}
    family = FAMILIES[changes.pop("family", "xlnet" if positions == "relative" else "bert")]
    apply_kernels(network := Network(family.config(vocab_size=vocab_size, **sizes | changes)).eval())
    for name, weight in network.named_parameters():
        weight.data.normal_(1.0 if name.endswith("norm.weight") else 0.0, 0.3)
    return network


def random_model(objective="plm", alphabet="abcde", text_end=None, seq_len=128, mem_len=0, **changes):
    tokenizer = learn_tokenizer([alphabet], VocabularyOptions(characters=True))
    network = random_network(tokenizer.vocab_size, **changes)
    return Model(network, tokenizer, Pretraining(objective, seq_len, mem_len, text_end))


def random_lm(*arguments, **changes):
    return LanguageModel(random_model(*arguments, **changes))


def letters(length, seed=0):
    return "".join(random.Random(seed).choices("abcde", k=length))


def joint(lm, ids, targets):
    """The log-probability of each target's own token."""
    return lm.log_probs(ids, targets)[range(len(targets)), [ids[target] for target in targets]]


def decoded(model, rows, orders):
    """For each row, the distributions that decoding gives its targets when they are filled with its own tokens."""
    found, requests = [[] for _ in rows], []
    for ids, order, steps in zip(rows, orders, found, strict=True):

        def choose(step, logits, ids=ids, order=order, steps=steps):
            steps.append(logits[0, 0].log_softmax(0))
            return Choice([0], [ids[order[step]]])

        known = [index for index in range(len(ids)) if index not in order]
        start = DecodeState([ids[index] for index in known], known, [0] * len(known), order)
        requests.append(DecodeRequest(start, choose))
    Engine(model).decode(requests)
    return [torch.stack(steps) for steps in found]


def close(first, second, tolerance=2e-5):
    first, second = (torch.as_tensor(x).cpu().double() for x in (first, second))
    torch.testing.assert_close(first, second, atol=tolerance, rtol=0)


@functools.cache
def all_flags():
    app = build_app()
    commands = [app[name] for name in app if not name.startswith("-")]
    return {"--help", *(name for x in commands for flag in x.assemble_argument_collection() for name in flag.names)}


def json_rows(text):
    return [json.loads(line) for line in text.splitlines()]


def same_weights(first, second):
    ours, theirs = first._model.weights(), second._model.weights()
    return ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)


def public_data(name):
    """Public data that cannot be shipped with the project."""
    path = Path(os.environ.get("PERMLM_TEST_DATA", "")) / name
    if "PERMLM_TEST_DATA" not in os.environ or not path.exists():
        pytest.skip(f"PERMLM_TEST_DATA does not name a folder with {name}")
    return path


def random_batch(seed, rows=3, length=11, n_targets=4, **extra):
    torch.manual_seed(seed)
    targets = torch.stack([torch.randperm(length)[:n_targets] for _ in range(rows)])
    ranks = torch.stack([torch.from_numpy(ranks_of(length, order.tolist())) for order in targets])
    return Batch(torch.randint(20, (rows, length)), ranks, targets, segments=torch.randint(2, (rows, length)), **extra)


def gradients(network, batch, memory):
    network.zero_grad()
    output = network(batch, memory)
    network.loss(output.query, batch.tokens.gather(1, batch.targets), torch.ones_like(batch.targets).bool()).backward()
    return [output.query, *(weight.grad for weight in network.parameters() if weight.grad is not None)]


def from_hub(name, **options):
    try:
        return permlm.load(name, **options)
    except permlm.HubError as error:
        pytest.skip(str(error))
