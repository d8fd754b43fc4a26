"""The `correct` command: findings for a terminal, a pipe, a program or CI; and edits made in place."""

import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

import permlm
from permlm.cli.common import Flags, Json, Model, Switch, TextColumn, beside, given, one_line, open_model, print_json
from permlm.cli.paint import diff
from permlm.errors import DataError, SettingsError, StorageError
from permlm.messages import note, printable, say
from permlm.settings import DocumentOptions, LoadOptions

_SUGGESTION = "suggestion: "
_AROUND = 60  # characters that are shown on each side of a finding


def correct(
    model: Model,
    /,
    *inputs: Annotated[str, Parameter(allow_leading_hyphen=True, help="Documents or tables, or - for standard input.")],
    check: Switch = False,
    diff: Switch = False,
    write: Switch = False,
    interactive: Switch = False,
    caution: float = 0.0,
    protect: Path | None = None,
    text: TextColumn = None,
    json: Json = False,
    reading: Flags[DocumentOptions] = None,
    options: Flags[LoadOptions] = None,
) -> int:
    """Proofread English or Chinese. A terminal shows the findings; a file or a pipe gets the corrected text.

    Example: permlm correct english README.md paper.tex --interactive

    Args:
        check: Print file:line:column for each edit, and exit with 1 if there is one.
        diff: Print a patch that git apply takes.
        write: Make the edits in the files.
        interactive: Ask about each edit and suggestion, and make those that you accept in the files.
        caution: Each edit must gain this many nats more than usual. Below 0, more is changed.
        protect: A file of names and terms to leave alone, one a line. The nearest .permlm-words.txt counts too.
    """
    SettingsError.require(inputs, "give a file to correct, or - for standard input")
    for path in inputs:
        SettingsError.require(path == "-" or path[:1] != "-" or os.path.exists(path), f"Unknown option: {path}")
    switches = {"check": check, "diff": diff, "write": write, "interactive": interactive, "json": json}
    modes = [name for name, is_on in switches.items() if is_on]
    SettingsError.require(len(modes) <= 1, "give only one of --check, --diff, --write, --interactive and --json")
    SettingsError.require(not ((write or interactive) and "-" in inputs), "standard input cannot be changed in place")
    SettingsError.require(json or not (text and modes), "--text is for a table, which takes only --json")
    terms = list(permlm.read_lines(protect)) if protect else []
    how: dict[str, Any] = {"caution": caution, "protect": terms, **given(reading)}
    lm, mode, counts = open_model(model, options), next(iter(modes), ""), Counter[str]()
    for path in dict.fromkeys(inputs):
        try:
            takes_tables = json or not mode
            found = lm.correct_file(path, text=text, **how) if takes_tables else lm.correct_document(path, **how)
            if json or not isinstance(found, permlm.Document) or (sys.stdout.isatty() and not mode):
                counts += _print_rows(found, path, json, names_file=len(inputs) > 1)
            else:
                counts += _act_on(found, path, mode)
        except (DataError, StorageError) as error:
            if len(inputs) == 1:
                raise
            note(f"permlm: error: {error}")
            counts["failed"] += 1
        if counts["quit"]:
            break
    more = f" and {counts['suggestions']:,} suggestion(s), which --interactive reviews" * (counts["suggestions"] > 0)
    say(f"{'Found' if check or diff else 'Made'} {counts['edits']:,} edit(s){more}")
    DataError.require(not counts["failed"], f"{counts['failed']:,} of {len(inputs):,} files could not be corrected")
    return int(check and counts["edits"] > 0)


def _print_rows(rows: Iterable[Any], path: str, json: bool, names_file: bool) -> Counter[str]:
    counts, is_document = Counter[str](), isinstance(rows, permlm.Document)
    for number, row in enumerate(rows, 1):
        found, place = row.result, f"{path}:{number}" if is_document else f"{path}, row {number}"
        counts.update(edits=len(found.edits), suggestions=len(found.suggestions))
        if json:
            print_json(beside(row, ({"file": path} if names_file else {}) | asdict(found)))
        elif not sys.stdout.isatty():
            print(found.corrected)
            for edit in found.suggestions:
                say(_described(place, edit.start + 1, edit=edit, level=_SUGGESTION))
        elif found.edits or found.suggestions or not is_document:
            print(diff(found.text, found.edits), *(f"\t{edit.gain:+.1f}" for edit in found.edits), sep="")
            for edit, level in _levels(found):
                print(" ", _described(place, edit.start + 1, edit=edit, level=level))
    return counts


def _act_on(document: "permlm.Document", path: str, mode: str) -> Counter[str]:
    if mode == "interactive":
        accepted, has_quit = _review(document)
        document.write(accepted)
        return Counter(edits=len(accepted), quit=has_quit)
    if mode == "check":
        with suppress(BrokenPipeError):  # the exit status must still tell
            for edit in document.edits:
                print(_described(path, *document.place(edit), edit=edit))
    else:
        if mode == "write":
            document.write()
        else:
            _print_bytes(document.diff() if mode == "diff" else document.to_bytes())
        for edit in document.suggestions:
            say(_described(path, *document.place(edit), edit=edit, level=_SUGGESTION))
    return Counter(edits=len(document.edits), suggestions=len(document.suggestions))


def _print_bytes(content: bytes) -> None:
    if sys.stdout.isatty():
        print(printable(content.decode(errors="backslashreplace").replace("\r\n", "\n")), end="")
    else:
        sys.stdout.flush()
        sys.stdout.buffer.write(content)


def _described(*place: object, edit: Any, level: str = "") -> str:
    change = f'"{edit.old}"' + f' -> "{edit.new}"' * (edit.new != edit.old)
    if bool(edit.old) != bool(edit.new):
        change = f'add "{edit.new}"' if edit.new else f'remove "{edit.old}"'
    others = " (or " + ", ".join(f'"{other}"' for other in edit.alternatives) + ")" if edit.alternatives else ""
    return one_line(f"{':'.join(map(str, place))}: {level}{edit.kind}: {change}{others}")


def _levels(found: Any) -> list[tuple[Any, str]]:
    findings = [*((edit, "") for edit in found.edits), *((edit, _SUGGESTION) for edit in found.suggestions)]
    return sorted(findings, key=lambda finding: (finding[0].start, finding[0].end))


def _review(document: "permlm.Document") -> tuple[list[Any], bool]:
    """The findings that a person accepts, and whether they have asked to quit."""
    accepted: list[Any] = []
    protected: set[str] = set()
    for edit, level in _levels(document):
        before = re.split("[\r\n]", document.text[max(0, edit.start - _AROUND) : edit.start])[-1]
        line = before + edit.old + re.split("[\r\n]", document.text[edit.end : edit.end + _AROUND])[0]
        here = replace(edit, start=len(before), end=len(before) + len(edit.old))
        if _is_within(protected, line, here) or (accepted and edit.start < accepted[-1].end):
            continue
        print(f"\n{_described(document.name, *document.place(edit), edit=edit, level=level)}")
        print(diff(line, [here]) if edit.new != edit.old else one_line(line))
        choices = {"y": edit.new} if edit.new != edit.old else {}
        choices |= {str(number): other for number, other in enumerate(edit.alternatives, 1)}
        key, term = _ask(choices, edit.old.strip())
        if key == "q":
            return accepted, True
        if key == "p":
            document.protect(term)
            protected.add(term)
        elif key in choices:
            accepted.append(replace(edit, new=choices[key]))
    return accepted, False


def _is_within(terms: Iterable[str], line: str, edit: Any) -> bool:
    patterns = (rf"(?i)(?<![a-z]){re.escape(term)}(?![a-z])" for term in terms)
    return any(x.start() < edit.end and edit.start < x.end() for each in patterns for x in re.finditer(each, line))


def _ask(choices: dict[str, str], old: str) -> tuple[str, str]:
    """A key, and for p the term to protect."""
    offers = "".join(f'[{key}] "{one_line(new)}", ' if new else f"[{key}] remove, " for key, new in choices.items())
    while True:
        try:
            key, _, term = input(f"{offers}[n] no, [p] protect, [q] save and quit: ").strip().partition(" ")
        except EOFError:
            return "q", ""
        if (key := key.lower()) in (*choices, "n", "q") or (key == "p" and (term or old)):
            return key, term.strip() or old
        print("Type one of the keys. To protect a longer name or phrase, type it after p and a space.")


COMMANDS: list[Callable[..., int]] = [correct]
