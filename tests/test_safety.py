"""No false success, and nothing lost."""

import copy
import errno
import filecmp
import io
import os
import pickle
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from checkpoints import TEXT, language_model
from helpers import QUICK, REFERENCE, close, json_rows, public_data, random_lm, same_weights

import permlm
from permlm.inference.filling import gaps
from permlm.storage import claimed, new_output

STORED = Path(__file__).parent / "stored/v1"


def test_training_goes_on_when_no_one_reads_its_messages(tmp_path, corpus):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "permlm", "pretrain", corpus, "--out", tmp_path / "run", "--steps", "1"]
    status = subprocess.run([*command, "--batch-size", "2", "--device", "cpu"], stdout=writer, stderr=writer).returncode
    os.close(writer)
    assert status == 0 and permlm.load(tmp_path / "run").generate("The", 1)


@pytest.mark.parametrize(("number", "listing", "work"), [(errno.EPIPE, 0, 141), (errno.ENOSPC, 2, 2)])
def test_output_that_cannot_be_written_ends_only_a_listing_quietly(run, cli, monkeypatch, number, listing, work):
    class Closed(io.StringIO):
        def write(self, text):
            raise OSError(number, os.strerror(number))

    monkeypatch.setattr(sys, "stdout", Closed())
    assert (cli("generate", run, "The")[0], cli("explain", "a b")[0]) == (listing, work)


@pytest.mark.parametrize("source", ["run", "transformers"])
def test_a_loaded_model_does_not_change_with_its_file(tmp_path, run, source):
    folder = shutil.copytree(run if source == "run" else REFERENCE / "hf-checkpoint", tmp_path / "copy")
    lm, path = permlm.load(folder), folder / "model.safetensors"
    before = lm.score(TEXT).log_prob
    with path.open("r+b") as file:
        file.seek(half := path.stat().st_size // 2)
        file.write(bytes(half))
    assert lm.score(TEXT).log_prob == before
    if source == "run":
        with pytest.raises(permlm.FormatError, match=r"model\.safetensors is corrupt: it fails its checksum"):
            permlm.load(folder)


def writers(run):
    return {
        "out.npy": ["embed", run, STORED / "text.txt", "--per-token"],
        "out.csv": ["predict", STORED / "classifier", STORED / "labels.csv"],
        "out.svg": ["explain", "a b"],
        "exported": ["export", run, "--format", "transformers"],
        "store": ["prepare", STORED / "text.txt", "--characters"],
    }


@pytest.mark.parametrize("out", writers(None))
def test_one_command_at_a_time_writes_an_output_and_a_dead_one_blocks_nothing(tmp_path, run, cli, out):
    command = [*writers(run)[out], "--out", tmp_path / out]
    with claimed(tmp_path / out):
        (draft := tmp_path / f".{out}.partial").write_text("the first command's")
        status, _, messages = cli(*command)
        assert status == 2 and "another command is writing" in messages and draft.read_text() == "the first command's"
    (tmp_path / f".{out}.lock").touch()
    assert cli(*command)[0] == 0 and not list(tmp_path.glob(".*"))


FOLDER_WRITERS = """
import sys
from pathlib import Path
import permlm

stored, run, parent = map(Path, sys.argv[1:])
try:
    parent.joinpath("probe").mkdir()
except OSError:
    pass
else:
    sys.exit("the parent can be written")
permlm.prepare(stored / "text.txt", parent / "store", characters=True)
permlm.pretrain(stored / "text.txt", parent / "run", characters=True, steps=1, batch_size=2, device="cpu")
permlm.finetune(run, stored / "labels.csv", "classify", parent / "classifier", steps=1, device="cpu")
permlm.load(run).save(parent / "saved")
permlm.load(run).export(parent / "exported", "transformers")
permlm.load(run).embed_file(stored / "text.txt", parent / "files/vectors.npy")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it takes away root's rights as Linux does")
def test_an_empty_folder_in_a_read_only_parent_takes_any_output(tmp_path, run):
    # Root may write anywhere, unless it gives up that right.
    unprivileged = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] * (os.geteuid() == 0)
    if unprivileged and (not shutil.which("setpriv") or subprocess.run([*unprivileged, "true"]).returncode):
        pytest.skip("root cannot give up its rights here")
    for name in ("store", "run", "classifier", "saved", "exported", "files"):
        (tmp_path / name).mkdir()
    tmp_path.chmod(0o555)
    subprocess.run([*unprivileged, sys.executable, "-c", FOLDER_WRITERS, STORED, run, tmp_path], check=True)
    tmp_path.chmod(0o755)
    assert same_weights(permlm.load(tmp_path / "saved"), permlm.load(run))
    assert permlm.load(tmp_path / "exported").embed("a").size and permlm.load(tmp_path / "run").generate("a", 1)
    assert permlm.load(tmp_path / "classifier").predict("a") and np.load(tmp_path / "files/vectors.npy").size
    assert (tmp_path / "store/tokens.bin").stat().st_size and not list(tmp_path.rglob(".permlm*"))


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize("out", ["exported", "store"])
def test_an_empty_folder_is_filled_and_never_replaced_as_a_mount_point_cannot_be(tmp_path, run, cli, out):
    (tmp_path / "volume/lost+found").mkdir(parents=True)
    (volume := tmp_path / "volume").chmod(0o750)
    before = volume.stat()
    with claimed(volume):
        assert names_in(tmp_path) == ["volume"]  # other containers see the volume, but not its parent
        assert "another command is writing" in cli(*writers(run)[out], "--out", volume)[2]
    assert cli(*writers(run)[out], "--out", volume)[0] == cli(*writers(run)[out], "--out", tmp_path / "new")[0] == 0
    assert names_in(volume) == sorted([*names_in(tmp_path / "new"), "lost+found"])
    assert (volume.stat().st_ino, volume.stat().st_mode) == (before.st_ino, before.st_mode)


@pytest.mark.parametrize("out", ["exported", "store"])
def test_a_command_stopped_while_it_fills_a_folder_can_be_run_again(tmp_path, monkeypatch, run, cli, out):
    (folder := tmp_path / "out").mkdir()
    moments = []

    def replace(source, target, real=os.replace):
        real(source, target)
        if Path(target).parent == folder:  # a copy is what a kill at this moment would leave
            moments.append(shutil.copytree(folder, tmp_path / f"killed-{len(moments)}"))

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", replace)
        assert cli(*writers(run)[out], "--out", folder)[0] == 0
    assert len(moments) == len(names_in(folder)) > 1
    for killed in moments:
        assert cli(*writers(run)[out], "--out", killed)[0] == 0
        assert filecmp.cmpfiles(folder, killed, names_in(folder), shallow=False)[0] == names_in(killed)


def test_a_file_that_appears_in_the_folder_meanwhile_is_not_overwritten(tmp_path):
    with pytest.raises(permlm.StorageError, match="already holds something"), new_output(tmp_path) as draft:
        draft.mkdir()
        (draft / "notes.txt").write_text("ours")
        (tmp_path / "notes.txt").write_text("the user's")
    assert names_in(tmp_path) == ["notes.txt"] and (tmp_path / "notes.txt").read_text() == "the user's"


@pytest.mark.parametrize("out", ["out.npy", "out.csv"])
def test_a_folder_is_not_replaced_by_a_file(tmp_path, run, cli, out):
    (tmp_path / out).mkdir()
    status, _, messages = cli(*writers(run)[out], "--out", tmp_path / out)
    assert status == 2 and "is a folder, and this output is a file" in messages and not names_in(tmp_path / out)


def test_leftover_offsets_are_replaced_but_no_other_file_is(tmp_path, run, cli):
    command = [*writers(run)["out.npy"], "--out", tmp_path / "out.npy"]
    np.save(tmp_path / "out.offsets.npy", np.ones(5))
    assert cli(*command)[0] == 2 and len(np.load(tmp_path / "out.offsets.npy")) == 5
    np.save(tmp_path / "out.offsets.npy", np.ones((5, 3), dtype=np.int64))
    assert cli(*command)[0] == 0 and len(np.load(tmp_path / "out.offsets.npy")) == len(np.load(tmp_path / "out.npy"))


def test_an_unreadable_subfolder_of_a_corpus_is_an_error(tmp_path, corpus, monkeypatch):
    def scandir(path, real=os.scandir):
        if str(path).endswith("private"):
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return real(path)

    shutil.copytree(corpus.parent, tmp_path / "texts")
    (tmp_path / "texts/private").mkdir()
    monkeypatch.setattr(os, "scandir", scandir)
    with pytest.raises(permlm.StorageError, match="private: Permission denied"):
        permlm.prepare(tmp_path / "texts", tmp_path / "store")


def test_a_file_system_need_not_sync_folders(tmp_path, corpus, monkeypatch):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", fsync)
    assert same_weights(permlm.pretrain(corpus, tmp_path / "run", **QUICK), permlm.load(tmp_path / "run"))


@pytest.mark.parametrize("source", ["run", "bert", "llama", "classifier"])
def test_a_model_can_be_pickled_and_copied(tmp_path, run, source):
    if source in ("bert", "llama"):
        language_model(tmp_path, source)
    lm = permlm.load({"run": run, "classifier": STORED / "classifier"}.get(source, tmp_path), precision="bf16")
    text = f"{TEXT} [SEP] <|endoftext|> <sep>"
    for twin in (pickle.loads(pickle.dumps(lm)), copy.deepcopy(lm)):
        assert (twin.embed(text) == lm.embed(text)).all() and repr(twin) == repr(lm)
        assert same_weights(twin, lm)
        next(twin.network.parameters()).data.add_(1)
        assert not same_weights(twin, lm)


@pytest.mark.parametrize(
    "command",
    [
        "prepare @ --out new",
        "prepare TEXT --out @",
        "prepare TEXT --out new --tokenizer @",
        "pretrain TEXT --steps 1 --characters --out @",
        "pretrain TEXT --steps 1 --characters --out new --valid @",
        "pretrain TEXT --steps 1 --out new --init @",
        "pretrain TEXT --steps 1 --characters --out new --config @",
        "pretrain TEXT --steps 1 --out new --init MODEL --add-tokens @",
        *(
            f"finetune MODEL @ --task {task} --out new"
            for task in ("classify", "multilabel", "regress", "tag", "qa", "choice")
        ),
        "finetune MODEL LABELS --task classify --steps 1 --out new --valid @",
        "evaluate MODEL @",
        "evaluate CLASSIFIER @",
        "predict CLASSIFIER @",
        "predict CLASSIFIER LABELS --out @",
        "score @ TEXT",
        "score MODEL @",
        "correct MODEL @",
        "correct MODEL @ --write",
        "embed MODEL @ --out new",
        "embed MODEL TEXT --per-token --out @",
        "export MODEL --format transformers --out @",
        "explain a --out @",
        "compare @ --out new",
    ],
)
def test_no_bad_path_ends_in_a_traceback_or_changes_a_file(tmp_path, monkeypatch, run, cli, command):
    monkeypatch.chdir(tmp_path)
    names = {
        "TEXT": STORED / "text.txt",
        "LABELS": STORED / "labels.csv",
        "CLASSIFIER": STORED / "classifier",
        "MODEL": run,
    }
    binary, files = bytes(range(256)) * 9, {}
    for suffix in (".csv", ".txt", ".json", ".conll", ".xlsx", ".parquet", ".svg"):
        files |= {f"empty{suffix}": b"", f"binary{suffix}": binary, f"folder{suffix}/inner.bin": binary}
    for name, content in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes(content)
    loops = [] if os.name == "nt" else ["loop.csv"]  # a link needs special rights there
    for name in loops:
        Path(name).symlink_to(name)
    for path in [*{name.split("/")[0] for name in files}, "empty.txt/under.csv", "x" * 300 + ".csv", *loops, ""]:
        status, _, messages = cli(*(path if word == "@" else names.get(word, word) for word in command.split()))
        has_no_rows = path.startswith("empty.") or "--add-tokens" in command or path == ""
        assert "permlm: error: " in messages if status else has_no_rows, (path, messages)
        shutil.rmtree("new", ignore_errors=True)
        Path("new").unlink(missing_ok=True)
    assert all(Path(name).read_bytes() == content for name, content in files.items())


@pytest.mark.parametrize(
    "command",
    [
        "score MODEL TEXT",
        "embed MODEL TEXT --out new",
        "embed MODEL TEXT --out new --per-token",
        "fill MODEL -",
        "generate MODEL - --max-tokens 1",
        "evaluate MODEL TEXT",
        "prepare TEXT --tokenizer MODEL --out new",
        "pretrain TEXT --init MODEL --out new --steps 1 --batch-size 2",
        "finetune MODEL TEXT --task classify --out new --steps 1",
        "predict CLASSIFIER TEXT",
        "evaluate CLASSIFIER TEXT",
    ],
)
def test_every_command_gives_one_notice_of_unknown_tokens(tmp_path, monkeypatch, run, cli, command):
    monkeypatch.chdir(tmp_path)
    texts = [f"Ω {'milk ' * n}" for n in range(20)]
    Path("a.csv").write_text("text,label\n" + "".join(f"{x},{n % 2}\n" for n, x in enumerate(texts)), encoding="utf-8")
    piped = "\n".join(text + "<mask>" * command.startswith("fill") for text in texts)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(piped.encode())))
    names = {"TEXT": "a.csv", "MODEL": run, "CLASSIFIER": STORED / "classifier"}
    status, _, messages = cli(*(names.get(word, word) for word in command.split()))
    assert status == 0 and messages.count("unknown token") == messages.count("20 unknown tokens, such as 'Ω'") == 1


def test_a_very_long_text_is_tokenised_only_near_its_gaps(monkeypatch):
    lm, text = random_lm(alphabet="ab "), "ab a " * 20_000
    text = f"{text}<mask>{text}<mask>{text}"
    lengths, tokenize = [], lm.tokenizer.tokenize
    monkeypatch.setattr(lm.tokenizer, "tokenize", lambda x, **how: lengths.append(len(x)) or tokenize(x, **how))
    bounded = lm.fill(text, 2)
    assert max(lengths) < 70_000
    monkeypatch.setattr(gaps, "_CHARS_A_TOKEN", 10**6)
    assert bounded == lm.fill(text, 2)


@pytest.mark.parametrize("family", ["bert", "llama"])
def test_a_long_stream_spells_the_same_text_from_its_last_tokens_alone(tmp_path, monkeypatch, family):
    language_model(tmp_path, family)
    lm, lengths = permlm.load(tmp_path), []
    whole, spell = lm.generate("the", 200, min_tokens=200, seed=1, temperature=3), lm.tokenizer.continuation
    monkeypatch.setattr(lm.tokenizer, "continuation", lambda ids: lengths.append(len(ids)) or spell(ids))
    assert "".join(lm.stream("the", 200, min_tokens=200, seed=1, temperature=3)) == whole and max(lengths) < 70


@pytest.mark.parametrize("language", ["en", "zh"])
def test_the_default_run_on_20_kb_beats_the_unigram_loss_and_keeps_its_best_weights(tmp_path, language):
    text = public_data(f"corpus-{language}/valid.txt").read_bytes()[:20_000].decode(errors="ignore")
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    lm = permlm.pretrain(tmp_path / "a.txt", tmp_path / "run")
    rows = [row for row in json_rows((tmp_path / "run/metrics.jsonl").read_text()) if "valid_loss" in row]
    best = min(rows, key=lambda row: row["valid_loss"])
    assert best["valid_loss"] < best["valid_unigram_loss"] - 0.1
    assert lm._model.card["results"]["step"] == best["step"] and same_weights(lm, permlm.load(tmp_path / "run"))
    close(lm._model.card["results"]["valid_loss"], best["valid_loss"], 1e-3)
