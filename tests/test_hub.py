"""Models by their names on the hub, whether it answers, fails or has moved on."""

import errno
import json
import shutil
from pathlib import Path

import huggingface_hub
import pytest
from checkpoints import TEXT, language_model
from helpers import QUICK, REFERENCE, same_weights
from mock_hub import CUT, HANG, serving

import permlm
from permlm.formats import loading

NAME = "someone/model"
LABELS = Path(__file__).parent / "stored/v1/labels.csv"
LORA = {"lora": 2, "steps": 1, "batch_size": 2}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """A model, and the same with other weights."""
    root = tmp_path_factory.mktemp("hub")
    language_model(root / "first", "modernbert")
    language_model(root / "second", "modernbert", mlp_bias=True)
    return root / "first", root / "second"


@pytest.fixture
def hub(tmp_path, folders):
    with serving(tmp_path / "cache") as hub:
        hub.first = hub.publish(NAME, folders[0])
        yield hub


@pytest.fixture
def silence(hub, monkeypatch):
    def start(file="*"):
        monkeypatch.setattr("permlm.formats.hub._SECONDS_TO_ANSWER", 0.5)
        hub.failures[file] = HANG
        hub.asked.clear()

    return start


@pytest.fixture
def adapter(tmp_path, hub):
    return permlm.finetune(NAME, LABELS, "classify", tmp_path / "adapter", **LORA)


def test_only_names_are_sent_to_the_hub_and_only_the_files_needed_are_fetched(tmp_path, monkeypatch, hub):
    monkeypatch.chdir(tmp_path)
    for path in (tmp_path / "typo", "./typo", "a/b/c", "typo.zip"):
        with pytest.raises(permlm.FormatError, match="does not exist"):
            permlm.load(path)
    assert not hub.asked
    Path("someone").mkdir()  # which hides none of their models
    folder = shutil.copytree(REFERENCE / "hf-checkpoint", tmp_path / "xlnet")
    (folder / "pytorch_model.bin").write_text("the same weights again")
    hub.publish(NAME, folder)
    assert same_weights(permlm.load(NAME), permlm.load(folder))
    assert "model.safetensors" in hub.sent and "pytorch_model.bin" not in hub.sent


@pytest.mark.parametrize("is_mirror", [False, True])
def test_a_branch_is_followed_and_a_commit_stays(hub, folders, capsys, is_mirror):
    hub.is_mirror = is_mirror
    assert same_weights(permlm.load(NAME), permlm.load(folders[0]))
    hub.publish(NAME, folders[1])
    assert same_weights(permlm.load(NAME), permlm.load(folders[1]))
    assert same_weights(permlm.load(NAME, revision=hub.first), permlm.load(folders[0]))
    assert "cache" not in capsys.readouterr().err
    with pytest.raises(permlm.HubError, match=r"revision '?v2"):
        permlm.load(NAME, revision="v2")
    with pytest.raises(permlm.HubError, match="someone/else: it is no local file or folder"):
        permlm.load("someone/else")


@pytest.mark.parametrize("is_mirror", [False, True])
def test_a_cached_model_waits_for_a_silent_hub_once(hub, silence, recwarn, is_mirror):
    """A mirror leaves the cache not knowing which files the model lacks, as an earlier release that asked for fewer."""
    hub.is_mirror = is_mirror
    lm = permlm.load(NAME)
    silence()
    assert same_weights(permlm.load(NAME), lm) and len(hub.asked) == 1
    assert sum("The cache does not say whether it has" in str(found.message) for found in recwarn) == is_mirror


def test_a_cached_model_opens_if_the_hub_hangs_only_on_a_file_that_it_lacks(hub, silence):
    hub.is_mirror = True
    lm = permlm.load(NAME)
    silence("modules.json")
    assert same_weights(permlm.load(NAME), lm) and hub.asked[-1] == "modules.json"


@pytest.mark.parametrize("failure", [(503, ""), (429, ""), (401, "GatedRepo"), (401, "RepoNotFound"), "offline"])
def test_a_cached_model_and_a_cached_tokenizer_open_when_the_hub_fails(hub, folders, monkeypatch, failure):
    hub.is_mirror = True
    hub.publish("someone/tokenizer", folders[0])
    lm, tokenizer = permlm.load(NAME), loading.load_tokenizer("someone/tokenizer")
    hub.failures["*"] = failure
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", failure == "offline")
    assert same_weights(permlm.load(NAME), lm)
    assert loading.load_tokenizer("someone/tokenizer").fingerprint() == tokenizer.fingerprint()


def test_a_slow_hub_is_waited_for_if_the_cache_has_only_part_of_the_model(hub, folders, monkeypatch):
    huggingface_hub.hf_hub_download(NAME, "config.json")
    monkeypatch.setattr("permlm.formats.hub._ask_about", lambda *_: TimeoutError("timed out"))
    assert same_weights(permlm.load(NAME), permlm.load(folders[0]))


@pytest.mark.parametrize("failure", [(503, ""), (403, ""), CUT])
def test_settings_that_the_hub_fails_to_send_are_an_error(hub, folders, failure):
    hub.failures["tokenizer_config.json"] = failure
    for _ in ("with an empty cache", "with what the first attempt left there"):
        with pytest.raises(permlm.HubError, match=r"without its tokenizer_config.json: .*HTTP"):
            permlm.load(NAME)
    hub.failures.clear()
    assert same_weights(permlm.load(NAME), permlm.load(folders[0]))


def test_a_gated_model_says_to_log_in(hub, cli):
    hub.failures["*"] = 401, "GatedRepo"
    status, _, messages = cli("fill", NAME, "the <mask>")
    assert status == 2 and "someone/model is gated" in messages and "hf auth login" in messages


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), "No space left on device"),
        (RuntimeError("Data processing error: I/O error: No space left on device (os error 28)"), "No space left"),
        (PermissionError(errno.EACCES, "Permission denied", "/cache/hub"), "/cache/hub: Permission denied"),
    ],
)
def test_a_full_disk_or_an_unwritable_cache_is_named(hub, monkeypatch, error, message):
    def write(*_, **__):
        raise error

    monkeypatch.setattr("huggingface_hub.file_download.http_get", write)
    with pytest.raises(permlm.StorageError, match=f"{message}.*HF_HOME"):
        permlm.load(NAME)


def test_a_permlm_folder_opens_by_its_name_and_its_checkpoints_are_not_fetched(tmp_path, hub, silence, run, corpus):
    hub.publish("someone/run", run)
    assert loading.load_tokenizer("someone/run").fingerprint() == permlm.load(run).tokenizer.fingerprint()
    assert "model.safetensors" not in hub.sent
    assert same_weights(permlm.load("someone/run"), permlm.load(run))
    assert sorted(hub.sent) == ["model.safetensors", "permlm.json", "permlm_tokenizer.json", "spiece.model"]
    tuned = permlm.finetune("someone/run", LABELS, "classify", tmp_path / "tuned", **LORA)
    assert json.loads((tmp_path / "tuned/permlm.json").read_text())["base"]["name"] == "someone/run"
    silence()
    assert same_weights(permlm.load("someone/run"), permlm.load(run))
    assert same_weights(permlm.load(tmp_path / "tuned"), tuned)


def test_adapters_open_by_their_name_over_a_base_on_the_hub_or_in_their_folder(tmp_path, hub, adapter, corpus):
    permlm.pretrain(corpus, tmp_path / "run", **QUICK)
    over_run = permlm.finetune(tmp_path / "run", LABELS, "classify", tmp_path / "over-run", **LORA)
    shutil.rmtree(tmp_path / "run")
    for name, lm in (("adapter", adapter), ("over-run", over_run)):
        hub.publish(f"someone/{name}", tmp_path / name)
        assert permlm.load(f"someone/{name}").predict(TEXT) == lm.predict(TEXT)
        further = permlm.finetune(f"someone/{name}", LABELS, "classify", tmp_path / f"{name}-further", **LORA)
        shutil.rmtree(tmp_path / "cache")
        assert same_weights(permlm.load(tmp_path / f"{name}-further"), further)


def test_a_base_is_asked_only_for_its_weights_and_its_tokenizer(tmp_path, hub, adapter):
    """Offline, any other file could be one of which the cache knows nothing, and so cause a warning."""
    for path in (tmp_path / "adapter").glob("*tokenizer.json"):  # as in `english`
        path.unlink()
    shutil.rmtree(tmp_path / "cache")
    hub.asked.clear()
    assert permlm.load(tmp_path / "adapter").predict(TEXT) == adapter.predict(TEXT)
    assert "tokenizer.json" in hub.asked
    assert not {"adapter_config.json", "chat_template.jinja", "modules.json"} & set(hub.asked)


def test_adapters_record_their_bases_commit_and_outlive_a_later_one(tmp_path, hub, adapter, folders):
    assert json.loads((tmp_path / "adapter/permlm.json").read_text())["base"]["revision"] == hub.first
    hub.publish(NAME, folders[1])
    shutil.rmtree(tmp_path / "cache")
    assert same_weights(permlm.load(tmp_path / "adapter"), adapter)


@pytest.mark.parametrize("is_mirror", [False, True])
def test_another_revision_with_the_same_weights_serves_from_the_hub_and_from_the_cache(
    tmp_path, hub, adapter, folders, silence, is_mirror
):
    hub.commits.clear()
    hub.is_mirror = is_mirror
    hub.publish(NAME, folders[1], "a" * 40)
    shutil.rmtree(tmp_path / "cache")
    with pytest.raises(permlm.HubError, match=f"{hub.first}.*checksum differs"):
        permlm.load(tmp_path / "adapter")
    hub.publish(NAME, folders[0], "b" * 40)
    assert same_weights(permlm.load(tmp_path / "adapter"), adapter)
    hub.publish(NAME, folders[1], "c" * 40)
    permlm.load(NAME)
    silence()
    assert same_weights(permlm.load(tmp_path / "adapter"), adapter) and len(hub.asked) == 1


@pytest.mark.parametrize("name", ["english", "chinese"])
def test_a_ready_model_names_a_commit_of_its_base(name):
    revision = json.loads((loading._READY / name / "permlm.json").read_text())["base"]["revision"]
    assert len(bytes.fromhex(revision)) == 20
