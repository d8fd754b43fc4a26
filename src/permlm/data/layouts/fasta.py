"""FASTA: a line that starts with ">" names a sequence, and the lines after it spell it."""

import re
from collections.abc import Iterator

from permlm.data.records import Layout, ReadHints, Record, Records
from permlm.data.textfile import TextFile
from permlm.errors import DataError


class Fasta(Layout):
    title = "FASTA"
    suffixes = (".fasta", ".fa", ".faa", ".fna", ".fas")
    precedence = 3

    @staticmethod
    def recognises(file: TextFile, hints: ReadHints) -> bool:
        lines = [line.strip() for line in file.start() if line.strip()]
        body = [line for line in lines if line[0] not in ">;"]
        is_sequence = re.compile(r"[A-Z*-]+|[ACGTUNacgtun-]+").fullmatch
        return bool(body) and lines[0][0] == ">" and all(map(is_sequence, body))

    @staticmethod
    def read(file: TextFile, hints: ReadHints) -> Records:
        return Records(str(file), _sequences(file), has_columns=False)


def _sequences(file: TextFile) -> Iterator[Record]:
    place, name, parts = "", "", list[str]()
    for number, line in enumerate(map(str.strip, file.lines()), 1):
        if line.startswith(">"):
            if place:
                yield Record(place, {"id": name, "text": "".join(parts)})
            place, name, parts = file.at(number), line[1:].strip(), []
        elif line and not line.startswith(";"):
            if not place:
                raise DataError(f"{file.at(number)}: a FASTA record starts with a '>' line")
            parts += line.split()
    if place:
        yield Record(place, {"id": name, "text": "".join(parts)})
