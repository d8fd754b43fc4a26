"""What users wrote or stored with one release keeps working in the next."""

import contextlib
import doctest
import inspect
import json
import pkgutil
import re
import shutil
import tarfile
from pathlib import Path

import pytest
import released
import torch
from helpers import close, json_rows

import permlm
from permlm.model.network import Network
from permlm.text.store import TokenStore
from permlm.text.tokenizer import Tokenizer

TESTS = Path(__file__).parent


def public_functions():
    methods = [value for name, value in vars(permlm.LanguageModel).items() if callable(value) and name[0] != "_"]
    functions = [value for name in permlm.__all__ if inspect.isfunction(value := getattr(permlm, name))]
    of_tokenizer = [getattr(Tokenizer, name) for name in ("encode", "decode", "tokenize", "piece")]
    return [
        *functions,
        *methods,
        *of_tokenizer,
        permlm.Results.to_frame,
        *(getattr(permlm.Document, name) for name in ("place", "to_bytes", "diff", "write", "protect")),
        Network.forward,
        Network.logits,
        permlm.Memory.empty,
        permlm.Memory.reset,
    ]


def test_the_names_that_the_manual_promises_exist():
    table = (TESTS.parent / "docs/interface.md").read_text().split("## What stays")[1].split("\n## ")[0]
    in_package, of_a_model = re.findall(r"`(permlm\.[\w.]+)`", table), re.findall(r"`lm\.(\w+)`", table)
    methods = re.findall(r"`(\w+)`", re.search(r"^\| `permlm.LanguageModel` \|(.*)", table, re.MULTILINE)[1])
    assert in_package and all(map(pkgutil.resolve_name, in_package))
    assert of_a_model and methods and {*of_a_model, *methods} <= set(dir(permlm.LanguageModel))


def test_the_promised_attributes_and_generates_options_work(run):
    lm = permlm.load(run)
    assert lm.network.config.relative and lm.tokenizer.vocab_size == lm.network.config.vocab_size
    options = {"temperature": 0.5, "top_k": 3, "top_p": 0.9, "seed": 1, "repetition_penalty": 1.1, "min_tokens": 2}
    options |= {"suffix": "milk.", "reencode_every": 2}
    assert lm.generate("The", 3, **options) == "".join(lm.stream("The", 3, **options))


@pytest.mark.parametrize(
    "public", [*public_functions(), permlm.Batch, permlm.Texts], ids=lambda public: public.__qualname__
)
def test_each_public_function_documents_its_arguments_and_its_example_runs(public, workspace):
    documented = re.findall(r"^    \**(\w+):", inspect.getdoc(public), re.MULTILINE)
    assert documented == [name for name in inspect.signature(public).parameters if name != "self"]
    test = doctest.DocTestParser().get_doctest(public.__doc__, dict(workspace), public.__qualname__, None, None)
    failed, attempted = doctest.DocTestRunner().run(test)
    assert attempted and not failed


@pytest.fixture(scope="module")
def workspace(tmp_path_factory, run, corpus):
    with contextlib.chdir(tmp_path_factory.mktemp("examples")):
        shutil.copytree(run, "run")
        shutil.copytree(corpus.parent, "texts")
        shutil.copy(TESTS / "stored/v1/labels.csv", "reviews.csv")
        Path("sentences.txt").write_text("The cat drinks milk.\nThe owl hunts mice.\n")
        Path("notes.md").write_text("# Notes\n\nThe *cat* drinks mikl.\n")
        classifier = permlm.load(TESTS / "stored/v1/classifier")
        yield {"permlm": permlm, "torch": torch, "lm": permlm.load("run"), "classifier": classifier}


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


def assert_alike(ours, theirs, place="", tolerance=2e-4):
    if isinstance(theirs, dict | list):
        keys = list(theirs) if isinstance(theirs, dict) else range(len(theirs))
        assert len(ours) == len(theirs), place
        for key in keys:
            assert_alike(ours[key], theirs[key], f"{place}/{key}", tolerance)
    else:
        assert ours == (pytest.approx(theirs, 1e-5, tolerance) if isinstance(theirs, float) else theirs), place


@pytest.mark.parametrize("kernel", ["tiled"], indirect=True)  # the compiled attention draws other dropout masks
def test_the_first_releases_program_resumes_every_kind_of_run_and_gets_its_answers(
    tmp_path, monkeypatch, capsys, kernel
):
    with tarfile.open(TESTS / "stored" / "v1-runs.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    ours, theirs = released.answers(), json.loads(Path("answers.json").read_text())
    # These scores were wrong then. Forward and random ones depended on the length of a text that takes several
    # windows, or that a masked model reads. RoBERTa's tokenizer scored the space at the end.
    for answers in (ours, theirs):
        for filling in (x for own in answers.values() if "fillings" in own for x in own["fillings"]):
            for newer in ("share", "order", "steps"):
                filling.pop(newer, None)
        for name in filter(re.compile("bert|mlm").search, answers):
            if "scores" in answers[name]:
                answers[name]["scores"] = [] if name == "roberta" else answers[name]["scores"][1::2]
    assert ours.keys() == theirs.keys()
    for name in theirs:
        # The one step that is left has other targets or segments than it had then. The fast recipe's clm draws none.
        has_other_batch = re.search("fast-[pm]lm|paper", name)
        assert_alike(ours[name], theirs[name], name, 0.05 if has_other_batch else 2e-4)
    assert capsys.readouterr().err.count("from step 2") == 22
    assert [permlm.load(family).network.config.family for family in released.FAMILIES] == released.FAMILIES


def test_version_2_models_adapters_and_runs_open_whole(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(TESTS / "stored" / "v2", tmp_path / "v2"))
    expected = json.loads(Path("expected.json").read_text())
    for name in ("base", "run", "masked"):
        close(permlm.load(name).score(expected["text"], context="the", end=True).log_prob, expected[name], 1e-4)
    close(permlm.load("classifier").predict(expected["text"])["probability"], expected["classifier"])
    permlm.pretrain(TESTS / "stored/v1/text.txt", "run", init="base", lora=1, steps=2, seq_len=16, batch_size=5)
    assert [row["step"] for row in json_rows(Path("run/metrics.jsonl").read_text())] == [1, 2]


@pytest.mark.parametrize("version", ["v3-foreign", "v4"])
def test_models_and_exports_made_from_transformers_folders_open_whole(version):
    expected = json.loads((TESTS / "stored" / version / "expected.json").read_text())
    for name, vector in expected["embedded"].items():
        lm = permlm.load(TESTS / "stored" / version / name)
        assert_alike(lm.embed(expected["text"]).tolist(), vector)
        assert lm.tokenizer.fingerprint() == expected["fingerprints"][name]
        if name in expected.get("generated", {}):
            assert lm.generate(expected["text"], 8) == expected["generated"][name]


def test_version_3_models_open_whole():
    folder = TESTS / "stored" / "v3"
    expected = json.loads((folder / "expected.json").read_text())
    assert_alike(permlm.load(folder / "embedder").embed(expected["text"]).tolist(), expected["embedder"])
    assert_alike(permlm.load(folder / "multilabel").predict(expected["text"]), expected["multilabel"])
