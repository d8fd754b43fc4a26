import os

import pytest
import torch
from helpers import FACTS, prose
from hypothesis import settings

import permlm
from permlm.settings import VocabularyOptions
from permlm.text.vocabulary import learn_tokenizer
from permlm.training import devices

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"
devices.best_device = lambda: "cpu"  # many tests compare bits, so one that wants a GPU names it


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    path = tmp_path_factory.mktemp("corpus") / "text.txt"
    path.write_text(prose(120), encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def run(tmp_path_factory, corpus):
    """A finished run, which tests must not change."""
    folder = tmp_path_factory.mktemp("run") / "run"
    tokenizer = learn_tokenizer([prose(20)], VocabularyOptions())
    tokenizer.with_terms(["The", *(word for fact in FACTS for word in fact)]).save(folder.with_name("tokenizer"))
    permlm.pretrain(corpus, folder, tokenizer=folder.with_name("tokenizer"), steps=60, batch_size=16, seq_len=16)
    return folder


@pytest.fixture
def cli(capsys):
    """Run a command in this process; gives its exit status, output and messages."""
    from permlm.cli.main import run

    def call(*arguments):
        capsys.readouterr()
        status = run([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return call
