"""Documents: which prose the corrector gets, and how its findings come back. Rules stand in for the model."""

import gzip
import io
import os
import random
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from helpers import json_rows
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

import permlm
from permlm.api import language_model
from permlm.inference.correction.findings import Correction, Edit
from permlm.progress import Meter

CASES = Path(__file__).parent / "cases/documents"


class Rules:
    """A corrector that replaces patterns. It keeps what it was given, with each fixed span in ⟦ ⟧."""

    def __init__(self):
        self.sure, self.unsure = {"mikl": ["milk"], r"(?<=\bthe) the\b": [""], "文挡": ["文档"]}, {}
        self.read, self.documents = [], []

    def __call__(self, engine, caution, protect, document=""):
        self.documents.append(document)
        return lambda paragraphs: (self.corrected(*prose, protect) for prose in paragraphs)

    def corrected(self, text, fixed, protect):
        marked = text
        for start, end in reversed(fixed):
            marked = f"{marked[:start]}⟦{marked[start:end]}⟧{marked[end:]}"
        self.read.append(marked)
        levels = [
            [
                Edit(*x.span(), x[0], new, 9.0, "spelling", others)
                for pattern, (new, *others) in rules.items()
                for x in re.finditer(pattern, text)
                if x[0] not in protect and not any(start < x.end() and x.start() < end for start, end in fixed)
            ]
            for rules in (self.sure, self.unsure)
        ]
        return Correction(text, text, *levels)


@pytest.fixture
def rules(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(language_model, "Corrector", rules := Rules())
    return rules


@pytest.fixture(scope="module")
def lm(run):
    return permlm.load(run)


def saved(name, content):
    Path(name).parent.mkdir(exist_ok=True, parents=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def piped(monkeypatch, text):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))


MARKDOWN = """---
title: mikl
---
# The café {#mikl}

> The *cat* drinks mikl &amp; eats
> `mikl` with [the owl](mikl.md "mikl"), [mikl] and <kbd>mikl</kbd>.

- [ ] See <https://a.org/mikl> or $\\alpha$ and ![mikl](a.png)[^1]
- One \\*star

```
mikl
```

    mikl

| a mikl | b |
|---|---|

<p align="mikl">In a block</p>

<!-- mikl -->
[mikl]: mikl.md
[^1]: A note.
"""
LATEX = r"""\documentclass{mikl}
\newcommand{\be}{\begin{mikl}}
\title{The title}
\begin{document}
\section*[mikl]{A \emph{first} part}\label{mikl}
\noindent The caf\'e serves mikl\footnote{A note.} % mikl
to $k$ cats~\citep[p.~3]{mikl}, as \LaTeX\ and \mine{mikl} say in Section~\ref{mikl}:
\begin{align*} mikl \end{align*}
with 5\% ``more''---see \url{a%mikl} or \href{mikl}{this page} and \verb|mikl$|.

\begin{lstlisting}
mikl $ {
\end{lstlisting}
\begin{itemize}[mikl]
\item[mikl] One {\bf thing}
\item Another
\end{itemize}
\begin{tabular}{mikl} a cell & next \end{tabular}
\end{document}
mikl
"""
HTML = """<!DOCTYPE html>
<html><head><title>The title</title><style>mikl {}</style><script>if (a<b) mikl()</script></head>
<body><p class="mikl">The <b>caf&eacute;</b> serves
  mikl&nbsp;&amp; <a href="mikl">tea</a><!-- mikl --> in <code><i>mikl</i></code>,<br>or
  <span translate="no">mikl</span>.
<pre>mikl</pre><ul><li>One<li>Two</ul></body></html>
"""
SRT = """1
00:00:01,000 --> 00:00:02,000
{\\an8}<i>The cat drinks
mikl</i>

2
00:00:03,000 --> 00:00:04,000
every day.

3
00:00:05,000 --> 00:00:06,000
- Does it?
- It does.
"""
VTT = "WEBVTT mikl\n\nNOTE mikl\n\nmikl\n00:01.000 --> 00:02.000 align:mikl\n<v mikl>Tea &amp; mikl\n"
DOCUMENTS = {
    "a.md": (
        MARKDOWN,
        "The café | The cat drinks mikl & eats ⟦mikl⟧ with the owl, ⟦mikl⟧ and ⟦mikl⟧. | See ⟦X⟧ or ⟦X⟧ and ⟦X⟧ | "
        "One ⟦*⟧star | a mikl | b | In a block | A note.",
    ),
    "a.tex": (
        LATEX,
        "The title | The caf⟦é⟧ serves mikl to ⟦k⟧ cats ⟦[1]⟧, as ⟦X⟧ and ⟦X⟧ say in Section ⟦1⟧: ⟦X⟧ with 5% “more”—"
        "see ⟦X⟧ or this page and ⟦X⟧. | A first part | A note. | One thing | Another | a cell | next",
    ),
    "a.html": (HTML, "The title | The café serves mikl & tea in ⟦mikl⟧, or ⟦mikl⟧. | One | Two"),
    "a.srt": (SRT, "The cat drinks mikl every day. | Does it? | It does."),
    "a.vtt": (VTT, "Tea & mikl"),
}


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("name", DOCUMENTS)
def test_only_prose_is_read_and_changed_whether_the_name_or_the_content_shows_the_format(lm, rules, name, end):
    source, prose = DOCUMENTS[name]
    for path in (name, "unnamed"):
        rules.read.clear()
        document = lm.correct_document(saved(path, typed := source.replace("\n", end)))
        assert " | ".join(rules.read) == prose and rules.documents[-1] == typed
        right = re.sub(r"(drinks|serves|\| a|Tea &amp;)(\s+)mikl", r"\1\2milk", typed)
        assert document.to_bytes() == right.encode() != typed.encode()
        assert [row.result.corrected for row in document] == right.splitlines()


def test_layout_overrides_the_choice_and_a_table_stays_a_table(lm, rules):
    assert len(lm.correct_document(saved("a.md", "    mikl\n"), layout="text").edits) == 1
    assert not lm.correct_document(saved("a.txt", "    mikl\n"), layout="markdown").edits
    for name in ("a.csv", "a.txt"):
        [row] = lm.correct_file(saved(name, 'id,text\nmikl,"See a.org/mikl for the\nthe mikl."\n'))
        assert (row.fields["id"], row.result.corrected) == ("mikl", "See a.org/mikl for\nthe milk.")
        with pytest.raises(permlm.DataError, match="holds data"):
            lm.correct_document(name)


@pytest.mark.parametrize("case", sorted(path.name for path in CASES.iterdir()))
def test_the_cases_come_back_as_typed_but_for_their_errors(lm, rules, case):
    tempting = r"colr|stauts|prce|instal|intor|\bposi\b|\btion|permlm|[ﬀ-ﬆ]"
    rules.sure[tempting] = ["wrong"]
    right = (CASES / case).read_bytes().replace(b"mikl", b"milk").replace(b" the\nthe", b"\nthe")
    assert lm.correct_document(CASES / case).to_bytes() == right


@pytest.mark.parametrize(
    ("text", "prose"),
    [
        ("Neither took the posi-\ntion, a ﬁne one.", ["Neither took the position, a fine one."]),
        ("It is pre-\nand post-war, and anti-\nAmerican.", ["It is pre- and post-war, and anti-American."]),
        ("> He said, e.g.\n> that it was.", ["He said, ⟦e.g⟧. that it was."]),
        ("The cat drinks.\nThe dog eats.\n\nit is", ["The cat drinks.", "The dog eats.", "it is"]),
        ("the cat drinks\nthe dog eats\nthe owl hunts.", ["the cat drinks", "the dog eats", "the owl hunts."]),
        ("A title\nThe cat drinks.", ["A title", "The cat drinks."]),
        ("Buy these,\n- some tea\n- a cup.", ["Buy these,", "some tea", "a cup."]),
        ("今天天气很好\n我们去公园", ["今天天气很好", "我们去公园"]),
        ("今天天气很好" * 4 + "\n我们去公园。", ["今天天气很好" * 4 + "我们去公园。"]),
        (
            "The weights have not been tried. Mistral and\nQwen have been tried as small random models.\nThey work.",
            ["The weights have not been tried. Mistral and Qwen have been tried as small random models. They work."],
        ),
        (
            "Mail a@b.org, see www.b.org/x, ~/a/文挡 or C:\\文挡, and give --top to a_b() in a.py.",
            ["Mail ⟦a@b.org⟧, see ⟦www.b.org/x⟧, ⟦~/a/文挡⟧ or ⟦C:\\文挡⟧, and give ⟦--top⟧ to ⟦a_b()⟧ in ⟦a.py⟧."],
        ),
        ("Hi {name}, `a b` is {{ a b }}.", ["Hi ⟦{name}⟧, ⟦`a b`⟧ is ⟦{{ a b }}⟧."]),
    ],
)
def test_plain_text_is_joined_only_where_it_was_wrapped(lm, rules, text, prose):
    assert lm.correct(text).corrected == text and rules.read == prose


def test_each_text_is_a_document_of_its_own(lm, rules):
    texts = ["mikl", "", "A.\n\nThe mikl.", "b mikl"]
    assert [found.corrected for found in lm.correct(texts)] == [text.replace("mikl", "milk") for text in texts]
    assert set(rules.documents) == {"", texts[2]}
    lm.correct_document(saved("a.txt", "The cat is on\nthe mat."), layout="lines")
    assert rules.read[-2:] == ["The cat is on", "the mat."]


@pytest.mark.parametrize(
    ("typed", "pattern", "new", "right"),
    [
        ("on the\nthe mat", "the the", "the", "on\nthe mat"),
        ("on the\n> x", " the", "", "on\n> x"),
        ("> go\n> to home", " to", "", "> go\n> home"),
        ("on the *the* mat", "the the", "the", "on *the* mat"),
        ("on *the* the mat", "the the", "the", "on *the* mat"),
        ("> on\n> *mat*", "(?=mat)", "the ", "> on\n> *the mat*"),
        ("on *mat*", "(?=mat)", "the ", "on the *mat*"),
        ("*Yes* he is", "(?<=Yes)", ",", "*Yes*, he is"),
        ("Yes\nhe is", "Yes", "Yes,", "Yes,\nhe is"),
        ("*two cat* here", "cat", "cats", "*two cats* here"),
        ("mi**kl**", "mikl", "milk", "mi**lk**"),
        ("posi-\ntoin", "positoin", "position", "posi-\ntion"),
        ("a ﬁel", "fiel", "file", "a ﬁle"),
        ("a ﬁght", "fight", "light", "a light"),
        ("caf&eacute;z", "caféz", "cafés", "caf&eacute;s"),
    ],
)
def test_an_edit_is_trimmed_to_what_it_changes(lm, rules, typed, pattern, new, right):
    rules.sure = {pattern: [new]}
    assert lm.correct_document(saved("a.md", typed)).corrected == right


@pytest.mark.parametrize(
    ("typed", "pattern", "new"),
    [
        ("some\nthing", "some thing", "something"),
        ("on mat\nthe", "mat the", "the mat"),
        ("go\nto\nhome", " to", ""),
        ("go [to](x) home", " to", ""),
        ("go\nto - home", "to ", ""),
        ("m*i*kl", "mikl", "talk"),
        ("a star", "star", "*"),
    ],
)
def test_an_edit_that_would_harm_markup_or_lines_is_only_pointed_at(lm, rules, typed, pattern, new):
    rules.sure = {pattern: [new, "other"]}
    document = lm.correct_document(saved("a.md", typed))
    [found] = document.suggestions
    assert document.corrected == typed and found.old == found.new == typed[found.start : found.end] != ""
    assert (new or "to") in found.kind and not found.alternatives


def test_what_only_the_reading_made_wrong_is_not_reported(lm, rules):
    rules.sure = {"wellknown": ["well known"], r"\ba(?= X)": ["an"], "(?<=of )": ["the "]}
    rules.unsure = {"selfmade": ["selfmade"]}
    document = lm.correct_document(saved("a.md", "A well-\nknown, self-\nmade case of $\\pi$ is a $\\beta$."))
    assert document.edits == document.suggestions == []


WORDS = st.sampled_from(["the", "the", "cat", "cat,", "ﬁne", "café", "posi-\ntion", "公园", "a.org/x", "1.", "-", "&"])
MARKUP = {
    "md": ["*@*", "**@**", "[@](x)", "`@`", "<b>@</b>", "\n\n# @\n\n", "\n\n- @\n\n", "\n\n> @\n\n", "@  \n"],
    "html": ["<b>@</b>", "<p>@</p>", "<code>@</code>", "@<br>", "@&nbsp;", "<!--@-->"],
    "tex": ["\\emph{@}", "$@$", "\\ref{@}", "@%x\n", "\\footnote{@}", "@~", "\\item @", "\\LaTeX @"],
    "srt": ["<i>@</i>", "\n\n2\n00:00:01,000 --> 00:00:02,000\n@"],
    "txt": ["\n\n@", "\n- @", "@."],
}


@pytest.mark.parametrize("suffix", MARKUP)
@settings(max_examples=100)
@given(data=st.data(), seed=st.integers(0, 999), end=st.sampled_from(["\n", "\r\n"]))
def test_any_edits_leave_the_markup_the_lines_and_all_other_bytes(lm, rules, suffix, data, seed, end):
    def at_random(text, fixed, protect):
        edits = []
        for word in list(re.finditer(r"(\w+)(,?)( \w+)?", text))[::2]:
            (start, stop), last = word.span(1), word.end()
            changes = [(start, start, "the "), (stop, stop, ","), (start, stop, word[1][::-1]), (stop, last, "")]
            start, stop, new = rng.choice([*changes, (start, last, "x y"), (start, min(stop + 1, last), "")])
            if text[start:stop] != new:
                edits.append(Edit(start, stop, text[start:stop], new, 1.0))
        return Correction(text, text, edits)

    rng, rules.corrected = random.Random(seed), at_random
    phrases = st.builds(str.join, st.sampled_from([" ", " ", "\n"]), st.lists(WORDS, min_size=1, max_size=3))
    parts = st.builds(lambda form, x: form.replace("@", x), st.sampled_from(["@", "@\n", *MARKUP[suffix]]), phrases)
    typed = " ".join(data.draw(st.lists(parts, min_size=3, max_size=10))).replace("\n", end)
    document = lm.correct_document(saved(f"a.{suffix}", typed), layout="text" if suffix == "txt" else None)
    expected = typed
    for edit in reversed(document.edits):
        expected = expected[: edit.start] + edit.new + expected[edit.end :]
    assert document.to_bytes() == expected.encode()
    assert all(typed[x.start : x.end] == x.old and "\n" not in x.old for x in document.edits + document.suggestions)

    def skeleton(text):
        markup = re.findall(r"<[^<>]*>|\\(?:ref\{.*?\}|[a-zA-Z]+)|[{}$%~*`#]|&\w+;|a\.org/x|\r?\n", text)
        tags = re.findall(r"<[^<>]*>", MarkdownIt().render(text)) if suffix == "md" else []
        return markup, tags, [not line.strip() for line in text.split("\n")]

    assert skeleton(expected) == skeleton(typed)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "gb18030", "cp1252"])
def test_the_encoding_the_mark_and_the_line_ends_come_back(lm, rules, encoding):
    text = "\ufeff" * (encoding == "utf-16-be") + "The café “serves” crêpes.\r\n\rThe cat drinks mikl.\n \nThe end"
    options = {} if encoding.startswith("utf") else {"encoding": encoding}
    lm.correct_document(saved("a.txt", text.encode(encoding)), **options).write()
    assert Path("a.txt").read_bytes() == text.replace("mikl", "milk").encode(encoding)


def test_gzip_a_characters_second_spelling_and_one_that_the_encoding_lacks(lm, rules):
    lm.correct_document(saved("a.md.gz", gzip.compress(b"mikl `mikl`"))).write()
    assert gzip.decompress(Path("a.md.gz").read_bytes()) == b"milk `mikl`"
    assert lm.correct_document(saved("a.txt", b"\x87\x90 mikl"), encoding="cp932").to_bytes() == b"\x87\x90 milk"
    rules.sure = {"mikl": ["奶"]}
    document = lm.correct_document(saved("a.txt", b"mikl"), encoding="cp1252")
    assert document.to_bytes() == b"mikl" and document.suggestions[0].new == "奶"
    with pytest.raises(permlm.DataError, match="cannot spell"):
        document.write(document.suggestions)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.md", "é é é é\né é".encode() + b" \xff\n", "a.md, line 2"),
        ("a.tex", "{" * 5000, "a.tex: its LaTeX cannot be parsed"),
    ],
)
def test_a_damaged_document_is_an_error_that_names_it(lm, rules, name, content, message):
    with pytest.raises(permlm.DataError, match=message):
        lm.correct_document(saved(name, content))


@pytest.mark.skipif(os.name == "nt", reason="a link needs special rights there")
def test_write_keeps_permissions_and_links_and_spares_a_file_that_changed(lm, rules):
    Path(saved("real/a.txt", "mikl")).chmod(0o750)
    Path("link.txt").symlink_to("real/a.txt")
    mode, document = Path("link.txt").stat().st_mode, lm.correct_document("link.txt")
    document.write()
    assert Path("link.txt").is_symlink() and Path("link.txt").stat().st_mode == mode
    assert Path("real/a.txt").read_text() == "milk"
    before = Path("link.txt").stat()
    lm.correct_document("link.txt").write()
    assert os.path.samestat(before, Path("link.txt").stat())
    saved("real/a.txt", "mine")
    with pytest.raises(permlm.StorageError, match="has changed since it was read"):
        document.write()
    assert Path("real/a.txt").read_text() == "mine" and list(Path("real").iterdir()) == [Path("real/a.txt")]
    for edits in (document.edits * 2, [replace(document.edits[0], start=1)]):
        with pytest.raises(permlm.DataError, match="overlaps another, or is not of this text"):
            document.to_bytes(edits)


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_git_applies_the_patch(run, rules, cli):
    lines = [f"Line {number} has {'mikl' if number in (0, 5, 12, 30) else 'tea'}." for number in range(40)]
    files = {"a b.txt": "\r\n".join(lines), "sub/é 文.md": "\ufeffmikl\n\nmikl", "c.txt": "A\rmikl\r", "d.txt": "tea\n"}
    files |= {'q"\\\t\n.txt': "mikl\n\x0c\nend"} if os.name == "posix" else {}
    status, patch, _ = cli("correct", run, *(Path(saved(*file)).absolute() for file in files.items()), "--diff")
    assert status == 0 and patch.count("@@ -") == len(files)
    for command in (["init", "-q"], ["-c", "core.autocrlf=false", "apply"]):
        subprocess.run(["git", *command], input=patch.encode(), check=True, capture_output=True)
    assert all(Path(name).read_bytes() == text.replace("mikl", "milk").encode() for name, text in files.items())


def test_check_names_each_edit_and_fails_until_write_has_made_them(run, rules, cli):
    rules.sure["mikl"], rules.unsure = ["milk", "mill"], {"cat": ["cats"]}
    files = saved("a.md", "\ufeffé mikl\r\n\r\nThe *cat* mikl"), saved("b.txt", "mikl")
    status, output, messages = cli("correct", run, *files, "--check")
    places = ["a.md:1:3", "a.md:3:11", "b.txt:1:1"]
    assert (status, output) == (1, "".join(f'{x}: spelling: "mikl" -> "milk" (or "mill")\n' for x in places))
    assert "3 edit(s) and 1 suggestion(s)" in messages
    rows = json_rows(cli("correct", run, *files, "--json")[1])
    assert [row["file"] for row in rows] == ["a.md"] * 3 + ["b.txt"]
    assert (rows[2]["corrected"], rows[2]["suggestions"][0]["start"]) == ("The *cat* milk", 5)
    assert cli("correct", run, *files, "--write")[:2] == cli("correct", run, *files, "--check")[:2] == (0, "")


@pytest.mark.parametrize("flags", ["a.txt --check --write", "- --write", "- --interactive", "a.csv --diff", "a.txt -x"])
def test_flags_that_cannot_work_are_refused(run, rules, cli, flags):
    saved("a.txt", "mikl"), saved("a.csv", "text\nmikl\n")
    assert cli("correct", run, *flags.split())[:2] == (2, "")


def test_a_pipe_gets_the_bytes_and_a_terminal_the_findings_as_text(run, lm, rules, cli, monkeypatch):
    piped(monkeypatch, text := "# Tea\r\n\r\nThe cat \x1b[2J<i> mikl")
    assert cli("correct", run, "-")[1] == text.replace("mikl", "milk")
    rules.unsure = {"cat": ["cats", "\x1bcar"], "Tea": ["Tea"]}
    monkeypatch.setenv("NO_COLOR", "1")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert cli("correct", run, saved("a.md", text))[1].splitlines() == [
        "# Tea",
        '  a.md:1:3: suggestion: spelling: "Tea"',
        "The cat \\x1b[2J<i> [-mikl-]{+milk+}\t+9.0",
        '  a.md:3:5: suggestion: spelling: "cat" -> "cats" (or "\\x1bcar")',
        '  a.md:3:17: spelling: "mikl" -> "milk"',
    ]
    for flag in ("--diff", "--interactive"):
        piped(monkeypatch, "n\nn\nn\n")
        assert "\x1b" not in (output := cli("correct", run, "a.md", flag)[1]) and "\\x1b[2J" in output
    page = lm.correct_document("a.md")._repr_html_()
    assert "spelling: “cat” → “cats” or" in page and "&lt;i&gt;" in page and "<i>" not in page


def test_interactive_accepts_rejects_picks_and_protects(run, rules, cli, monkeypatch):
    rules.unsure = {"cat": ["cats", "car"], "Tibbles": ["Tibbles"]}
    saved("a.txt", "mikl mikl cat Tibbles Tibbles mikl mikl"), saved("b.txt", "mikl")
    piped(monkeypatch, "y\nn\n7\n1\ny\np\ny\nq\n")  # 7 and the second y are not offered
    assert cli("correct", run, "a.txt", "b.txt", "--interactive")[0] == 0
    assert Path("a.txt").read_text() == "milk mikl car Tibbles Tibbles milk mikl"
    assert (Path("b.txt").read_text(), Path(".permlm-words.txt").read_text()) == ("mikl", "Tibbles\n")


def test_the_nearest_word_list_within_the_repository_is_used(lm, rules):
    saved(".permlm-words.txt", "mikl"), saved("project/.git/HEAD", "")
    assert not lm.correct_document(saved("docs/a.txt", "mikl")).edits
    assert next(lm.correct_file([{"text": "mikl"}])).result.corrected == "mikl"
    document = lm.correct_document(path := saved("project/docs/a.txt", "mikl"))
    assert document.edits
    saved("project/.permlm-words.txt", "tea")
    document.protect("mikl")
    assert Path("project/.permlm-words.txt").read_text() == "tea\nmikl\n" and not lm.correct_document(path).edits


def test_a_long_document_shows_progress(lm, rules, monkeypatch, capsys):
    monkeypatch.setattr(Meter, "PLAIN_SECONDS", 0)
    lm.correct_document(saved("a.txt", "One.\nTwo.\n"))
    assert "Correcting: a.txt, 50%" in capsys.readouterr().err


def test_a_string_in_any_format_is_answered_a_paragraph_at_a_time(lm, rules):
    stream = lm.correct_stream(text := "😀 \\footnote{A mikl.} mikl\n\n$mikl$ and the the end", layout="latex")
    first = next(stream)
    assert rules.read == ["😀 mikl"] and (first.start, first.edits[0].start) == (0, text.index("} mikl") + 2)
    assert [(text[x.start : x.end], x.edits[0].old) for x in stream] == [
        ("A mikl.", "mikl"),
        ("$mikl$ and the the end", " the"),
    ]
    with pytest.raises(permlm.SettingsError, match="must be one of text"):
        lm.correct_stream(text, layout="table")


@pytest.mark.parametrize("name", DOCUMENTS)
def test_a_string_gets_the_findings_of_its_file(lm, rules, name):
    edits = lm.correct_document(saved(name, text := DOCUMENTS[name][0])).edits
    assert edits == lm.correct(text).edits == [edit for found in lm.correct_stream(text) for edit in found.edits]
    assert name == "a.srt" or lm.correct(text, layout="text").edits != edits


def test_rows_come_before_the_document_is_finished(lm, rules):
    rows = lm.correct_file(saved("a.txt", "A mikl.\n" * 100))
    assert next(rows).result.corrected == "A milk." and len(rules.read) == 2
    assert len(rows.edits) == len(rules.read) == 100 and len(list(rows)) == 99


def test_a_file_that_cannot_be_read_does_not_stop_the_others(run, rules, cli):
    names = saved("a.py", "mikl = 1\n"), "missing.md", saved("in/b.md", "mikl"), "in"
    status, _, messages = cli("correct", run, *names, "--write")
    assert status == 2 and (Path("a.py").read_text(), Path("in/b.md").read_text()) == ("mikl = 1\n", "milk")
    assert all(x in messages for x in ("a.py is Python", "cannot read missing.md", "in is a folder", "3 of 4 files"))


def test_a_pipe_gets_the_suggestions_on_standard_error(run, rules, cli):
    rules.sure, rules.unsure = {}, {"(?=cat)": ["the "], " a": [""]}
    _, output, messages = cli("correct", run, saved("a.txt", "See cat a"), saved("b.csv", "text\nSee cat\n"))
    assert output == "See cat aSee cat\n"
    assert [line for line in messages.splitlines() if "suggestion:" in line] == [
        'a.txt:1:5: suggestion: spelling: add "the "',
        'a.txt:1:8: suggestion: spelling: remove " a"',
        'b.csv, row 1:5: suggestion: spelling: add "the "',
    ]


def test_the_pre_commit_hook_checks_documents(run, rules, cli):
    [hook] = yaml.safe_load((Path(__file__).parents[1] / ".pre-commit-hooks.yaml").read_text())
    names = ["a.md", "b.TEX", "c.txt", "d.py", "e.csv", "requirements-dev.txt", ".permlm-words.txt"]
    chosen = [saved(x, "mikl") for x in names if re.search(hook["files"], x) and not re.search(hook["exclude"], x)]
    status, output, errors = cli(*hook["entry"].split()[1:], run, *hook["args"][1:], *chosen)
    assert status == 1 and [line.split(":")[0] for line in output.splitlines()] == names[:3], errors
