"""Which English words exist, and which of them a writer may have meant. The words are SCOWL's."""

import csv
import gzip
import re
import unicodedata
from functools import cache, lru_cache
from pathlib import Path

from rapidfuzz import process
from rapidfuzz.distance import OSA

NO_WORD = 100  # a size beyond all of SCOWL's
_TABLE = Path(__file__).with_name("english.tsv.gz")
_COMMON, _OFFERED = 20, 50  # SCOWL's sizes: 10 has the commonest words, and 70 those of a large dictionary
_ENDING = re.compile(r"'(s|d|ll|ve|re)$")
# In this order, these turn a word into a rough outline of its sound.
_SOUNDS = {"ph": "f", "wh": "w", "^kn": "n", "^wr": "r", "gh": "", "s?c(?=[eiy])|z": "s", "ck|c(?!h)|q": "k", "x": "ks"}
_SOUNDS |= {"g(?=[eiy])": "j", "(?<=.)[st]i(?=[ao])": "sh", "(?<=..)e$": "", "[aeiouy]+": "a", r"(.)\1+": r"\1"}


@lru_cache(2**16)
def _sound(word: str) -> str:
    for pattern, sound in _SOUNDS.items():
        word = re.sub(pattern, sound, word)
    return word


def _single(word: str) -> str:
    return re.sub(r"(.)\1", r"\1", word)


def slip_cost(typed: str, meant: str) -> float:
    """In nats. People most often get double letters and vowels wrong, and seldom the sound or the first letter."""
    letters, undoubled = OSA.distance(typed, meant), OSA.distance(_single(typed), _single(meant))
    sounds = OSA.distance(_sound(typed), _sound(meant))
    return 3.0 * (letters + undoubled + sounds) + 4.0 * (_sound(typed)[:1] != _sound(meant)[:1])


class Dictionary:
    def __init__(self) -> None:
        with gzip.open(_TABLE, "rt", encoding="utf-8") as file:
            rows = list(csv.reader(file, delimiter="\t"))[1:]
        self.sizes = {word: int(size) for word, size, _ in rows}
        self.regional = {word for word, _, is_regional in rows if is_regional == "1"}  # such as colour and color
        self._usual: dict[str, str] = {}  # from small letters with no accents, to the commonest spelling
        for word in sorted(self.sizes, key=lambda word: (self.sizes[word], not word.islower())):
            self._usual.setdefault(_plain(word), word)
        self._common = [key for key, word in self._usual.items() if self.sizes[word] <= _COMMON]
        self._offered = [key for key, word in self._usual.items() if self.sizes[word] <= _OFFERED]

    def usual(self, word: str) -> str | None:
        """How the dictionary spells it, with capitals and accents, if it has the word in any such form."""
        key = _plain(word)
        if key not in self._usual and (ending := _ENDING.search(key)):
            stem = self._usual.get(key[: ending.start()])
            return stem and stem + ending[0]
        return self._usual.get(key)

    def size(self, word: str) -> int:
        """Its rarity, from 10 to 70; or NO_WORD."""
        return self.sizes.get(
            self._usual.get(_plain(word)) or self._usual.get(_ENDING.sub("", _plain(word)), ""), NO_WORD
        )

    def near(self, word: str, distance: int, common: bool = False) -> list[str]:
        """The other words within so many slips of one letter."""
        choices = self._common if common else self._offered
        found = process.extract(_plain(word), choices, scorer=OSA.distance, score_cutoff=distance, limit=None)
        return [self._usual[key] for key, own, _ in found if own]


def _plain(word: str) -> str:
    word = word.lower().replace("’", "'")
    return word if word.isascii() else re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFD", word))


@cache
def dictionary() -> Dictionary:
    return Dictionary()
