"""A run's folder can be shared: nothing in it gives the corpus back."""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import stored_runs
import torch
from helpers import json_rows, same_weights
from processes import launch
from stored_runs import SHAPE, pretrain, study

import permlm
from permlm.pretraining import prepare, run_tokens
from permlm.studies.compare.study import compare
from permlm.text.store import TokenStore
from permlm.training import checkpoints
from permlm.training.updater import Updater

PHRASES = ["serves", "chases", "drinks", "hunts ", "sticks"]
pytestmark = pytest.mark.usefixtures("workspace")
workspace = stored_runs.workspace


def leaks(folder, model):
    """The files that hold words of the corpus: as text, as ids, or as states that lie nearest to their embeddings."""
    lm, found = permlm.load(model), set()
    spellings = [x.encode() for x in PHRASES] + [np.array(lm.tokenizer.encode(x), "<u2").tobytes() for x in PHRASES]
    embeddings = torch.nn.functional.normalize(lm.network.embeddings.tokens.weight.detach())
    for path in (path for path in Path(folder).rglob("*") if path.is_file()):
        tensors = safetensors.torch.load_file(path, backend="pread") if path.suffix == ".safetensors" else {}
        states = [x[0].view(torch.float32).flatten(0, 1) for x in tensors.values() if x.ndim == 4]
        read = "".join(lm.tokenizer.decode((x.nan_to_num() @ embeddings.T).argmax(1).tolist()) for x in states)
        if any(x in path.read_bytes() for x in spellings) or any(x in read for x in PHRASES):
            found.add(path.name)
    return found


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def steps_of(run):
    return [row["step"] for row in json_rows(Path(run, "metrics.jsonl").read_text())]


def test_a_new_run_and_a_new_comparison_leak_nothing():
    pretrain(2)
    study(1)
    assert not leaks("run", "run") and not leaks("study", "study/plm-seed0")
    assert leaks("run.tokens", "run") == leaks("study.tokens", "study/plm-seed0") == {"tokens.bin"}


@pytest.mark.parametrize("steps", [2, 3])
def test_an_earlier_run_and_comparison_stop_leaking_once_they_are_resumed(steps):
    stored_runs.unpack("run-v2")
    tokens = Path("run/data/tokens.bin").read_bytes()
    shutil.copytree("run/data", "run/.data.partial")
    shutil.copytree("run/checkpoints/step-00000002", "run/checkpoints/damaged-step-00000003")
    assert leaks("run", "run") == {"tokens.bin", "state.safetensors"} and leaks("study", "study/plm-seed0")
    pretrain(steps)
    study(steps - 1)
    assert not leaks("run", "run") and not leaks("study", "study/plm-seed0")
    assert Path("run.tokens/data/tokens.bin").read_bytes() == tokens and steps_of("run") == [1, 2, 3][:steps]


def test_an_earlier_run_keeps_its_memory_even_if_it_is_stopped_while_that_is_encrypted(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    stored_runs.unpack("run-v2")
    memory = safetensors.torch.load_file("run/checkpoints/step-00000002/state.safetensors", backend="pread")[
        "memory/states"
    ]
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(checkpoints, "write_json", interrupt)
        pretrain(2)
    pretrain(2)
    restored = []
    monkeypatch.setattr(Updater, "close", lambda updater: restored.append(updater.memory.memory.states))
    pretrain(2)
    assert torch.equal(restored[0], memory) and not leaks("run", "run")
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-00000002"]


@pytest.mark.parametrize("tokens", ["kept", "missing", "truncated", "of other text", "of another tokenizer"])
def test_tokens_are_made_again_with_the_runs_own_tokenizer_and_the_run_ends_as_an_unbroken_one(monkeypatch, tokens):
    unbroken, kept = pretrain(3), contents("run.tokens")
    shutil.rmtree("run/checkpoints/step-00000003")
    if tokens == "missing":
        shutil.rmtree("run.tokens")
    elif tokens == "truncated":
        Path("run.tokens/data/tokens.bin").write_bytes(b"")
    elif tokens != "kept":
        shutil.rmtree("run.tokens/data")
        Path("other.txt").write_text(Path("text.txt").read_text("utf-8")[::-1], "utf-8")
        permlm.prepare("other.txt" if "text" in tokens else "text.txt", "run.tokens/data", vocab_size=60)
    else:
        monkeypatch.delattr(TokenStore, "write")
    monkeypatch.delattr(prepare, "learn_tokenizer")
    assert same_weights(pretrain(3), unbroken)
    assert all(content == kept[path] for path, content in contents("run.tokens").items() if path.suffix == ".bin")


def test_a_new_run_does_not_take_the_tokens_of_a_deleted_one_with_another_default_vocabulary(monkeypatch):
    monkeypatch.setattr("permlm.pretraining.pretrain.DEFAULT_VOCAB_SIZE", 35)
    options = {"layers": 1, "steps": 1, "batch_size": 2, "seq_len": 8}
    narrow = permlm.pretrain("text.txt", "run", width=16, **options)
    shutil.rmtree("run")
    assert permlm.pretrain("text.txt", "run", width=258, **options).tokenizer.vocab_size > narrow.tokenizer.vocab_size


def test_a_run_resumes_if_a_later_release_reads_its_corpus_otherwise(monkeypatch, capsys):
    pretrain(2)
    shutil.rmtree("run.tokens")
    monkeypatch.setattr("permlm.data.corpus.Corpus._texts", lambda _, file: (line.lower() for line in file.lines()))
    pretrain(3)
    assert "with other batches" in capsys.readouterr().err and steps_of("run") == [1, 2, 3]


def test_a_comparison_makes_its_tokens_again_and_other_text_does_not_strand_it():
    before = [trial.scores for trial in study(1).trials]
    shutil.rmtree("study.tokens")
    text = Path("text.txt").read_bytes()
    Path("text.txt").write_bytes(2 * text)
    with pytest.raises(permlm.SettingsError, match="has changed"):
        study(1)
    Path("text.txt").write_bytes(text)
    assert [trial.scores for trial in study(1).trials] == before


@pytest.mark.parametrize("taken_by", ["a file", "a folder", "a store"])
def test_what_the_user_keeps_under_that_name_is_left_alone_and_the_tokens_are_temporary(monkeypatch, taken_by):
    Path("scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(Path("scratch").resolve()))
    if taken_by == "a file":
        Path("run.tokens").write_text("mine")
    else:
        permlm.prepare("text.txt", "run.tokens/data" if taken_by == "a folder" else "run.tokens", vocab_size=60)
    before = contents(".")
    pretrain(1)
    pretrain(2)
    assert {path: content for path, content in contents(".").items() if path.parts[0] != "run"} == before
    assert steps_of("run") == [1, 2] and not leaks("run", "run")


def test_the_tokens_of_a_run_inside_its_corpus_are_no_part_of_that_corpus():
    Path("texts").mkdir()
    shutil.move("text.txt", "texts")
    for steps in (1, 2):
        permlm.pretrain("texts", "texts/run", **SHAPE, steps=steps)
    assert steps_of("texts/run") == [1, 2]


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions")
def test_the_tokens_of_a_private_run_are_private():
    Path("run").mkdir(0o700)
    pretrain(1)
    assert Path("run.tokens").stat().st_mode & 0o077 == 0


@pytest.mark.skipif(sys.platform == "win32", reason="needs a fork server")
def test_two_processes_share_temporary_tokens(tmp_path):
    Path("run.tokens").write_text("mine")
    flags = ["--layers", 1, "--width", 16, "--seq-len", 16, "--batch-size", 2, "--steps", 1, "--vocab-size", 60]
    results = launch(["pretrain", tmp_path / "text.txt", "--out", tmp_path / "run", *flags], 2)
    assert [status for status, _ in results] == [0, 0], results
    assert json.loads(Path("run/permlm.json").read_text())["card"]["results"]["step"] == 1


def test_a_process_that_cannot_see_the_first_ones_tokens_makes_the_same_ones(monkeypatch):
    expected = pretrain(1)
    shutil.rmtree("run")
    shutil.rmtree("run.tokens")
    monkeypatch.setattr(run_tokens, "is_store", lambda _: False)
    assert same_weights(pretrain(1), expected)


def rewrite_tokenizer(model, change):
    definition = json.loads((path := Path(model, "tokenizer.json")).read_text("utf-8"))
    change(definition)
    path.write_text(json.dumps(definition), "utf-8")


STARTS = {
    "--init": lambda steps: permlm.pretrain("text.txt", "out", init="start", batch_size=2, steps=steps),
    "--lora": lambda steps: permlm.pretrain("text.txt", "out", init="start", batch_size=2, lora=1, steps=steps),
    "--add-tokens": lambda steps: permlm.pretrain("text.txt", "out", init="start", add_tokens=["milk"], steps=steps),
    "--tokenizer": lambda steps: permlm.pretrain("text.txt", "out", tokenizer="start", width=16, steps=steps),
    "finetune": lambda steps: stored_runs.finetune("start", "out", steps, lora=1),
}


@pytest.mark.parametrize("start", STARTS)
def test_a_run_keeps_its_tokenizer_when_that_of_its_start_gets_another_normaliser(start):
    pretrain(1).save("start")
    before = STARTS[start](1).tokenizer.encode("The cat")
    shutil.rmtree("out.tokens", ignore_errors=True)
    rewrite_tokenizer("start", lambda definition: definition.update(normalizer={"type": "Lowercase"}))
    assert permlm.load("start").tokenizer.encode("The cat") != before
    assert STARTS[start](2).tokenizer.encode("The cat") == permlm.load("out").tokenizer.encode("The cat") == before
    assert steps_of("out") == [1, 2]


def test_a_comparison_keeps_its_tokenizer_too():
    pretrain(1).save("start")
    options = SHAPE | {"characters": None, "tokenizer": "start", "steps": 1}
    before = [trial.scores for trial in compare(["text.txt"], Path("study"), options).trials]
    rewrite_tokenizer("start", lambda definition: definition.update(normalizer={"type": "Lowercase"}))
    assert [trial.scores for trial in compare(["text.txt"], Path("study"), options).trials] == before


def test_a_run_is_refused_when_its_start_gets_other_ids():
    def swap(definition):
        ids = definition["model"]["vocab"]
        ids["a"], ids["e"] = ids["e"], ids["a"]

    pretrain(1).save("start")
    STARTS["--init"](1)
    rewrite_tokenizer("start", swap)
    with pytest.raises(permlm.SettingsError, match="its tokenizer has changed"):
        STARTS["--init"](2)
