"""A program can route what permlm says, and each message names an argument as its reader would type it."""

import ast
import logging
import re
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from helpers import QUICK, all_flags

import permlm
from permlm.progress import Meter

ROOT = Path(__file__).parent.parent
GUESS = "table.csv: text in column 'sentence' (`text` names another)"
GAP = "a word may be missing, since the numbers skip before 1 row: words.csv, line 4"


@pytest.fixture
def lm(run, tmp_path, monkeypatch):
    """In a folder where scoring table.csv gives a notice and its totals, and words.csv a warning too."""
    monkeypatch.chdir(tmp_path)
    Path("table.csv").write_text("id,sentence\n1,The cat drinks milk.\n2,The owl hunts mice.\n")
    Path("words.csv").write_text("item,word_number,word\n1,1,The\n1,2,cat\n1,4,milk.\n2,1,The\n2,2,owl\n")
    return permlm.load(run)


def test_with_nothing_set_up_notices_and_progress_go_to_standard_error(lm, corpus, capsys):
    list(lm.score_file("table.csv"))
    permlm.pretrain(corpus, "run", **QUICK)
    output, messages = capsys.readouterr()
    assert not output and messages.startswith(GUESS + "\n") and "Step 2, held out" in messages


@pytest.mark.parametrize("level, shown", [(logging.INFO, ["WARNING", "INFO"]), (logging.WARNING, ["WARNING"])])
def test_a_handler_gets_the_messages_of_its_level_and_nothing_is_printed(lm, caplog, capsys, level, shown):
    with caplog.at_level(level):
        list(lm.score_file("table.csv"))
    assert [(record.name, record.levelname) for record in caplog.records] == [("permlm", name) for name in shown]
    assert caplog.messages[0] == GUESS and capsys.readouterr() == ("", "")


@pytest.mark.parametrize("level, shown", [(logging.WARNING, [GUESS]), (logging.ERROR, [])])
def test_a_level_alone_quietens_it(lm, capsys, level, shown):
    logging.getLogger("permlm").setLevel(level)
    list(lm.score_file("table.csv"))
    assert capsys.readouterr().err.splitlines() == shown


def test_a_warning_points_at_the_callers_line(lm):
    with pytest.warns(permlm.PermlmWarning, match=GAP) as caught:
        list(lm.score_file("words.csv"))
    assert [found.filename for found in caught] == [__file__]


def test_the_manuals_example_routes_a_fresh_program(lm, run):
    [example] = re.findall(r"```python\n(import logging.*?)```", (ROOT / "docs/interface.md").read_text(), re.DOTALL)
    program = f"""{example}
lm = permlm.load({str(run)!r})
list(lm.score_file("table.csv"))
try:
    list(lm.score_file("words.csv"))
except permlm.PermlmWarning as warning:
    print(warning)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == (GAP + "\n", "")
    assert Path("permlm.log").read_text().startswith(f"WARNING:permlm:{GUESS}\nWARNING:permlm:words.csv")


def test_the_command_line_prints_plain_lines_whatever_handlers_there_are(lm, run, cli, caplog, recwarn):
    for _ in range(2):  # `warnings` would show it only once
        status, _, messages = cli("score", run, "words.csv")
        assert status == 0 and f"Warning: {GAP}" in messages.splitlines() and "(--join-by names others" in messages
    assert not caplog.records and not recwarn


def test_only_the_first_process_speaks(lm, monkeypatch, caplog, capsys, recwarn):
    monkeypatch.setenv("RANK", "1")
    with caplog.at_level(logging.INFO):
        assert len(list(lm.score_file("words.csv"))) == 5
    assert not caplog.records and not recwarn and capsys.readouterr() == ("", "")


@pytest.mark.skipif(sys.platform == "win32", reason="its files cannot have such names")
def test_control_characters_are_spelled_out_in_records_and_warnings(lm, caplog):
    with pytest.warns(permlm.PermlmWarning, match=re.escape(r"\x1b[2J.csv, line 4")):
        list(lm.score_file(Path("words.csv").rename("\x1b[2J.csv")))
    assert caplog.messages[0].startswith(r"\x1b[2J.csv: ")


def test_a_handler_gets_progress_in_place_of_the_terminals_bar(monkeypatch, caplog, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(Meter, "PLAIN_SECONDS", 0)
    with caplog.at_level(logging.INFO), Meter("Training") as meter:
        meter.show("step 1", 0.5)
    assert caplog.messages == ["Training: step 1"] and capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    "command, call, flag, argument",
    [
        ("fill <mask> --top 0", lambda lm: lm.fill("<mask>", top=0), "--top must be", "`top` must be"),
        (
            "fill <mask> --candidate a --samples 2",
            lambda lm: lm.fill("<mask>", candidates=["a"], samples=2),
            "--candidate does not go with --samples, --require",
            "`candidates` does not go with `samples`, `require`",
        ),
        (
            "score table.csv --context-column x",
            lambda lm: list(lm.score_file("table.csv", context_column="x")),
            "--context-column x: table.csv has no such column",
            "`context_column='x'`: table.csv has no such column",
        ),
        (
            "export --format transformers --out table.csv",
            lambda lm: lm.export("table.csv", "transformers"),
            "choose another --out, or",
            "choose another path, or",
        ),
    ],
)
def test_an_error_names_the_flag_or_the_argument(lm, run, cli, command, call, flag, argument):
    verb, *rest = command.split()
    status, _, messages = cli(verb, run, *rest)
    assert status == 2 and flag in messages and "`" not in messages
    with pytest.raises(permlm.PermlmError, match=re.escape(argument)) as caught:
        call(lm)
    assert "--" not in str(caught.value)


def test_a_users_text_that_looks_like_a_flag_or_an_argument_stays_as_it_is(lm, run, cli):
    name = "a --top `top_k` --no-end.csv"
    Path(name).write_text("id,--text-field `x`\n1,The cat drinks milk.\n")
    ending = f": {name} has no such column, only 'id', '--text-field `x`'"
    assert cli("score", run, name, "--text", "`top`")[2].endswith(f"permlm: error: --text `top`{ending}\n")
    with pytest.raises(permlm.DataError) as caught:
        list(lm.score_file(name, text="--top"))
    assert str(caught.value) == f"`text='--top'`{ending}"


def test_a_command_in_one_thread_does_not_change_anothers_errors(lm, run, cli, monkeypatch):
    errors, load = [], permlm.load

    def mistake():
        with pytest.raises(permlm.SettingsError) as caught:
            lm.fill("<mask>", top=0)
        errors.append(caught)

    def load_beside_a_thread(*arguments):
        (thread := threading.Thread(target=mistake)).start()
        thread.join()
        return load(*arguments)

    monkeypatch.setattr(permlm, "load", load_beside_a_thread)
    assert "--top must be" in cli("fill", run, "<mask>", "--top", 0)[2] and errors[0].match("`top` must be")


def spelled_for_one_reader(node, in_function=False):
    """Flags that are written out, names that no flag has, and calls that run before it is known who reads."""
    called = getattr(getattr(node, "func", None), "id", None)
    if called in ("arg", "either"):
        name = getattr(node.args[0], "value", None) if called == "arg" else None
        if not in_function or (isinstance(name, str) and f"--{name.replace('_', '-')}" not in all_flags()):
            yield node.lineno
    elif isinstance(node, ast.Constant):
        if re.search(r"(?<![\w-])--[a-z]", str(node.value)):
            yield node.lineno
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):  # a docstring may name a flag
        for child in ast.iter_child_nodes(node):
            yield from spelled_for_one_reader(child, in_function or isinstance(node, ast.FunctionDef))


def test_no_message_below_the_command_line_shows_a_flag_to_python():
    package = Path(permlm.__file__).parent
    paths = set(package.rglob("*.py")) - set(package.glob("cli/*.py")) - {package / "messages.py"}
    found = [f"{path}:{line}" for path in paths for line in spelled_for_one_reader(ast.parse(path.read_bytes()))]
    assert paths and not found
