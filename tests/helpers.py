import json
import os
import random
from pathlib import Path

import pytest
import torch

from permlm.api import LanguageModel
from permlm.formats.model import Model, Pretraining
from permlm.model.config import NetworkConfig
from permlm.model.network import Network
from permlm.settings import VocabularyOptions
from permlm.text.vocabulary import learn_tokenizer

REFERENCE = Path(__file__).parent / "reference"
QUICK = {"steps": 2, "batch_size": 4, "seq_len": 16, "vocab_size": 120}
FACTS = [("cat", "drinks", "milk"), ("dog", "chases", "sticks"), ("owl", "hunts", "mice"), ("café", "serves", "crêpes")]
CHINESE = ["北京欢迎你。", "今天天气很好，我们去公园。", "上海是一个大城市。", "他喜欢喝茶，也喜欢看书。"]


def prose(n_documents, seed=0):
    rng = random.Random(seed)

    def line():
        return " ".join("The {} {} {}.".format(*rng.choice(FACTS)) for _ in range(rng.randint(1, 3)))

    return "\n\n".join(f"{line()}\n{line()}" for _ in range(n_documents)) + "\n"


def random_network(vocab_size=20, seed=0, **changes):
    """Weights large enough that every term matters. Heads × head width differs from the width on purpose."""
    torch.manual_seed(seed)
    sizes = {"n_layers": 2, "width": 16, "n_heads": 3, "head_width": 4, "ff_width": 24, "max_positions": 64}
    network = Network(NetworkConfig(vocab_size, **sizes | changes)).eval()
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


def close(first, second, tolerance=2e-5):
    first, second = (torch.as_tensor(x).cpu().double() for x in (first, second))
    torch.testing.assert_close(first, second, atol=tolerance, rtol=0)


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
