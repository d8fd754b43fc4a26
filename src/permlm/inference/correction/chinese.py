"""Chinese: the edits that are proposed for each character, and what each kind of mistake costs."""

from collections import Counter
from collections.abc import Hashable, Iterator
from functools import cached_property, lru_cache
from itertools import product

import numpy as np
import regex

from permlm.engine.engine import Engine
from permlm.inference.correction.clues import Clues
from permlm.inference.correction.han import han_table
from permlm.inference.correction.language import Language, Mistake, Proposal
from permlm.inference.correction.passages import Passage

MISTAKES = {
    "wrong": Mistake("wrong character", -3, 2, doubt=1),
    "two wrong": Mistake("wrong word", -3, 2, doubt=1),
    "missing": Mistake("missing character", 3, 2),
    "extra": Mistake("extra character", 5, 2),
    "doubled": Mistake("doubled character", 3, 2),
    "swapped": Mistake("character order", 3.5, 2),
}
# More, for each wrong character, by how it resembles the right one.
LIKENESS = {"same sound": 1.0, "near sound": 6.0, "pronoun": 8.0, "like initial": 9.0, "shape": 9.0}
LIKENESS |= {"pinyin letter": 11.0, "none": 14.0}
_RARE_EXTRA, _RARE_WRONG = 1.4, 0.3  # more, for each nat of a character's rarity: rare ones are seldom typed by mistake
_CAREFUL = 4.0  # more, for 的 in place of 地 or 得. The model learned from writers who put 的 for all three
_NAME = 8.0  # more, in what may be a name

_SURNAMES = "李王张刘陈杨赵黄周吴徐孙胡朱郭林罗郑梁谢宋唐韩冯邓曹彭肖董袁潘蒋蔡杜魏吕丁沈姚卢崔谭陆廖贾韦邹孟秦邱尹薛"
_SURNAMES += "張劉陳楊趙黃吳孫羅鄭謝韓馮鄧蕭蔣呂盧譚陸賈"
_NAME_LIKE = regex.compile(rf"[{_SURNAMES}]\p{{Han}}{{1,2}}|(?<=[“「《])\p{{Han}}{{2,4}}(?=[”」》])")
_EITHER = "畫劃 份分 佈布 週周 佔占 祕秘 臺台"  # traditional texts write some words with either of these
_DOUBLED = regex.compile(r"(\p{Han}{1,4})\1")
_is_han = regex.compile(r"\p{Han}+").fullmatch


class Chinese(Language):
    letters, least_share = r"\p{Han}", 0.03  # English models have under 2%, and XLM-R has 8%

    @cached_property
    def _document_script(self) -> str:
        return _script_of(self.document) or "simplified"

    @cached_property
    def _terms(self) -> Counter[str]:
        """Any three characters count. Most pairs recur in a long text, so only those that it is full of do."""
        pairs, triples = (Counter(regex.findall(rf"\p{{Han}}{{{n}}}", self.document, overlapped=True)) for n in (2, 3))
        least = max(6, pairs.total() / 300)
        return triples + Counter({pair: count for pair, count in pairs.items() if count >= least})

    def variety(self, passage: Passage) -> Hashable:
        """Its script."""
        n_characters = len(regex.findall(r"\p{Han}", passage.text))
        is_chinese = n_characters > len(regex.findall(r"\p{Latin}{2,}|[\p{Hiragana}\p{Katakana}]", passage.text))
        return is_chinese and (_script_of(passage.text) or self._document_script)

    def times_used(self, passage: Passage, proposal: Proposal) -> int:
        start, end, new, *_ = proposal
        lengths = (2, 3) if len(new) == end - start else (3,)  # a slip beside a pair leaves the pair whole
        around = ((at, at + n) for n in lengths for at in range(max(0, end - n), start + 1))
        return max((self._terms[passage.text[a:b]] for a, b in around if b <= len(passage.text)), default=0)

    def propose(self, clues: Clues, variety: Hashable) -> Iterator[Proposal]:
        names = [match.span() for match in _NAME_LIKE.finditer(clues.passage.text, overlapped=True)]
        for proposal in self._proposals(clues, str(variety)):
            is_name = any(proposal.start < end and start < proposal.end for start, end in names)
            yield proposal._replace(extra_cost=proposal.extra_cost + _NAME * is_name)

    def _proposals(self, clues: Clues, script: str) -> Iterator[Proposal]:
        tokens, units, rarity = self.engine.kept(_HanTokens), clues.passage.units, han_table().rarity

        def likeliest(log_probs_V: np.ndarray, typed: str, count: int) -> list[tuple[str, float, float]]:
            """Each replacement with its log-probability and its cost."""
            costs_V = tokens.costs(typed, script)
            best = np.argpartition(costs_V - log_probs_V, min(count, len(costs_V) - 1))[:count]
            return [(tokens.spelled[x], float(log_probs_V[x]), float(costs_V[x])) for x in best if costs_V[x] < np.inf]

        for index, (typed, start, end, _) in enumerate(units):
            later = units[index + 1] if index + 1 < len(units) and _is_han(units[index + 1].text) else None
            if index and (_is_han(typed) or _is_han(units[index - 1].text)):
                estimates_V = np.where(tokens.characters[script], clues.inserting(index), -np.inf)
                if np.isfinite(estimates_V[best := int(estimates_V.argmax())]):
                    yield Proposal(start, start, tokens.spelled[best], MISTAKES["missing"], float(estimates_V[best]))
            if not _is_han(typed):
                continue
            for new, log_prob, cost in likeliest(clues.instead[index], typed, 3):
                cost += _RARE_WRONG * (rarity(typed[0]) - rarity(new[0])) + _CAREFUL * (typed + new in ("地的", "得的"))
                yield Proposal(start, end, new, MISTAKES["wrong"], 2 * log_prob - clues.fit(index), cost)
            yield Proposal(start, end, "", MISTAKES["extra"], clues.dropping(index), _RARE_EXTRA * rarity(typed[0]))
            if later and later.text != typed:
                yield Proposal(start, later.end, later.text + typed, MISTAKES["swapped"], clues.swapping(index) + 4)
            if later and (view := clues.pairs.get(index)):
                as_typed = float(view[index][clues.typed(index)] + view[index + 1][clues.typed(index + 1)])
                for one, other in product(likeliest(view[index], typed, 2), likeliest(view[index + 1], later.text, 2)):
                    estimate, cost = 2 * (one[1] + other[1]) - as_typed, one[2] + other[2]
                    yield Proposal(start, later.end, one[0] + other[0], MISTAKES["two wrong"], estimate, cost)
        for match in _DOUBLED.finditer(clues.passage.text):
            yield Proposal(match.end(1), match.end(), "", MISTAKES["doubled"], 10)


class _HanTokens:
    """The tokens of a vocabulary that are Chinese characters."""

    def __init__(self, engine: Engine) -> None:
        self.size = engine.abilities.vocab_size
        surfaces = enumerate(engine.tokenizer.surfaces)
        self.spelled = {token: x for token, x in surfaces if _is_han(x)}
        self._numbers: dict[str, int] = {}  # of the characters
        by_length: dict[int, dict[int, list[int]]] = {}
        for token, text in self.spelled.items():
            numbers = [self._numbers.setdefault(character, len(self._numbers)) for character in text]
            by_length.setdefault(len(text), {})[token] = numbers
        self._spellings = {n: (np.array(list(own)), np.array(list(own.values()))) for n, own in by_length.items()}
        self.costs = lru_cache(512)(self._costs)
        self._foreign, self.characters = dict[str, np.ndarray](), dict[str, np.ndarray]()
        for script in ("simplified", "traditional"):
            self._foreign[script] = np.array([han_table().script(x) not in ("", script) for x in self._numbers])
            self.characters[script] = np.isfinite(self._costs("？", script))

    def _costs(self, typed: str, script: str) -> np.ndarray:
        """[V]: the cost of having typed this for each token. It is infinite for most, and for the other script's."""
        costs_V, table = np.full(self.size, np.inf, dtype=np.float32), han_table()
        if len(typed) in self._spellings:
            tokens_S, spellings_SL = self._spellings[len(typed)]
            costs_V[tokens_S] = 0
            for character, meant_S in zip(typed, spellings_SL.T, strict=True):
                costs = {other: LIKENESS[kind] for other, kind in table.confusions(character).items()}
                either = [x for pair in _EITHER.split() if character in pair and script == "traditional" for x in pair]
                costs |= dict.fromkeys([*table.variants(character), *either], np.inf) | {character: 0}
                costs_C = np.full(len(self._numbers), LIKENESS["none"])
                for other in costs.keys() & self._numbers.keys():
                    costs_C[self._numbers[other]] = costs[other]
                costs_V[tokens_S] += np.where(self._foreign[script] & (costs_C > 0), np.inf, costs_C)[meant_S]
        return np.where(costs_V == 0, np.inf, costs_V)


def _script_of(text: str) -> str | None:
    counts = Counter(filter(None, map(han_table().script, text)))
    return max(counts, key=counts.__getitem__, default=None)
