"""What the commands print and write."""

import io
import subprocess
import sys

import numpy as np
import pytest
from helpers import close, joint, json_rows

import permlm


@pytest.fixture
def pipe(monkeypatch):
    return lambda data: monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))


def test_help_does_not_import_torch():
    code = "import sys; from permlm.cli.main import run; run(['--help']); run(['pretrain', '--help'])"
    code += "; print('torch' in sys.modules)"
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "--minutes" in output and output.endswith("False\n")


def test_score_gives_one_row_for_each_line_in_order(run, cli, pipe):
    lines = ["The cat drinks milk.", "", "[bold]<sep>\x1b[2J", "The"]
    pipe("\r\n".join(lines).encode("utf-16"))
    status, out, messages = cli("score", run, "-", "--json", "--method", "pseudo")
    assert status == 0 and [row["text"] for row in json_rows(out)] == lines and "pseudo-perplexity" in messages
    pipe("\n".join(lines).encode())
    out = cli("score", run, "-")[1]
    assert out.count("\n") == 4 and "[bold]<sep>\\x1b[2J" in out


def test_a_whole_sentence_beats_one_cut_short(run):
    whole, cut = permlm.load(run).score(["The cat drinks milk.", "The cat drinks"])
    assert whole.log_prob > cut.log_prob


def test_json_lines_keep_their_fields_and_may_give_a_context(tmp_path, run, cli, pipe):
    content = '{"id": 7, "text": "milk.", "context": "The cat drinks"}\n\n{"id": 8, "text": "milk."}\n'
    (path := tmp_path / "rows.jsonl").write_text(content)
    rows = json_rows(cli("score", run, path, "--json", "--per-token")[1])
    assert [row.get("id") for row in rows] == [7, None, 8] and rows[0]["log_prob"] > rows[2]["log_prob"] + 1
    close(sum(token["log_prob"] for token in rows[0]["tokens"]), rows[0]["log_prob"])
    pipe(content.encode())
    assert json_rows(cli("score", run, "-", "--json", "--per-token")[1]) == rows


def test_score_reads_only_a_little_ahead(run, pipe):
    pipe(b"The cat\n" * 1_000_000)
    rows = permlm.load(run).score_file("-")
    assert next(rows).text == "The cat" and sys.stdin.buffer.tell() < 200_000


def test_fill_rows_can_be_checked_with_log_probs(run, cli, pipe):
    rows = json_rows(cli("fill", run, "- The <mask:1-2> drinks <mask>.", "--top", 3, "--json")[1])
    close(
        [row["log_prob"] for row in rows],
        [joint(permlm.load(run), x["ids"], x["targets"]).sum().item() for x in rows],
        1e-4,
    )
    assert len(rows) == 3
    pipe(b"The <mask> drinks\nno gap\n")
    status, out, messages = cli("fill", run, "-", "--candidate", "cat", "--candidate", "owl")
    assert status == 2 and out.splitlines()[0].endswith("The cat drinks") and "standard input, line 2" in messages


def test_generate_prints_the_same_text_streamed_or_batched(run, cli, pipe):
    streamed = cli("generate", run, "The owl", "--max-tokens", 9, "--seed", 4)[1]
    pipe(b"The cat drinks milk. The\nThe owl\n")
    assert (
        json_rows(cli("generate", run, "-", "--max-tokens", 9, "--seed", 4, "--json")[1])[1]["text"] + "\n" == streamed
    )


def test_embed_writes_arrays_and_overwrites_nothing(tmp_path, run, cli):
    texts = [f"The cat {index}" for index in range(300)]
    (path := tmp_path / "texts.txt").write_text("\n".join(texts))
    assert cli("embed", run, path, "--out", tmp_path / "a.npy")[0] == 0
    assert cli("embed", run, path, "--out", tmp_path / "a.npy", "--pooling", "cls")[0] == 2
    close(np.load(tmp_path / "a.npy"), permlm.load(run).embed(texts))
    assert cli("embed", run, path, "--out", tmp_path / "b.npy", "--per-token")[0] == 0
    tokens = permlm.load(run).embed_tokens(texts)
    close(np.load(tmp_path / "b.npy"), tokens.vectors)
    assert (np.load(tmp_path / "b.offsets.npy") == tokens.offsets).all()
