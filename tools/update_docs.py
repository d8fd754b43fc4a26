"""Rewrites the parts of the manual that follow from the code: `make docs`. A test fails while they are out of date.

docs/commands.md comes from the commands' help. A link such as [x](file.py#L1 "def visible") gets the number of the
line that has the text in its title.
"""

import re
from collections import Counter
from pathlib import Path

from permlm.cli.main import build_app

DOCS = Path(__file__).parent.parent / "docs"
OPENING = """# Commands and flags

`make docs` writes this page from `permlm COMMAND --help`. In Python, each flag is a keyword argument with `_` for `-`.
A switch such as `--spans` is turned off by `--no-spans`. [Flags that several commands share](#shared-flags) come last.
"""


def plain(text):
    return re.sub(r"([<|*])", r"\\\1", " ".join(text.split()))


def rows_of(command):
    """Each argument's name, and its meaning."""
    for argument in command.assemble_argument_collection(parse_docstring=True):
        if argument.show and not argument.children:
            meaning, default = plain(argument.parameter.help or ""), argument.field_info.default
            meaning += f" One of: {', '.join(argument.get_choices())}." if argument.get_choices() else ""
            meaning += f" Default: {default}." if type(default) in (int, str) and default != "" else ""
            yield f"`{argument.names[0]}`", meaning


def table(heading, rows):
    return "".join(f"| {' | '.join(row)} |\n" for row in [heading, ["---"] * len(heading), *rows])


def command_reference():
    app = build_app()
    rows = {name: list(rows_of(app[name])) for name in app if not name.startswith("-")}
    uses = Counter(row for own in rows.values() for row in own if row[0].startswith("`--"))
    page = OPENING
    for name, own in rows.items():
        summary, example = re.match(r"(.*?)Example: (.*?)\n", app[name].help + "\n", re.DOTALL).groups()
        page += f"\n## {name}\n\n{plain(summary)}\n\n    {example}\n\n"
        page += table(["Argument", "Meaning"], [row for row in own if uses[row] < 2])
    shared = {}
    for row in (row for row, count in uses.items() if count > 1):
        shared.setdefault(", ".join(name for name, own in rows.items() if row in own), []).append(row)
    page += "\n## Shared flags\n"
    for names, own in shared.items():
        page += f"\n### Of {names}\n\n{table(['Flag', 'Meaning'], own)}"
    return page


def with_line_numbers(page):
    def numbered(link):
        lines = (DOCS / link[1]).read_text(encoding="utf-8").splitlines()
        numbers = [number for number, line in enumerate(lines, 1) if link[2] in line]
        if len(numbers) != 1:
            raise LookupError(f"{link[1]} has {link[2]!r} on {len(numbers)} lines, where a link needs it on one")
        return f']({link[1]}#L{numbers[0]} "{link[2]}")'

    return re.sub(r'\]\(([\w./]+)#L\d+ "([^"]+)"\)', numbered, page)


def pages():
    """Each page as it should be."""
    found = {path: with_line_numbers(path.read_text(encoding="utf-8")) for path in DOCS.glob("*.md")}
    return found | {DOCS / "commands.md": command_reference()}


if __name__ == "__main__":
    for path, page in pages().items():
        path.write_text(page, encoding="utf-8", newline="\n")
