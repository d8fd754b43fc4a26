"""The manual's examples run, at toy size, and its links lead somewhere."""

import io
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
from helpers import REFERENCE, all_flags, prose
from serving import serving

import permlm
from permlm.cli.main import build_app
from permlm.studies.compare import evaluation

ROOT = Path(__file__).parent.parent
PAGES = {path.name: path for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}
NEEDS_PUBLIC_DATA = "figures.md"
HAVE_OTHER_PROGRAMS_FLAGS = {"CHANGELOG.md", "figures.md", "migrating.md", "ready-models.md", "scaling.md"}
LARGE = r" --(size (?!tiny)\S+|(steps|minutes|epochs|batch-size|seq-len|seeds) \S+)"
TOY = {"pretrain": "--seq-len 16", "finetune": "", "compare": "--seq-len 16 --vocab-size 60"}


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page].read_text(encoding="utf-8"), re.DOTALL)


def commands(page):
    """Without their launcher and their comment."""
    lines = "".join(examples(page, "sh")).replace("\\\n", "").splitlines()
    return [found[1].split("  #")[0] for line in lines if (found := re.search(r"(?:^|-m )permlm (.*)", line))]


@pytest.fixture
def files(tmp_path, monkeypatch, corpus, run):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(evaluation, "_TARGETS", 12)
    for name in ("english", "chinese"):  # stand-ins, which need no download
        shutil.copytree(run, name)
    Path("texts").mkdir()
    shutil.copy(corpus, "texts")
    for name in ("valid.txt", "sentences.txt"):
        Path(name).write_text(prose(4, seed=1), encoding="utf-8")
    Path("mine.py").write_text(examples("extending.md", "python")[0])
    Path("names.txt").write_text("Tibbles\n")
    Path("notes.md").write_text("# Notes\n\nThe *cat* drinks mikl.\n")
    Path("paper.tex").write_text("The \\emph{cat} drinks mikl.\n")
    monkeypatch.setattr("sys.stdin", io.StringIO())
    Path("cloze.csv").write_text("preamble,target\nThe cat drinks,milk\n")
    shutil.copy(ROOT / "tests/cases/scores/regions.csv", ".")
    Path("pairs.csv").write_text("good,bad,phenomenon\nThe cat drinks.,The drinks cat.,order\n")
    for name in ("reviews.csv", "test.csv", "new.csv"):
        shutil.copy(ROOT / "tests/stored/v1/labels.csv", name)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page, "python")])
def test_the_python_examples_run(files, run, page):
    shutil.copytree(run, "run")
    with serving({"english": permlm.load(run)}) as server:
        exec("\n".join(examples(page, "python")).replace("http://127.0.0.1:8081", server.url), {})


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)])
def test_the_commands_run(files, run, cli, page):
    for command in commands(page):
        build_app().parse_args(shlex.split(command), exit_on_error=False, print_error=False)
    if page == NEEDS_PUBLIC_DATA:
        return
    if not any("--out run" in command for command in commands(page)):
        shutil.copytree(run, "run")
    for command in commands(page):
        if (verb := command.split()[0]) == "serve":  # it would run until it is stopped
            continue
        if verb in TOY:
            command = f"{re.sub(LARGE, '', command)} --steps 2 --batch-size 4 {TOY[verb]}"
            command += " --task-epochs 1" * ("--task-data" in command)
        arguments = [word.replace("/shared/run", "shared").replace("/shared/", "") for word in shlex.split(command)]
        hub_name = re.compile(r"[\w-]+/([\w-]+-[\w-]+|gpt2)")
        status, _, messages = cli(*(REFERENCE / "tf-checkpoint" if hub_name.fullmatch(x) else x for x in arguments))
        assert status == 0, (command, messages)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page, "console")])
def test_the_transcripts_commands_run(files, cli, monkeypatch, page):
    typed = re.findall(r'^\$ (?:echo "(.*)" \| )?permlm (.*)', "".join(examples(page, "console")), re.MULTILINE)
    assert len(typed) == 3
    for text, command in typed:
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
        status, output, messages = cli(*("english" if "/" in word else word for word in shlex.split(command)))
        assert status == 0 and output, (command, messages)


@pytest.mark.parametrize("page", sorted(set(PAGES) - HAVE_OTHER_PROGRAMS_FLAGS))
def test_the_flags_that_a_page_names_exist(page):
    assert set(re.findall(r"`(--[a-z-]+)[ `]", PAGES[page].read_text(encoding="utf-8"))) <= all_flags()


def test_every_commands_help_has_an_example_that_parses(cli):
    for command in (name for name in build_app() if not name.startswith("-")):
        example = re.search(rf"Example: permlm ({command} .*)", cli(command, "--help")[1])[1]
        build_app().parse_args(shlex.split(example), exit_on_error=False, print_error=False)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_their_file_heading_and_function(page):
    links = re.findall(r"\[([^\]]*)\]\((?!https:)([^)#]*)#?([^)]*)\)", PAGES[page].read_text(encoding="utf-8"))
    for title, path, anchor in links:
        text = (PAGES[page].parent / (path or page)).read_text(encoding="utf-8", errors="replace")  # or an image
        headings = [re.sub(r"[^\w -]", "", line).strip().lower() for line in re.findall(r"^#+ .*", text, re.MULTILINE)]
        assert not anchor or anchor.startswith("L") or anchor in [heading.replace(" ", "-") for heading in headings], (
            path,
            anchor,
        )
        for name in re.findall(r"(\w+)(?<!\.py)`", title) if path.endswith(".py") else []:
            assert re.search(rf"(def|class) {name}\b", text), (path, name)


def test_the_reference_and_the_links_to_lines_of_code_are_up_to_date():
    pages = runpy.run_path(str(ROOT / "tools/update_docs.py"))["pages"]()
    assert not [path.name for path, page in pages.items() if path.read_text("utf-8") != page], "run `make docs`"
    assert "| `--shard-size` | With --shard: how many" in pages[ROOT / "docs/commands.md"]
