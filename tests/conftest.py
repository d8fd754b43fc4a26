import gc
import logging
import os
import sys
from pathlib import Path

import pytest
import torch
from helpers import FACTS, KERNEL_NAMES, prose
from hypothesis import HealthCheck, settings

import permlm
from permlm.engine import devices
from permlm.kernels.cpu.native import library
from permlm.settings import VocabularyOptions
from permlm.text.vocabulary import learn_tokenizer

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=30,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"
devices.best_device = lambda: "cpu"  # many tests compare bits, so one that wants a GPU names it
logging.getLogger("c10d-NullHandler-dcp_logger").disabled = True  # pytest would keep two records for each saved tensor

if sys.platform == "win32":  # the tests' own files are UTF-8 with the line ends that they spell, as on other systems
    _read, _write = Path.read_text, Path.write_text
    Path.read_text = lambda path, encoding="utf-8", errors=None: _read(path, encoding, errors)
    Path.write_text = lambda path, text, encoding="utf-8", errors=None, newline="": _write(
        path, text, encoding, errors, newline
    )


def pytest_collection_finish():
    """The imports have made millions of lasting objects, which every search for garbage would visit again."""
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_unconfigure():
    """Triton would list its frozen objects as leaks at exit."""
    gc.unfreeze()


@pytest.fixture(autouse=True)
def unrouted(request):
    """pytest adds logging handlers of its own. Without `caplog`, a test sees messages as a program with none does."""
    logger = logging.getLogger("permlm")
    with pytest.MonkeyPatch.context() as patch:
        if "caplog" not in request.fixturenames:
            patch.setattr(logger, "hasHandlers", lambda: False)
        yield
    logger.setLevel(logging.NOTSET)


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    path = tmp_path_factory.mktemp("corpus") / "text.txt"
    path.write_text(prose(120), encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def run(tmp_path_factory, corpus):
    """A finished run, which tests must not change."""
    folder = tmp_path_factory.mktemp("run") / "run"
    tokenizer = learn_tokenizer([prose(20)], VocabularyOptions())
    tokenizer.with_terms(["The", *(word for fact in FACTS for word in fact)]).save(folder.with_name("tokenizer"))
    permlm.pretrain(corpus, folder, tokenizer=folder.with_name("tokenizer"), steps=60, batch_size=16, seq_len=16)
    return folder


@pytest.fixture(scope="module", params=["1", "avx2"] if torch.backends.cpu.get_cpu_capability() == "AVX512" else ["1"])
def compiled_kernels(request):
    """Each build that this processor can run, whatever its default is."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PERMLM_NATIVE", request.param)
        patch.setattr(library, "LIBRARY", library.load())
        if library.LIBRARY is None:
            pytest.skip("the compiled kernels were not built, or this processor has no AVX2")
        yield
    torch.set_num_threads(1)


@pytest.fixture(params=KERNEL_NAMES)
def kernel(request):
    """Each name that `with_kernel` takes. The compiled kernels are on for "compiled" alone."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PERMLM_NATIVE", "1" if request.param == "compiled" else "0")
        patch.setattr(library, "LIBRARY", library.load())
        if request.param == "compiled" and library.LIBRARY is None:
            pytest.skip("the compiled kernels were not built, or this processor has no AVX2")
        yield request.param


@pytest.fixture
def cli(capsys):
    """Run a command in this process; gives its exit status, output and messages."""
    from permlm.cli.main import run

    def call(*arguments):
        capsys.readouterr()
        status = run([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return call
