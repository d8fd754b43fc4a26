"""Which Chinese characters are typed for which: by their sounds and shapes in Unicode's Unihan database."""

import csv
import math
import re
from collections import defaultdict
from functools import cache
from pathlib import Path

import numpy as np
from rapidfuzz.distance import OSA, Hamming
from rapidfuzz.process import cdist

_TABLE = Path(__file__).with_name("han.tsv")
_LOOK_ALIKES = 30
_COMMONEST = 76_000  # the count of 的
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
            for form in self.rows[character]["simplified"]:
                self._sharing["simplified", form].append(character)
        self._syllables = [value for kind, value in self._sharing if kind == "near sound"]
        self._characters = list(self.rows)
        self._codes = [row["cangjie"].lstrip("X") or character for character, row in self.rows.items()]
        self._corners = [row["corners"] or character * 4 for character, row in self.rows.items()]
        self._strokes = np.array([int(row["strokes"]) for row in self.rows.values()])

    def _look_alikes(self, typed: str) -> list[str]:
        """The nearest by the parts that Cangjie types, by the shapes of the four corners, and by the strokes."""
        at = self._characters.index(typed)
        parts = cdist([self._codes[at]], self._codes, scorer=OSA.distance)[0]
        corners = cdist([self._corners[at]], self._corners, scorer=Hamming.distance)[0]
        distances = parts + 0.7 * (corners + abs(self._strokes - self._strokes[at]))
        return [self._characters[index] for index in distances.argsort(kind="stable")[: _LOOK_ALIKES + 1]]

    def _keys(self, character: str) -> list[tuple[str, str]]:
        """Two characters that share a key may be mixed up. The likeliest kinds come last."""
        row = self.rows[character]
        syllables, code = row["pinyin"].split(), row["cangjie"]
        near = [_merged(syllable, _NEAR) for syllable in syllables]
        keys = [("like initial", _merged(syllable, _LIKE_INITIALS)) for syllable in near]
        keys += [("phonetic", series) for series in row["phonetic"].split()]
        keys += [("part", code[1:])] if len(code) > 2 else []  # all but the radical
        keys += [("near sound", syllable) for syllable in near] + [("same sound", syllable) for syllable in syllables]
        return keys + [("pronoun", alike) for alike in _PRONOUNS if character in alike]

    def confusions(self, typed: str) -> dict[str, str]:
        """The characters that may have been meant, each with its likeliest kind of mistake."""
        if typed not in self.rows:
            return {}
        keys = self._keys(typed)
        own = [value for kind, value in keys if kind == "near sound"]
        slips = [other for other in self._syllables if any(OSA.distance(other, x) == 1 for x in own)]
        found = {other: "pinyin letter" for slip in slips for other in self._sharing["near sound", slip]}
        found |= dict.fromkeys(self._look_alikes(typed), "shape")
        for kind, value in keys:
            found |= dict.fromkeys(self._sharing[kind, value], "shape" if kind in ("phonetic", "part") else kind)
        return found

    def variants(self, character: str) -> set[str]:
        """Its forms in either script, itself included. None of them is a mistake for another."""
        simplified = {character, *self.rows.get(character, {}).get("simplified", "")}
        return simplified | {other for form in simplified for other in self._sharing.get(("simplified", form), ())}

    def rarity(self, character: str) -> float:
        """In nats, beside the commonest one. The counts are from a corpus of two million characters."""
        count = max(int(self.rows.get(form, {}).get("count") or 0) for form in self.variants(character))
        return math.log(_COMMONEST / (count + 5))

    def script(self, character: str) -> str:
        """The word "simplified" or "traditional", if only that script has the character."""
        return self.rows.get(character, {}).get("script", "")


@cache
def han_table() -> HanTable:
    return HanTable()
