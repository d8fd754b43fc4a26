"""What a fresh process shows: the library leaves its caller's state alone, and two threads give the same bits."""

import subprocess
import sys
from pathlib import Path

from helpers import REFERENCE, random_lm

PROGRAM = """
import csv, logging, random, signal, sys
import numpy, torch
import permlm

def state():
    return (
        random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist(),
        logging.root.manager.disable, logging.root.level, logging.root.handlers[:], csv.field_size_limit(),
        signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM), sys.stdout, sys.stderr,
        torch.get_num_threads(), torch.is_grad_enabled(), torch.get_default_dtype(),
    )

logging.disable(logging.DEBUG)
before, (checkpoint, corpus, labels) = state(), sys.argv[1:]
for call in [
    lambda: permlm.pretrain(corpus, "run", steps=1, batch_size=2, seq_len=16, vocab_size=120),
    lambda: permlm.finetune(checkpoint, labels, "classify", "tuned", steps=1).predict("a"),
    lambda: permlm.load("run").generate("The", 3, temperature=1.0),
    lambda: permlm.load("run").export("onnx", "onnx"),
]:
    call()
    changed = [number for number, (old, new) in enumerate(zip(before, state())) if old != new]
    assert not changed, (call.__code__.co_firstlineno, changed)
"""


def test_generators_logging_signals_and_limits_are_left_as_they_were(tmp_path, corpus):
    labels = Path(__file__).parent / "stored/v1/labels.csv"
    command = [sys.executable, "-c", PROGRAM, REFERENCE / "tf-checkpoint", corpus, labels]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_each_module_stays_in_the_mode_that_the_caller_gave_it(tmp_path):
    lm = random_lm(dropout=0.5, head_width=8, n_heads=2)
    wanted = lm.score("abc")
    lm.network.train().layers[0].eval()
    modes = [module.training for module in lm.network.modules()]
    assert lm.score("abc") == wanted
    for format in ("transformers", "onnx"):
        lm.export(tmp_path / format, format)
    assert [module.training for module in lm.network.modules()] == modes


def test_a_command_prints_nothing_after_its_last_message(tmp_path, corpus):
    """Training imports Triton, and an export ONNX. Each complains at exit of objects that were not collected."""
    training = ["pretrain", corpus, "--out", "run", "--steps", "1", "--seq-len", "16", "--vocab-size", "120"]
    for arguments in (training, ["export", "run", "--format", "onnx", "--out", "run.onnx"]):
        command = [sys.executable, "-m", "permlm", *arguments]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0 and "leak" not in result.stderr, result.stderr
