"""The program that wrote `stored/run-v2` under the last release before version 3 of a run (commit 493ee57), and
`stored/run-v3` under that version. Each was run in /tmp/example, which its adapters therefore name.

runs.tar.xz holds the working folder without its pictures and reports, and expected.json what `answers` gave.
"""

import json
import tarfile
from pathlib import Path

import pytest

import permlm
from permlm.studies.compare.study import compare

SHAPE = {"layers": 1, "width": 16, "characters": True, "seq_len": 16, "batch_size": 2, "valid": ["valid.txt"]}
LORA = {"lora": 1, "lr": 0.05}
TEXT = "The cat drinks milk."


def pretrain(steps):
    return permlm.pretrain("text.txt", "run", **SHAPE, mem_len=16, steps=steps, save_every=1, log_every=1)


def finetune(model, out, steps, **options):
    return permlm.finetune(model, "labels.csv", "classify", out, steps=steps, **options)


def study(steps):
    return compare(["text.txt"], Path("study"), SHAPE | {"steps": steps})


def train():
    pretrain(2)
    study(1)
    finetune("run", "tuned", 1)
    for base in ("run", "tuned", "study/plm-seed0"):
        finetune(base, f"over-{base.partition('/')[0]}", 2, **LORA)


def answers():
    return {name: permlm.load(name).embed(TEXT).tolist() for name in ("over-run", "over-tuned", "over-study")}


def unpack(stored, only=None):
    """Into the working folder. Gives the answers that were stored with it."""
    folder = Path(__file__).parent / "stored" / stored
    with tarfile.open(folder / "runs.tar.xz") as archive:
        archive.extractall(members=only and [archive.getmember(name) for name in only], filter="data")
    return json.loads((folder / "expected.json").read_text())


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """A working folder with the program's inputs. Pictures and reports, which are slow, are left out."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("permlm.studies.compare.evaluation._TARGETS", 12)
    monkeypatch.setattr("permlm.studies.compare.study.write_report", lambda *_: None)
    monkeypatch.setattr("permlm.training.metrics_log.MetricsLog.draw", lambda *_: None)
    unpack("run-v2", only=("text.txt", "valid.txt", "labels.csv"))
