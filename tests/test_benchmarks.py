"""The benchmarks reach into the package, so a change there can break them. Nothing is timed here."""

import importlib
from pathlib import Path

import pytest
import torch

from permlm.model.config import SIZES
from permlm.settings import LoadOptions

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
SMALLEST = {"n_layers": 1, "width": 16, "n_heads": 2, "head_width": 8, "ff_width": 32, "activation": "gelu"}


@pytest.fixture
def benchmark(monkeypatch):
    def imported(name):
        (script,) = BENCHMARKS.glob(f"*/{name}.py")
        monkeypatch.syspath_prepend(script.parent)
        return importlib.import_module(name)

    return imported


@pytest.mark.parametrize("name", [script.stem for script in sorted(BENCHMARKS.glob("*/*.py"))])
def test_every_benchmark_imports_and_says_what_it_is_for(benchmark, name):
    assert benchmark(name).__doc__


@pytest.mark.parametrize(
    "row", ["small-step", "encode-1x16", "finetune-sorted", "generate-32", "scoring", "batches-fast"]
)
def test_both_sides_of_each_kind_of_speed_row_run(benchmark, monkeypatch, capsys, row):
    speed = benchmark("speed")
    for size in SIZES:
        monkeypatch.setitem(SIZES, size, SMALLEST)
    monkeypatch.setattr(speed, "SHORTEST_TIMING", 1e-9)
    monkeypatch.setattr(speed, "matrix_rate", lambda *_: 1e9)
    work = speed.WORK[row](speed.workloads.Setting(LoadOptions(device="cpu")))
    speed.compare(row, work, torch.device("cpu"), torch.float32, n_rounds=1)
    printed = capsys.readouterr().out
    assert printed.startswith(row) and ("activations" in printed) == (row == "small-step")
