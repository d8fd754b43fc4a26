"""What users wrote or stored with one release keeps working in the next."""

import dataclasses
import inspect
import json
import shutil
from pathlib import Path

from helpers import close, json_rows

import permlm
from permlm.cli.main import build_app
from permlm.inference.embed import TokenVectors
from permlm.inference.fill import Filling
from permlm.inference.score import Score, TokenScore
from permlm.model.network import Output
from permlm.text.store import TokenStore

TESTS = Path(__file__).parent


def public_interface():
    """Names may be added to interface.json, but never taken out or moved."""
    classes = [permlm.Batch, Output, Score, TokenScore, Filling, TokenVectors]
    found = {kind.__name__: [field.name for field in dataclasses.fields(kind)] for kind in classes}
    methods = [value for name, value in vars(permlm.LanguageModel).items() if callable(value) and name[0] != "_"]
    for function in [permlm.load, permlm.prepare, permlm.pretrain, permlm.finetune, permlm.Memory.empty, *methods]:
        found[function.__qualname__] = list(inspect.signature(function).parameters)
    app = build_app()
    for command in (name for name in app if not name.startswith("-")):
        names = {name for argument in app[command].assemble_argument_collection() for name in argument.names}
        found[f"permlm {command}"] = sorted(name for name in names if name.startswith("--"))
    return found


def test_the_public_names_arguments_and_flags_are_the_recorded_ones():
    recorded = json.loads((TESTS / "stored" / "interface.json").read_text())
    assert {name: " ".join(parts) for name, parts in public_interface().items()} == recorded


def test_version_1_models_runs_and_stores_open_whole(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(TESTS / "stored" / "v1", tmp_path / "v1"))
    expected = json.loads(Path("expected.json").read_text())
    for name in ("model", "run"):
        close(permlm.load(name).score(expected["text"]).log_prob, expected[name], 1e-4)
    close(permlm.load("classifier").predict(expected["text"])["probability"], expected["classifier"])

    store = TokenStore.open(Path("store"))
    first_line = Path("text.txt").read_text(encoding="utf-8").splitlines()[0]
    assert store.tokenizer.decode(store.tokens[: len(first_line)]) == first_line and len(store.document_ends) == 12

    permlm.pretrain("text.txt", "run", init="model", steps=2, seq_len=8, mem_len=4, batch_size=2, optimizer="muon")
    permlm.finetune("model", "labels.csv", "classify", "classifier", steps=2)
    for name in ("run", "classifier"):
        assert [row["step"] for row in json_rows(Path(name, "metrics.jsonl").read_text())] == [1, 2]
