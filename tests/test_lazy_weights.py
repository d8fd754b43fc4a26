"""A model in bf16 or int8 holds only rounded weights, and reads its files again for the float32 ones."""

import gc
import os
import pickle
import shutil

import pytest
import safetensors.torch
import torch
from checkpoints import language_model
from helpers import PICKLES, REFERENCE, same_weights

import permlm
from permlm.formats import tensors
from permlm.formats.weight_file import WeightFile
from permlm.kernels.cpu.native import library
from permlm.lazy import LazyTensor

TEXT = "the cat drinks milk"


@pytest.fixture
def reads(monkeypatch):
    """A weak reference to each matrix that is read from a file."""
    found, read = [], WeightFile.read

    def watched(*arguments):
        tensor = read(*arguments)
        found.extend([torch.multiprocessing.reductions.StorageWeakRef(tensor.untyped_storage())] * (tensor.ndim == 2))
        return tensor

    monkeypatch.setattr(WeightFile, "read", watched)
    return found


@pytest.mark.parametrize("is_compiled", [True, False])
@pytest.mark.parametrize("precision", ["int8", "bf16", "fp16"])
@pytest.mark.parametrize("family", ["llama", "gpt2", "modernbert"])
def test_no_float32_matrix_is_kept_or_read_again_to_answer(
    tmp_path, monkeypatch, reads, family, precision, is_compiled
):
    monkeypatch.setattr(library, "LIBRARY", library.LIBRARY if is_compiled else None)
    language_model(tmp_path / "model", family)
    lm = permlm.load(tmp_path / "model", device="cpu", precision=precision)
    gc.collect()
    assert reads and all(read.expired() for read in reads)
    reads.clear()
    answers = lm.score(TEXT), lm.generate(TEXT, 3), lm.embed(TEXT).tolist(), lm.correct(TEXT), repr(lm), lm.info
    assert not reads
    assert same_weights(lm, permlm.load(tmp_path / "model", device="cpu"))
    assert (lm.score(TEXT), lm.generate(TEXT, 3)) == answers[:2]


@pytest.mark.parametrize("kind", [*(pytest.param(x, marks=PICKLES) for x in ("bin", "old bin")), "tensorflow", "zip"])
def test_every_format_is_read_a_matrix_at_a_time(tmp_path, reads, kind):
    if kind.endswith("bin"):
        path = shutil.copytree(REFERENCE / "hf-checkpoint", tmp_path / "model")
        weights = safetensors.torch.load((path / "model.safetensors").read_bytes())
        torch.save(weights, path / "pytorch_model.bin", _use_new_zipfile_serialization=kind == "bin")
        (path / "model.safetensors").unlink()
    else:
        path = REFERENCE / "tf-checkpoint"
        path = shutil.make_archive(tmp_path / "release", "zip", path) if kind == "zip" else path
    lm = permlm.load(path, device="cpu", precision="int8")
    assert lm.score(TEXT) == permlm.load(REFERENCE / "hf-checkpoint", device="cpu", precision="int8").score(TEXT)
    assert type(lm._model.network.layers[0].expand.weight) is LazyTensor
    reads.clear()
    assert same_weights(lm, permlm.load(REFERENCE / "hf-checkpoint", device="cpu")) and reads


@PICKLES
@pytest.mark.parametrize("is_zip", [True, False])
def test_a_pickle_gives_what_torch_reads_from_it_and_is_refused_when_cut(tmp_path, is_zip):
    flat, path = torch.randn(60), tmp_path / "pytorch_model.bin"
    saved = {"whole": flat, "tied": flat, "view": flat[7:27].view(4, 5).T, "steps": flat[3::4], "none": flat[:0]}
    saved |= {"half": torch.nn.Parameter(torch.randn(3, 2).bfloat16()), "ids": torch.arange(5).expand(2, 5)}
    saved |= {f"layer.{number}": torch.randn(2) for number in range(12)} | {"one": torch.tensor(2.0)}
    torch.save({"optimizer": {"3": torch.randn(2)}, "step": 3} | saved, path, _use_new_zipfile_serialization=is_zip)
    torch.testing.assert_close(tensors.read_tensors(path), saved, rtol=0, atol=0)
    whole = path.read_bytes()
    for length in range(0, len(whole), len(whole) // 20):
        path.write_bytes(whole[:length])
        with pytest.raises(permlm.FormatError, match=r"pytorch_model\.bin is"):
            tensors.lazy_tensors(path)


@pytest.mark.parametrize("precision", ["int8", "bf16"])
def test_saving_exporting_and_training_use_the_exact_weights(tmp_path, corpus, precision):
    language_model(tmp_path / "base", "gpt2")
    permlm.pretrain(corpus, run := tmp_path / "run", init=tmp_path / "base", lora=2, steps=1, objective="clm")
    exact, lm = permlm.load(run, device="cpu"), permlm.load(run, device="cpu", precision=precision)
    for name, model in {"exact": exact, "rounded": lm}.items():
        model.save(tmp_path / name / "saved")
        model.export(tmp_path / name / "exported", "transformers")
        model.export(tmp_path / name / "peft", "peft")
        permlm.pretrain(corpus, tmp_path / name / "trained", init=model, steps=1, objective="clm")
    written = {
        name: [path.read_bytes() for path in sorted((tmp_path / name).glob("*/*.safetensors"))]
        for name in ("exact", "rounded")
    }
    assert len(written["exact"]) == 4 and written["rounded"] == written["exact"]
    assert same_weights(pickle.loads(pickle.dumps(lm)), exact)
    with torch.inference_mode():
        network = lm.network
    network(permlm.Batch(torch.tensor([[5, 6]]))).content.square().sum().backward()
    assert network.layers[0].expand.weight.grad.any()


@pytest.mark.parametrize("change", ["removed", "overwritten"])
def test_a_model_never_takes_on_what_its_file_has_become(tmp_path, change):
    language_model(folder := tmp_path / "model", "llama")
    exact, lm = permlm.load(folder, device="cpu"), permlm.load(folder, device="cpu", precision="int8")
    before, path = lm.score(TEXT), folder / "model.safetensors"
    if change == "removed":
        shutil.rmtree(folder)
    else:
        path.write_bytes(path.read_bytes()[:-400] + bytes(400))
        os.utime(path, (0, 0))
    assert lm.score(TEXT) == before
    if change == "removed" and os.name != "nt":  # where the open file outlasts its name
        assert same_weights(lm, exact)
    else:
        with pytest.raises(permlm.FormatError, match=r"model\.safetensors has changed since the model was loaded"):
            lm.save(tmp_path / "saved")
        assert not (tmp_path / "saved").exists()


def test_the_safetensors_library_reads_what_we_write(tmp_path):
    written = {"b": torch.tensor([True, False, True]), "名": torch.randn(3, 5).T, "a": torch.randn(3).half()}
    written |= {"one": torch.tensor(2.0, dtype=torch.float64), "none": torch.zeros(0, 4)}
    tensors.write_tensors(path := tmp_path / "a.safetensors", written, checked=True)
    for found in (safetensors.torch.load_file(path), tensors.read_tensors(path)):
        torch.testing.assert_close(found, written, rtol=0, atol=0)
