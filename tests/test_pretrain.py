"""`permlm pretrain`, as a user meets it."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import CHINESE, QUICK, REFERENCE, close, json_rows, prose, same_weights

import permlm
from permlm import PermlmError
from permlm.pretraining.pretrain import _conclude
from permlm.pretraining.recipes import choose_recipe, new_network
from permlm.settings import PretrainOptions
from permlm.training.checkpoints import Counters

FLAGS = ["--steps", 2, "--batch-size", 4, "--seq-len", 16, "--vocab-size", 120]


def test_a_run_learns_reports_and_is_a_model(run, corpus, cli):
    rows = json_rows((run / "metrics.jsonl").read_text())
    assert [row["step"] for row in rows] == [10, 20, 30, 40, 50, 60]
    assert rows[-1]["n_tokens"] == 60 * 8 * 32 and rows[-1]["seconds"] > rows[0]["seconds"]
    assert rows[-1]["valid_loss"] < rows[-1]["valid_unigram_loss"] - 1
    assert (run / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert permlm.load(run).fill("The owl <mask> mice.")[0].text == "The owl hunts mice."
    [results] = json_rows(cli("evaluate", run, corpus, "--json")[1])
    assert results["loss"] < 1.5
    close(results["perplexity"], torch.tensor(results["loss"]).exp())


@pytest.mark.parametrize("recipe", ["fast", "paper"])
@pytest.mark.parametrize("positions", ["relative", "absolute"])
@pytest.mark.parametrize("objective", ["plm", "clm", "mlm"])
def test_every_objective_scheme_and_recipe_trains_and_saves_what_it_returns(
    tmp_path, corpus, objective, positions, recipe
):
    options = {"objective": objective, "positions": positions, "recipe": recipe, "batch_size": 3, "seq_len": 17}
    lm = permlm.pretrain(corpus, tmp_path / "run", **QUICK | options)
    loaded = permlm.load(tmp_path / "run")
    assert same_weights(lm, loaded)
    close(loaded.score("The cat drinks milk.").log_prob, lm.score("The cat drinks milk.").log_prob, 1e-4)


@pytest.mark.parametrize("shape", [{}, {"layers": 1, "width": 256}, {"positions": "absolute"}, {"recipe": "paper"}])
def test_a_new_clm_starts_near_the_loss_of_the_other_objectives(tmp_path, shape):
    corpus = Path(__file__).parent.parent / "LICENSE"  # real prose, in which few tokens follow themselves
    losses = {}
    for objective in ("plm", "mlm", "clm"):
        options = {"steps": 1, "batch_size": 2, "vocab_size": 300, "lr": 1e-9} | shape
        permlm.pretrain(corpus, tmp_path / objective, objective=objective, **options)
        losses[objective] = json_rows((tmp_path / objective / "metrics.jsonl").read_text())[-1]["valid_loss"]
    assert losses["clm"] < max(losses["plm"], losses["mlm"]) + 2, losses


def test_each_part_of_the_paper_recipe_can_be_switched_off(tmp_path, corpus, cli):
    parts = ["--no-spans", "--no-two-segments", "--no-reversed-rows", "--mem-len", 0, "--reuse-len", 0]
    assert cli("pretrain", corpus, "--out", tmp_path / "run", "--recipe", "paper", *FLAGS, *parts)[0] == 0
    settings = json.loads((tmp_path / "run" / "run.json").read_text())["identity"]
    assert not any(settings[name] for name in ("spans", "two_segments", "reversed_rows", "mem_len", "reuse_len"))


def test_chinese_in_gb18030_with_held_out_text_inside_the_folder(tmp_path, cli):
    (folder := tmp_path / "文本").mkdir()
    (folder / "train.txt").write_bytes("\r\n".join(CHINESE * 40).encode("gb18030"))
    (folder / "valid.txt").write_text("\n".join(CHINESE), encoding="utf-8")
    status, out, messages = cli("pretrain", folder, "--valid", folder / "valid.txt", "--out", tmp_path / "run", *FLAGS)
    assert (status, out) == (0, "")
    assert "GB18030" in messages and "left out of the training text" in messages and "unigram loss" in messages
    text = permlm.load(tmp_path / "run").fill("今天<mask>，我们")[0].text
    assert text.startswith("今天") and text.endswith("，我们") and " " not in text


def test_a_prepared_store_gives_the_run_that_its_text_gives(tmp_path, corpus):
    store = permlm.prepare(corpus, tmp_path / "store", vocab_size=120)
    options = {name: value for name, value in QUICK.items() if name != "vocab_size"}
    assert same_weights(
        permlm.pretrain(store, tmp_path / "a", **options), permlm.pretrain(corpus, tmp_path / "b", **QUICK)
    )
    assert not (tmp_path / "a.tokens").exists()


def test_flags_override_the_toml_file(tmp_path, corpus, cli):
    (config := tmp_path / "run.toml").write_text(
        "minutes = 9\nbatch-size = 3\nseq_len = 12\nlr = 1\n", encoding="utf-8-sig"
    )
    assert cli("pretrain", corpus, "--out", tmp_path / "run", "--config", config, "--steps", 2, "--seq-len", 8)[0] == 0
    assert json_rows((tmp_path / "run" / "metrics.jsonl").read_text())[-1]["n_tokens"] == 2 * 3 * 8


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (b"", [], "empty"),
        (b"\n \n", ["--tokenizer", REFERENCE / "tf-checkpoint"], "empty"),
        (bytes(range(256)) * 9, [], "binary"),
        (b"hello world", [], "too little text"),
        (prose(9).encode(), ["--seq-len", 4096], "too little text"),
        (None, ["--reuse-len", 99], "--reuse-len 99 must be at most --seq-len 64"),
        (None, ["--predict-fraction", 1.5], "--predict-fraction"),
        (None, ["--predict-fraction", 0.001], "less than one target"),
        (None, ["--positions", "absolute", "--mem-len", 8], "--mem-len needs relative positions"),
        (None, ["--steps", 2.5], "whole number"),
        (None, ["--steps", 5, "--minutes", 1], "only one of"),
        (None, ["--lr", "nan"], "--lr"),
        (None, ["--seq-len", 10**9], "--seq-len"),
        (None, ["--device", "cuda:99"], "not available"),
        (None, ["--size", "huge"], "huge"),
        (None, ["--config", "missing.toml"], "missing.toml"),
        (None, ["--config", "typo.toml"], "typo.toml: unknown setting 'stesp'; did you mean 'steps'?"),
        (None, ["--valid", "missing.txt"], "missing.txt does not exist"),
        (None, ["--tokenizer", "typo.toml"], "not a whole SentencePiece model"),
        (None, ["--init", REFERENCE / "tf-checkpoint", "--size", "base"], "--size base contradicts"),
        (None, ["--init", REFERENCE / "tf-checkpoint", "--positions", "absolute"], "contradicts"),
        (None, ["--init", REFERENCE / "tf-checkpoint", "--vocab-size", 99], "contradicts"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_gets_one_message_and_leaves_nothing_behind(tmp_path, monkeypatch, cli, content, flags, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_bytes(prose(50).encode() if content is None else content)
    (tmp_path / "typo.toml").write_text("stesp = 3")
    status, out, messages = cli("pretrain", "text.txt", "--out", "run", *flags)
    assert (status, out) == (2, "") and message in messages.splitlines()[-1]
    assert not list(tmp_path.glob("*run*"))


@pytest.mark.parametrize("command", ["pretrain", "prepare"])
def test_an_out_that_holds_something_else_is_left_alone(tmp_path, corpus, cli, command):
    (tmp_path / "notes.txt").write_text("mine")
    for out in (tmp_path, tmp_path / "notes.txt", tmp_path / "notes.txt" / "run"):
        assert cli(command, corpus, "--out", out)[0] == 2
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_init_continues_a_model_and_shows_the_loss_before_and_after(tmp_path, corpus, run, cli):
    status, _, messages = cli("pretrain", corpus, "--init", run, "--out", tmp_path / "more", "--steps", 1, "--lr", 1e-9)
    loss = json_rows((run / "metrics.jsonl").read_text())[-1]["valid_loss"]
    assert status == 0 and f"{loss:.3f} before, {loss:.3f} after" in messages


@pytest.mark.parametrize("source", ["tf-checkpoint", "tf-finetuned"])
def test_added_terms_become_single_tokens_and_the_old_ones_keep_their_weights(tmp_path, corpus, source):
    (terms := tmp_path / "terms.txt").write_text("zebrafish\n\n北京\nthe\n", encoding="utf-8")
    options = {"tokenizer": REFERENCE / "tf-checkpoint"}  # which a fine-tuned checkpoint lacks
    options |= {"init": REFERENCE / source, "add_tokens": [terms, "New York"], "lr": 1e-12, "steps": 1, "batch_size": 2}
    permlm.pretrain(corpus, tmp_path / "run", **options)
    lm, before = permlm.load(tmp_path / "run"), permlm.load(REFERENCE / source)
    assert lm.tokenizer.encode("the zebrafish New York北京") == [20, 500, 502, 501]
    close(lm.hidden_states([20, 30]), before.hidden_states([20, 30]))
    assert lm.log_probs([500, 20], [0]).shape == (1, 503)
    assert lm._engine.abilities.window == 512  # short training windows do not shrink what it reads


def test_a_tokenizer_json_without_special_tokens_gets_them(tmp_path, corpus):
    import tokenizers

    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train([str(corpus)], vocab_size=300, show_progress=False)
    backend.save(str(tmp_path / "tokenizer.json"))
    options = {"steps": 1, "recipe": "paper", "predict_fraction": 1, "tokenizer": tmp_path / "tokenizer.json"}
    permlm.pretrain(corpus, tmp_path / "run", **options)
    lm = permlm.load(tmp_path / "run")
    assert lm.tokenizer.encode("café <sep>") == backend.encode("café <sep>").ids
    assert lm.tokenizer.vocab_size == backend.get_vocab_size() + 6 and lm.fill("The <mask>.")


def test_a_saved_model_loads_the_same_and_overwrites_nothing(tmp_path, run):
    lm = permlm.load(run)
    lm.save(tmp_path / "copy")
    assert same_weights(lm, permlm.load(tmp_path / "copy"))
    with pytest.raises(PermlmError, match="already holds"):
        lm.save(tmp_path / "copy")


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("permlm.json", lambda data: data.replace(b'"format_version": ', b'"format_version": 9'), "upgrade permlm"),
        ("permlm.json", lambda data: data.replace(b'"n_layers": 2', b'"n_layers": 1'), "no place for"),
        ("permlm.json", lambda data: data.replace(b'"width"', b'"wdth"'), "permlm.json.*wdth"),
        ("model.safetensors", lambda data: data[:-9], "truncated or corrupt"),
        ("spiece.model", lambda data: data[:99], "SentencePiece"),
    ],
)
def test_a_damaged_or_newer_model_folder_is_refused(tmp_path, run, file, change, message):
    path = shutil.copytree(run, tmp_path / "copy") / file
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(PermlmError, match=message):
        permlm.load(tmp_path / "copy")


def test_the_demo_reports_its_loss_and_fills_gaps(tmp_path, monkeypatch, cli):
    from permlm.studies import demo

    every = demo._module_docstrings
    monkeypatch.setattr(demo, "_module_docstrings", lambda: [text for text, _ in zip(every(), range(5), strict=False)])
    status, out, _ = cli("demo", "--out", tmp_path / "demo", "--minutes", 0.01)
    assert status == 0 and "Held-out loss" in out and out.count("->") == 4


@pytest.mark.parametrize(("rise", "warns"), [(-0.05, False), (0.002, False), (0.05, True)])
def test_only_a_clear_rise_of_the_held_out_loss_gets_a_warning(tmp_path, recwarn, rise, warns):
    before, after = {"loss": 2.0}, {"loss": 2 + rise, "unigram_loss": 7.0}
    _conclude(Counters(before=before, latest=after, best=after), tmp_path, keeps_best=False)
    assert any("is worse" in str(found.message) for found in recwarn) == warns


def test_one_row_of_odd_length_trains_and_a_run_that_learns_nothing_says_so(tmp_path, corpus, cli):
    flags = ["--recipe", "paper", "--batch-size", 1, "--seq-len", 15, "--steps", 2, "--lr", 1e-9]
    status, _, messages = cli("pretrain", corpus, "--out", tmp_path / "run", *flags)
    assert status == 0 and "the unigram loss, so the model makes little use" in messages
    assert json_rows((tmp_path / "run" / "metrics.jsonl").read_text())[-1]["n_tokens"] == 30


@pytest.mark.parametrize(("size", "window"), [("tiny", 64), ("small", 64), ("base", 128), ("large", 128)])
def test_the_fast_recipe_clamps_distances_at_half_of_its_window(size, window):
    options = PretrainOptions(size=size)
    config = new_network(options, vocab_size=10, mask_id=6)
    assert (choose_recipe(options, config, None).seq_len, config.clamp_len) == (window, window // 2)


def test_a_stopped_run_keeps_the_clamp_that_it_started_with(tmp_path, corpus, monkeypatch):
    labels = Path(__file__).parent / "stored/v1/labels.csv"

    def train(steps):
        return [
            permlm.pretrain(corpus, tmp_path / "run", steps=steps, batch_size=2, vocab_size=120),
            permlm.finetune(None, labels, "classify", tmp_path / "tuned", size="tiny", steps=steps),
        ]

    with monkeypatch.context() as patch:
        for module in ("pretraining.config", "tasks.common.finetune"):
            patch.setattr(f"permlm.{module}.new_network", lambda *x, **y: replace(new_network(*x, **y), clamp_len=7))
        train(1)
    assert [lm.network.config.clamp_len for lm in train(2)] == [7, 7]
