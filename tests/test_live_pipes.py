"""A program can send a line, and wait for its answer before it sends the next."""

import io
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from helpers import REFERENCE, json_rows
from hypothesis import given
from hypothesis import strategies as st
from test_promises import assert_alike

import permlm
from permlm.data.reader import bursts, live
from permlm.data.texts import input_texts
from permlm.settings import ReadOptions

CLASSIFIER = Path(__file__).parent / "stored/v1/classifier"
TEXTS = ["", "The cat drinks mikl.", "The café", "The owl hunts mice."]


class Writer(io.RawIOBase):
    """Standard input that gives one chunk at each read."""

    def __init__(self, chunks):
        self.chunks, self.n_read, self.buffer = chunks, 0, self

    def read1(self, _):
        self.n_read += 1
        return b"".join(self.chunks[self.n_read - 1 : self.n_read])


@pytest.mark.parametrize("layout", ["lines", "json"])
@pytest.mark.parametrize("job", ["score", "correct", "predict"])
def test_each_line_is_answered_before_the_next_is_read(run, monkeypatch, job, layout):
    lm = permlm.load(CLASSIFIER if job == "predict" else run)
    lines = TEXTS if layout == "lines" else [json.dumps({"text": text}) for text in TEXTS]
    monkeypatch.setattr("sys.stdin", writer := Writer([f"{line}\r\n".encode() for line in lines]))
    found = [(writer.n_read, row.result) for row in getattr(lm, f"{job}_file")("-", layout=layout)]
    assert found == [(number, getattr(lm, job)(text)) for number, text in enumerate(TEXTS, 1)]


@given(st.lists(st.sampled_from(["é", "a b", None]), max_size=12), st.sets(st.integers(1, 150)))
def test_lines_that_arrive_together_stay_together_wherever_the_bytes_are_cut(monkeypatch, texts, cuts):
    lines = [(json.dumps({"text": text}, ensure_ascii=False) if text else "").encode() + b"\n" for text in texts]
    data, options = b"".join(lines), ReadOptions(layout="json")
    ends = [*sorted(cut for cut in cuts if 12 < cut < len(data)), len(data)]
    monkeypatch.setattr("sys.stdin", writer := Writer([data[a:b] for a, b in zip([0, *ends], ends, strict=False)]))
    source, n_answered = live("-", options), 0
    for burst in bursts(source, input_texts(source, options, None)):
        found, arrived = [row.text for row in burst], b"".join(writer.chunks[: writer.n_read]).count(b"\n")
        assert found == [text or "" for text in texts[n_answered : n_answered + len(found)]]
        n_answered += len(found)
        assert writer.n_read <= len(ends) and not any(texts[n_answered:arrived])
    assert n_answered == len(texts)


def test_an_empty_line_after_a_record_does_not_hold_back_its_answer(monkeypatch):
    monkeypatch.setattr("sys.stdin", writer := Writer([b'{"text": "a"}\n{"text": "b"}\n\n', b'{"text": "c"}\n \n']))
    assert [writer.n_read for _ in permlm.load(CLASSIFIER).predict_file("-", layout="json")] == [1, 1, 2]


def test_the_command_answers_through_real_pipes(run, cli, tmp_path):
    (path := tmp_path / "texts.txt").write_text("\n".join(TEXTS), encoding="utf-8")
    command, answers = [sys.executable, "-m", "permlm", "score", run, "-", "--layout", "lines", "--json"], []
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "encoding": "utf-8"}
    with ThreadPoolExecutor(1) as reader, subprocess.Popen([*command, "--device", "cpu"], **pipes) as process:
        try:
            for text in TEXTS:
                print(text, file=process.stdin, flush=True)
                answers.append(json.loads(reader.submit(process.stdout.readline).result(120)))
        finally:
            process.kill()
    assert_alike(answers, json_rows(cli("score", run, path, "--json")[1]))


def test_chinese_survives_pipes_under_a_western_code_page():
    command = [sys.executable, "-m", "permlm", "score", REFERENCE / "tf-checkpoint", "-", "--json"]
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    done = subprocess.run(command, input="北京欢迎你\r\n".encode(), capture_output=True, env=environment, check=True)
    assert json.loads(done.stdout)["text"] == "北京欢迎你" and "北京欢迎你" in done.stderr.decode()
