"""A new objective is one file, and so is a new task or file layout."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import json_rows

import permlm

OBJECTIVE = """
import numpy as np
from permlm.model.objectives.plm import Plm

class Backward(Plm):
    def pose(self, is_text, draw_targets, draw_order, split):
        print("posed backwards")
        targets = np.sort(draw_targets())
        return self.ranks(len(is_text), targets[::-1], split), targets
"""
TASK = """
from dataclasses import replace
from permlm.tasks.classify import Classify

class Shout(Classify):
    @classmethod
    def new_head(cls, examples, model, options):
        return replace(super().new_head(examples, model, options), task="shout")

    def decode(self, example, items, outputs):
        return super().decode(example, items, outputs) | {"shouted": example.texts[0].upper()}
"""
LAYOUT = """
from permlm.data.records import Layout, Record, Records

class Words(Layout):
    title, suffixes = "words", (".words",)

    @staticmethod
    def read(file, request):
        return Records(str(file), [Record(str(file), {"text": x}) for line in file.lines() for x in line.split("+")])
"""
PROGRAM = """
import sys
from permlm.cli.main import run
for command in sys.argv[1:]:
    assert run(command.split()) == 0, command
"""


def test_one_new_file_each_serves_the_command_line_and_the_stored_model(tmp_path):
    package = shutil.copytree(Path(permlm.__file__).parent, tmp_path / "permlm")
    (package / "model/objectives/backward.py").write_text(OBJECTIVE)
    (package / "tasks/shout.py").write_text(TASK)
    (package / "data/layouts/words.py").write_text(LAYOUT)
    shutil.copytree(Path(__file__).parent / "stored/v1", tmp_path / "v1")
    (tmp_path / "new.words").write_text("a+the cat")
    commands = [
        "pretrain v1/text.txt --out run --objective backward --steps 1 --seq-len 8 --batch-size 2 --characters",
        "fill run <mask>",
        "finetune run v1/labels.csv --task shout --out tuned --steps 1",
        "export tuned --format transformers --out exported",
        "predict exported new.words --json",
    ]
    result = subprocess.run([sys.executable, "-c", PROGRAM, *commands], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "posed backwards" in result.stdout and json_rows(result.stdout.splitlines()[-1])[0]["shouted"] == "THE CAT"
    with pytest.raises(permlm.UnsupportedError, match="unknown objective 'backward'"):
        permlm.load(tmp_path / "run")
