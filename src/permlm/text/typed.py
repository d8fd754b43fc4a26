"""Spelling tokens as a writer would type them. A tokenizer may read “ as 「 and GDP as gdp, so the text decides."""

import regex

from permlm.text.scripts import UNSPACED_CHARACTER
from permlm.text.tokenizer import Tokenizer

_USUAL_MARKS = {"「」『』": "“”‘’", "─": "—", "⋯": "…"}  # the forms in Chinese BERT's vocabulary, and those in use
_LATIN_WORD = regex.compile(r"(?<![\p{Latin}\d])\p{Latin}[\p{Latin}\d]*")
_LONGEST_ACRONYM = 3


class TypedForms:
    """Restores case and quotation marks in tokens that are filled into a text without spaces, such as Chinese."""

    def __init__(self, tokenizer: Tokenizer, text: str) -> None:
        self.marks: dict[int, int] = {}  # for str.translate
        self._words: dict[str, str] | None = None
        if not regex.search(UNSPACED_CHARACTER, text):
            return
        for known, usual in _USUAL_MARKS.items():
            ids = tokenizer.encode(usual)
            if ids == tokenizer.encode(known) and tokenizer.special.unknown not in ids and not set(known) & set(text):
                self.marks |= str.maketrans(known, usual)
        if tokenizer.encode("A") == tokenizer.encode("a"):
            self._words = {word.lower(): word for word in _LATIN_WORD.findall(text)}

    def __call__(self, spelled: str, before: str) -> str:
        """`before` is the character before the new tokens. Letters that continue a word or a number stay lower case."""
        spelled = spelled.translate(self.marks)
        if self._words is None:
            return spelled
        return _LATIN_WORD.sub(lambda word: self._cased(word[0]), before + spelled, pos=len(before))[len(before) :]

    def _cased(self, word: str) -> str:
        """A Latin word in such a text is mostly an acronym or a name."""
        assert self._words is not None
        return self._words.get(word) or (word.upper() if len(word) <= _LONGEST_ACRONYM else word.capitalize())
