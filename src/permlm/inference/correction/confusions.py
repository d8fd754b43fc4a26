"""The tokens that a writer may have meant, and what each kind of mistake costs."""

from functools import cached_property, lru_cache

import numpy as np
import regex
from rapidfuzz import process
from rapidfuzz.distance import OSA

from permlm.engine.engine import Engine
from permlm.inference.correction.han import han_table

# In nats: how much likelier an edit must make the text. It stands for how rare the mistake is.
COSTS = {
    "same sound": 2.0,
    "near sound": 4.5,
    "like initial": 6.5,
    "shape": 7.0,
    "pronoun": 7.0,
    "pinyin letter": 9.5,
    "any character": 14.0,
    "neighbours": 2.0,  # more, for two at once
    "one letter": 6.5,
    "two letters": 9.5,
    "name": 6.0,  # more, for a capitalised word that is rare or inside a sentence
    "missing": 7.5,
    "doubled": 7.0,
}
is_han = regex.compile(r"\p{Han}+").fullmatch
_WORD = regex.compile(r" ?(\p{Lu}?\p{Ll}*)")


class Confusions:
    """Each method gives [V]: the cost of having typed something for each token. Most are infinite."""

    def __init__(self, engine: Engine) -> None:
        self.tokenizer, self.size = engine.tokenizer, engine.abilities.vocab_size
        self.of_characters = lru_cache(512)(self._of_characters)
        self.of_word = lru_cache(256)(self._of_word)

    @cached_property
    def _han(self) -> tuple[dict[str, int], dict[int, tuple[np.ndarray, np.ndarray]]]:
        """A number for each character; and for each length, the tokens of so many characters, spelled in numbers."""
        numbers: dict[str, int] = {}
        spellings: dict[int, dict[int, list[int]]] = {}
        for token, text in enumerate(self.tokenizer.surfaces):
            if is_han(text):
                spellings.setdefault(len(text), {})[token] = [numbers.setdefault(x, len(numbers)) for x in text]
        return numbers, {n: (np.array(list(own)), np.array(list(own.values()))) for n, own in spellings.items()}

    def _of_characters(self, typed: str) -> np.ndarray:
        numbers, by_length = self._han
        costs_V = np.full(self.size, np.inf, dtype=np.float32)
        if len(typed) in by_length:
            tokens_S, spellings_SL = by_length[len(typed)]
            costs_V[tokens_S] = 0
            for character, meant_S in zip(typed, spellings_SL.T, strict=True):
                costs = {other: COSTS[kind] for other, kind in han_table().confusions(character).items()} | {
                    character: 0
                }
                costs_C = np.full(len(numbers), COSTS["any character"])
                for other in costs.keys() & numbers.keys():
                    costs_C[numbers[other]] = costs[other]
                costs_V[tokens_S] += costs_C[meant_S]
        return np.where(costs_V == 0, np.inf, costs_V)

    @cached_property
    def _words(self) -> tuple[list[str], dict[str, int]]:
        """The vocabulary's words in lower case; and the token of each spelling, with its space."""
        suffix = (
            self.tokenizer.spacing.suffix if self.tokenizer.spaces == "dropped" else np.zeros(self.size, dtype=bool)
        )
        tokens = {
            x: token for token, x in enumerate(self.tokenizer.surfaces) if _WORD.fullmatch(x) and not suffix[token]
        }
        return list(dict.fromkeys(x[1:].lower() for x in tokens if x[:1] == " " and x[1:])), tokens

    def _of_word(self, typed: str, spaced: bool) -> np.ndarray:
        """`spaced` says whether its first token brings a space."""
        words, tokens = self._words
        costs_V, limit = np.full(self.size, np.inf, dtype=np.float32), 1 if len(typed) < 4 else 2
        for word, distance, _ in process.extract(
            typed.lower(), words, scorer=OSA.distance, score_cutoff=limit, limit=None
        ):
            spellings = [word.capitalize(), word] if typed[0].isupper() else [word]
            token = next((tokens[text] for x in spellings if (text := " " * spaced + x) in tokens), None)
            if distance and token is not None:
                costs_V[token] = COSTS["one letter" if distance == 1 else "two letters"]
        return costs_V
