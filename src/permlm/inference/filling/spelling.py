"""Every way in which tokens can spell a partly readable word, as a graph. Its edges are sets of tokens.

A node is a place in the word: the number of parts that are spelled, and how many tokens the next blank has had so far.
A path from the first node to the last spells the word. So whichever tokens of a gap have been chosen, and in whatever
order, a token may stand at an open place if it joins a node that the left side reaches to one that reaches the end.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np
import regex

from permlm.engine.engine import Engine
from permlm.inference.filling.gaps import OPEN, Gaps
from permlm.inference.filling.template import Blank

_Node = tuple[int, int]
_Pattern = tuple[str, ...]  # regular expressions, one after another


class Spelling:
    def __init__(self, engine: Engine, gaps: Gaps, gap: int) -> None:
        self._surfaces, self._size = engine.kept(_Surfaces), gaps.tokenizer.vocab_size
        # A word may start with a space, which a small vocabulary spells as a token of its own.
        self._parts: list[str | Blank] = [r"\s?+"] if gaps.starts[gap] != "any" else []
        for part in gaps.template.gaps[gap].parts:
            self._parts.append(gaps.letter(part) if isinstance(part, str) else part or r"[^\ufffd\n]")
        # What is missing goes on with the letters before it. WordPiece decodes a space before any punctuation mark.
        self._goes_on = r"(?!\s\w)" if gaps.tokenizer.spaces == "dropped" else r"(?!\s)"
        self._first_letter, self._end = int(gaps.starts[gap] != "any"), (len(self._parts), 0)
        self._edges: dict[_Node, dict[_Node, np.ndarray]] = {self._end: {}}
        pending = [(0, 0)]
        while pending:
            if (node := pending.pop()) not in self._edges:
                fits_V = gaps.allowed(gap, 0, 2) if node == (0, 0) else True
                edges = {to: self._surfaces.matching(pattern) & fits_V for to, pattern in self._steps(node)}
                self._edges[node] = {to: tokens_V for to, tokens_V in edges.items() if tokens_V.any()}
                pending += self._edges[node]
        self._allowed = lru_cache(256)(self._between)

    def _steps(self, node: _Node) -> Iterator[tuple[_Node, _Pattern]]:
        """Where one token can lead, and what it must spell for that."""
        (first, n_tokens), pattern = node, tuple[str, ...]()
        for at, part in enumerate(self._parts[first:], first):
            if isinstance(part, Blank):
                some = "." if n_tokens or at == self._first_letter else self._goes_on + "."
                if n_tokens + 1 < part.lengths[-1]:
                    yield (at, n_tokens + 1), (*pattern, some + "+")
                if n_tokens + 1 not in part.lengths:
                    return
                part = rf"(?:{some}+(?<=\S))" + "?" * (not n_tokens and 0 in part.lengths)
            pattern, n_tokens = (*pattern, part), 0
            if not self._surfaces.starting(pattern):
                return
            yield (at + 1, 0), pattern

    def lengths(self, most: int) -> list[int]:
        """The numbers of tokens, up to `most`, that can spell the word."""
        return [n for n in range(1, most + 1) if self._end in self._reached([OPEN] * n)]

    def allowed(self, tokens: Sequence[int], step: int) -> np.ndarray:
        """For each token, whether it may stand at this step, given the gap's other tokens."""
        before, after = self._reached(tokens[:step]), {self._end}
        for token in reversed(tokens[step + 1 :]):
            after = {node for node in self._edges if not after.isdisjoint(self._next(node, token))}
        return self._allowed(frozenset(before), frozenset(after))

    def _reached(self, tokens: Sequence[int]) -> set[_Node]:
        nodes = {(0, 0)}
        for token in tokens:
            nodes = {to for node in nodes for to in self._next(node, token)}
        return nodes

    def _next(self, node: _Node, token: int) -> list[_Node]:
        return [to for to, tokens_V in self._edges[node].items() if token == OPEN or tokens_V[token]]

    def _between(self, before: frozenset[_Node], after: frozenset[_Node]) -> np.ndarray:
        joining = [tokens_V for node in before for to, tokens_V in self._edges[node].items() if to in after]
        return np.any([np.zeros(self._size, dtype=bool), *joining], 0)


class _Surfaces:
    """The tokens whose text has a pattern. A longer pattern is tried only on those that had its start."""

    def __init__(self, engine: Engine) -> None:
        self._texts = engine.tokenizer.surfaces
        self.starting, self.matching = lru_cache(64)(self._starting), lru_cache(256)(self._matching)

    def _starting(self, pattern: _Pattern) -> list[int]:
        if not pattern:
            return [token for token, text in enumerate(self._texts) if text]
        match = regex.compile("".join(pattern)).match
        return [token for token in self.starting(pattern[:-1]) if match(self._texts[token])]

    def _matching(self, pattern: _Pattern) -> np.ndarray:
        match, found_V = regex.compile("".join(pattern)).fullmatch, np.zeros(len(self._texts), dtype=bool)
        found_V[[token for token in self.starting(pattern) if match(self._texts[token])]] = True
        return found_V
