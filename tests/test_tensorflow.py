"""The authors' releases, sound and damaged."""

import random
import shutil
import zipfile

import pytest
from helpers import REFERENCE, same_weights

import permlm
from permlm import PermlmError
from permlm.formats.tf_bundle import Entry, lazy_tensor
from permlm.formats.weight_file import WeightFile

ORIGINAL = REFERENCE / "tf-tied-relu"
INDEX, DATA = "xlnet_model.ckpt.index", "xlnet_model.ckpt.data-00000-of-00001"


def test_tensorflow_and_transformers_hold_the_same_weights():
    assert same_weights(permlm.load(REFERENCE / "tf-checkpoint"), permlm.load(REFERENCE / "hf-checkpoint"))


def test_a_fine_tuned_checkpoint_is_an_encoder():
    lm = permlm.load(REFERENCE / "tf-finetuned")
    assert lm.hidden_states([20, 21]).equal(permlm.load(REFERENCE / "tf-checkpoint").hidden_states([20, 21]))
    with pytest.raises(PermlmError, match="no language-model head"):
        lm.log_probs([20, 21], [0])
    with pytest.raises(PermlmError, match=r"no tokenizer.*spiece\.model"):
        lm.embed("text")


def test_a_zip_leaves_no_files_whatever_its_files_are_called(tmp_path):
    (tmp_path / "inner").mkdir()
    with zipfile.ZipFile(path := tmp_path / "inner" / "release.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for file in ORIGINAL.iterdir():
            archive.write(file, "release/" + file.name.replace("xlnet_model.ckpt", "model.ckpt-900"))
        archive.writestr("../outside.txt", "x")
        archive.writestr("__MACOSX/release/._model.ckpt-900.index", "x")
    assert same_weights(permlm.load(path), permlm.load(ORIGINAL))
    assert [file.name for file in tmp_path.rglob("*")] == ["inner", "release.zip"]
    path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(PermlmError, match=r"release\.zip is truncated or corrupt"):
        permlm.load(path)


@pytest.mark.parametrize("name", [INDEX, DATA, "zip"])
def test_a_mutated_checkpoint_loads_the_right_weights_or_is_refused(tmp_path, name):
    model = folder = shutil.copytree(ORIGINAL, tmp_path / "copy")
    path = folder / name
    if name == "zip":
        model = path = tmp_path / shutil.make_archive(tmp_path / "release", "zip", folder)
    sound, expected, rng, n_refused = path.read_bytes(), permlm.load(ORIGINAL), random.Random(0), 0
    for _ in range(100):
        at = rng.choice([rng.randrange(len(sound)), len(sound) - 1 - rng.randrange(300)])
        tail = rng.choice([rng.randbytes(1) + sound[at + 1 :], b"\xff" * 9 + sound[at + 9 :], sound[at + 3 :], b""])
        path.write_bytes(sound[:at] + tail)
        try:
            assert same_weights(permlm.load(model), expected)
        except PermlmError:
            n_refused += 1
    assert n_refused > 50


def test_a_claimed_size_is_checked_before_memory_is_taken():
    with pytest.raises(PermlmError, match="beyond its end"):
        lazy_tensor(WeightFile(ORIGINAL / DATA), 1000, "huge", Entry(1, (2**25, 2**25), 0, 0, 2**52, 0, False), "data")


@pytest.mark.parametrize("name", [DATA, "xlnet_config.json"])
def test_a_missing_file_is_named(tmp_path, name):
    (shutil.copytree(ORIGINAL, tmp_path / "copy") / name).unlink()
    with pytest.raises(PermlmError, match=name):
        permlm.load(tmp_path / "copy")
