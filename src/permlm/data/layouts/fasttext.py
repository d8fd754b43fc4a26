"""fastText: one text a line, among whose words each `__label__x` is a label."""

import re
from collections.abc import Iterator

from permlm.data.records import Layout, ReadHints, Record, Records
from permlm.data.textfile import TextFile
from permlm.messages import Tally

_LABEL = re.compile(r"(?<!\S)__label__(\S+?),?(?:\s+,(?=\s))?(?:\s+|$)")  # its own data sets put a comma after it


class Fasttext(Layout):
    title = "fastText's labelled lines"
    precedence = 2

    @staticmethod
    def recognises(file: TextFile, hints: ReadHints) -> bool:
        lines = [line.strip() for line in file.start() if line.strip()]
        n_labelled = sum(line.startswith("__label__") or line.split()[-1].startswith("__label__") for line in lines)
        return 2 * n_labelled > len(lines)

    @staticmethod
    def read(file: TextFile, hints: ReadHints) -> Records:
        return Records(str(file), _records(file), has_columns=False)


def _records(file: TextFile) -> Iterator[Record]:
    empty = Tally("skipped", "empty line")
    for number, line in enumerate(file.lines(), 1):
        if line.strip():
            yield Record(file.at(number), {"text": _LABEL.sub("", line).strip(), "label": _LABEL.findall(line)})
        else:
            empty.add(f"line {number}")
    file.note(empty)
