"""Which Chinese characters are typed for which: by their sounds and shapes in Unicode's Unihan database."""

import csv
import re
from collections import defaultdict
from functools import cache
from pathlib import Path

from rapidfuzz.distance import OSA

_TABLE = Path(__file__).with_name("han.tsv")


def _blurred(syllable: str) -> str:
    """Without the differences that many speakers do not hear: z/zh, c/ch, s/sh, n/l/r, f/h, -n/-ng and u/ü."""
    for pattern, merged in (("(?<=[zcs])h", ""), ("^[nr]", "l"), ("^f", "h"), ("ng$", "n"), ("v", "u")):
        syllable = re.sub(pattern, merged, syllable)
    return syllable


class HanTable:
    def __init__(self) -> None:
        with _TABLE.open(encoding="utf-8") as file:
            self.rows = {row["character"]: row for row in csv.DictReader(file, delimiter="\t")}
        self._sharing: dict[tuple[str, str], list[str]] = defaultdict(list)
        for character in self.rows:
            for key in self._keys(character):
                self._sharing[key].append(character)

    def _keys(self, character: str) -> list[tuple[str, str]]:
        row = self.rows[character]
        syllables, strokes = row["pinyin"].split(), row["cangjie"]
        keys = [("phonetic", series) for series in row["phonetic"].split()]
        keys += [("corners", row["corners"])] if row["corners"] else []
        keys += [("part", strokes[1:])] if len(strokes) > 2 else []  # all but the radical
        keys += [("near sound", near) for near in dict.fromkeys(map(_blurred, syllables))]
        return keys + [("same sound", syllable) for syllable in syllables]

    def confusions(self, typed: str) -> dict[str, str]:
        """The characters that may have been meant, each with its likeliest kind of mistake."""
        found = {}
        for kind, value in self._keys(typed) if typed in self.rows else ():
            for other in self._sharing[kind, value]:
                # The four corners are coarse, so the Cangjie codes must be alike too.
                if kind != "corners" or OSA.distance(self.rows[typed]["cangjie"], self.rows[other]["cangjie"]) <= 1:
                    found[other] = kind if kind.endswith("sound") else "shape"
        return found


@cache
def han_table() -> HanTable:
    return HanTable()
