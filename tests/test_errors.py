"""Each kind of mistake has a type of its own."""

import json
import re
import shutil
from pathlib import Path

import pytest
from helpers import REFERENCE, random_lm

import permlm


@pytest.mark.parametrize(
    ("kind", "call"),
    [
        ("SettingsError", lambda: permlm.pretrain("empty.txt", "out", stpes=1)),
        ("SettingsError", lambda: permlm.pretrain("empty.txt", "out", config="bad.toml")),
        ("SettingsError", lambda: random_lm().score("a", "sideways")),
        ("DataError", lambda: permlm.prepare("empty.txt", "out")),
        ("DataError", lambda: random_lm().fill("no gap")),
        ("FormatError", lambda: permlm.load("damaged")),
        ("NewerFormatError", lambda: permlm.load("newer")),
        ("NewerFormatError", lambda: permlm.load("exported")),
        ("UnsupportedError", lambda: random_lm("clm").score("a", "backward")),
        ("UnsupportedError", lambda: random_lm().predict("a")),
        ("StorageError", lambda: random_lm().save("newer")),
        ("StorageError", lambda: list(permlm.read_lines("absent.txt"))),
    ],
)
def test_a_mistake_raises_its_own_type(tmp_path, monkeypatch, kind, call):
    monkeypatch.chdir(tmp_path)
    exported = json.loads((REFERENCE / "hf-checkpoint/config.json").read_text()) | {"permlm": {"format_version": 99}}
    shutil.copytree(REFERENCE / "hf-checkpoint", "exported")
    files = {"empty.txt": "", "bad.toml": "steps = -1", "damaged/permlm.json": "{"}
    files |= {"newer/permlm.json": '{"format_version": 99}', "exported/config.json": json.dumps(exported)}
    for name, content in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(content)
    with pytest.raises(permlm.PermlmError) as caught:
        call()
    assert type(caught.value) is getattr(permlm, kind)


def test_the_base_type_is_never_raised():
    for path in Path(permlm.__file__).parent.rglob("*.py"):
        assert not re.search(r"(?<!class )PermlmError(\((?!\))|\.require)", path.read_text(encoding="utf-8")), path
