"""Which Chinese characters are typed for which: by their sounds and shapes in Unicode's Unihan database."""

import csv
import re
from collections import defaultdict
from functools import cache
from pathlib import Path

from rapidfuzz.distance import OSA

_TABLE = Path(__file__).with_name("han.tsv")
_PRONOUNS = ("他她它牠祂", "你妳")  # only the writer knows which is meant
_NEAR = {"(?<=[zcs])h": "", "^[nr]": "l", "^f": "h", "ng$": "n", "v": "u"}  # many speakers hear no difference
_LIKE_INITIALS = {"^[zcsjqx]": "z", "^[bph]": "b", "^[dt]": "d", "^[gk]": "g"}


def _merged(syllable: str, merges: dict[str, str]) -> str:
    for pattern, merged in merges.items():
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
        self._syllables = [value for kind, value in self._sharing if kind == "near sound"]

    def _keys(self, character: str) -> list[tuple[str, str]]:
        """Two characters that share a key may be mixed up. The likeliest kinds come last."""
        row = self.rows[character]
        syllables, strokes = row["pinyin"].split(), row["cangjie"]
        near = [_merged(syllable, _NEAR) for syllable in syllables]
        keys = [("like initial", _merged(syllable, _LIKE_INITIALS)) for syllable in near]
        keys += [("phonetic", series) for series in row["phonetic"].split()]
        keys += [("corners", row["corners"])] if row["corners"] else []
        keys += [("part", strokes[1:])] if len(strokes) > 2 else []  # all but the radical
        keys += [("near sound", syllable) for syllable in near] + [("same sound", syllable) for syllable in syllables]
        return keys + [("pronoun", alike) for alike in _PRONOUNS if character in alike]

    def confusions(self, typed: str) -> dict[str, str]:
        """The characters that may have been meant, each with its likeliest kind of mistake."""
        keys = self._keys(typed) if typed in self.rows else []
        own = [value for kind, value in keys if kind == "near sound"]
        slips = [other for other in self._syllables if any(OSA.distance(other, x) == 1 for x in own)]
        found = {other: "pinyin letter" for slip in slips for other in self._sharing["near sound", slip]}
        for kind, value in keys:
            for other in self._sharing[kind, value]:
                # The four corners are coarse, so the Cangjie codes must be alike too.
                if kind != "corners" or OSA.distance(self.rows[typed]["cangjie"], self.rows[other]["cangjie"]) <= 1:
                    found[other] = "shape" if kind in ("phonetic", "corners", "part") else kind
        return found


@cache
def han_table() -> HanTable:
    return HanTable()
