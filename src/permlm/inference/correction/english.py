"""English: the edits that are proposed for each word, and what each kind of mistake costs."""

import math
from collections import Counter
from collections.abc import Hashable, Iterator
from functools import cached_property, lru_cache
from itertools import chain

import regex

from permlm.engine.engine import Engine
from permlm.inference.correction.clues import Clues
from permlm.inference.correction.dictionary import NO_WORD, dictionary, slip_cost
from permlm.inference.correction.language import Language, Mistake, Proposal
from permlm.inference.correction.passages import Passage

MISTAKES = {
    "non-word": Mistake("spelling", -19, 4, doubt=1, is_certain=True),
    "no apostrophe": Mistake("apostrophe", -14, 4, is_certain=True),
    "run together": Mistake("missing space", -6, 5, is_certain=True),
    "unknown": Mistake("unknown word", -0.01, math.inf, is_certain=True),  # any replacement that is worth showing wins
    "always capital": Mistake("capital letter", -2, 2, is_certain=True),
    "doubled": Mistake("doubled word", 2, 2.5),
    "slip": Mistake("spelling", 6.5),
    "confused": Mistake("confused word", 1.5, 3),
    "contraction": Mistake("confused word", -1.5, 5),  # its second token makes any text less likely
    "a or an": Mistake("wrong article", 1, 3),
    "agreement": Mistake("agreement", 2.5, 5),
    "form": Mistake("word form", 4.5, 3),
    "apostrophe": Mistake("apostrophe", 4),
    "capital": Mistake("capital letter", 3.5),
    "apart": Mistake("extra space", 2),
    "hyphen": Mistake("missing hyphen", -2, math.inf),
    "swapped": Mistake("word order", 5),
    "run-on": Mistake("run-on sentence", -0.5, math.inf),
    "wrong article": Mistake("wrong article", 5.5),
    "wrong preposition": Mistake("wrong preposition", 5.5),
    "wrong verb": Mistake("wrong verb", 6),
    "wrong pronoun": Mistake("wrong pronoun", 7),
    "missing article": Mistake("missing article", 2.5),
    "missing preposition": Mistake("missing preposition", 3),
    "missing verb": Mistake("missing verb", 4),
    "missing pronoun": Mistake("missing pronoun", 4.5),
    "missing comma": Mistake("missing comma", 1.5, math.inf),
    "extra article": Mistake("extra article", 2),
    "extra preposition": Mistake("extra preposition", 5.5, math.inf),
    "extra verb": Mistake("extra verb", 5, math.inf),
    "extra pronoun": Mistake("extra pronoun", 6.5, math.inf),
    "extra comma": Mistake("extra comma", 5, math.inf),
}
_NAME = 6.0  # more, for a word with a capital that does not start a sentence
_RARITY = 0.06  # more, for each step of SCOWL's sizes that the new word has beyond the commonest
_RARE = 60  # a word of this size or more may as well be a misspelling
_RARE_WORD = 4.0  # more, for changing one
_SHORT = 1.5  # more, for each letter that a non-word has fewer than seven, since it may be an abbreviation

_CLASSES = {
    "article": "a an the",
    "preposition": "about as at by for from in into of on than to with",
    "verb": "am are be been can could did do does had has have is was were will would",
    "pronoun": "it its that their them there these they this those what which who",
    "comma": ",",
}
_CLASS_OF = {word: name for name, words in _CLASSES.items() for word in words.split()}
_CONFUSED = (
    "their there they're|its it's|your you're|whose who's|then than|to too two|were where we're wear|lose loose|"
    "affect effect|affects effects|affected effected|accept except|advice advise|weather whether|quite quiet|"
    "know no now|knew new|hear here|right write|peace piece|principal principle|passed past|break brake|buy by|"
    "whole hole|week weak|meet meat|sight site cite|threw through|though thought through|allowed aloud|led lead|"
    "chose choose|breath breathe|desert dessert|of off|live life leave|much many|less fewer|good well|"
    "another other|like as|lets let's|cant can't|wont won't|personal personnel|stationary stationery|our are hour"
)
_OTHERS = {word: [x for x in group if x != word] for group in map(str.split, _CONFUSED.split("|")) for word in group}
_OTHERS["of"].append("have")  # as in "could of". Nobody makes the opposite mistake
_OPENERS = ("i", "it", "we", "you", "they", "he", "she", "this", "there", "however", "that")  # of a run-on sentence
_AGREEING = {"has": "have", "is": "are", "was": "were", "does": "do"}
_is_contraction = regex.compile(
    r"(?i)(do|does|did|is|are|was|were|has|have|had|could|would|should|must)n't|(you|they)'(re|ve|ll|d)|i'(m|ve)"
    r"|(that|what|there|here|children|men|women)'s"
).fullmatch
_APART = {"everyday": "every day", "maybe": "may be", "anymore": "any more", "sometime": "some time", "into": "in to"}
_WORD = regex.compile(r"\p{Latin}+(?:['’]\p{Latin}+)*")
_is_plain = regex.compile(r"\p{Lu}?\p{Ll}*(?:['’]\p{Ll}+)*|\p{Lu}{7,}").fullmatch  # as no acronym or brand name is
_is_joint = regex.compile(r"[-_/@.\\#&=+]\w|\w[-_/@.\\#&=+]").fullmatch


class English(Language):
    letters, least_share = r"\p{Latin}", 0.3  # Chinese BERT has 20%, and XLM-R has 45%

    @cached_property
    def _counts(self) -> Counter[str]:
        return Counter(_WORD.findall(self.document.lower()))

    @cached_property
    def _is_document_english(self) -> bool:
        n_known = sum(count for word, count in self._counts.items() if dictionary().size(word) <= 35)
        return self._counts.total() < 30 or n_known > 0.6 * self._counts.total()

    @cached_property
    def _has_jargon(self) -> bool:
        """Where some strange words recur, one that comes only once is likelier to be a term too."""
        return sum(count > 1 and dictionary().size(word) == NO_WORD for word, count in self._counts.items()) > 1

    def variety(self, passage: Passage) -> Hashable:
        sizes = [dictionary().size(x) for x in _WORD.findall(passage.text) if x.islower() and len(x) > 1]
        n_strange = sum(size > 35 for size in sizes)
        is_english = self._is_document_english and (n_strange < 3 or n_strange < 0.45 * len(sizes))
        return is_english and bool(_WORD.search(passage.text))

    def times_used(self, passage: Passage, proposal: Proposal) -> int:
        word = passage.text[proposal.start : proposal.end]
        is_term = _WORD.fullmatch(word) and dictionary().size(word) >= _RARE
        return self._counts[word.lower()] * (1 + self._has_jargon) if is_term else 0

    def propose(self, clues: Clues, variety: Hashable) -> Iterator[Proposal]:
        for index, unit in enumerate(clues.passage.units):
            word = _Word(self.engine.kept(_Tokens), clues, index)
            if _WORD.fullmatch(unit.text) and _is_plain(unit.text) and not word.is_part_of_code:
                size = dictionary().size(unit.text)
                yield from word.misspelled(size) if size >= _RARE else ()
                yield from chain(word.replaced(), word.recased()) if size < NO_WORD else ()
                yield from word.with_the_next()
            yield from chain(word.dropped(), word.with_one_before())


class _Tokens:
    """The ids of a word, with a space before it or without."""

    def __init__(self, engine: Engine) -> None:
        tokenizer = engine.tokenizer
        self.of = lru_cache(2**16)(lambda text, continues: tokenizer.tokenize(text, continues=continues).ids)


class _Word:
    """The proposals at one unit of a passage."""

    def __init__(self, tokens: _Tokens, clues: Clues, index: int) -> None:
        self.tokens, self.clues, self.index, self.text = tokens, clues, index, clues.passage.text
        self.typed, self.start, self.end, _ = clues.passage.units[index]
        self.low = self.typed.lower().replace("’", "'")
        self.next = clues.passage.units[index + 1] if index + 1 < len(clues.passage.units) else None
        self.is_first = not regex.search(r"[\w,;]\W*$", regex.sub(r".*[.!?:]\W* ", "", self.text[: self.start]))
        self.is_spaced = self.text[self.start - 1 : self.start] == " "

    @property
    def is_part_of_code(self) -> bool:
        """Such as a file's name. The parts of a hyphenated word are checked."""
        sides = self.text[max(0, self.start - 1) : self.start + 1], self.text[self.end - 1 : self.end + 1]
        return any(_is_joint(side) and not set(side) & set("-.") for side in sides) or bool(
            regex.match(r"\.\p{Ll}", self.text[self.end :]) or regex.search(r"\w\.$", self.text[: self.start])
        )

    def _ids(self, word: str) -> list[int]:
        return self.tokens.of(" " * (self.is_spaced and word != ",") + word, self.start > 0)

    def _cased(self, word: str) -> str:
        word = word.replace("'", "’") if "’" in self.text else word
        if len(self.typed) > 1 and self.typed.isupper():
            return word.upper()
        return word[0].upper() + word[1:] if self.typed[0].isupper() and self.typed != "I" else word

    def _instead(self, new: str, mistake: str, extra_cost: float = 0.0) -> Proposal:
        is_name = self.typed[0].isupper() and not self.is_first and self.typed != "I" and mistake != "capital"
        estimate = self.clues.replacing(self.index, self._ids(new))
        if (
            mistake == "contraction"
        ):  # a gap of one token cannot show how well "you're" fits, but only how ill "your" does
            estimate = max(estimate, -self.clues.fit(self.index) - 3)
        return Proposal(self.start, self.end, new, MISTAKES[mistake], estimate, extra_cost + _NAME * is_name)

    def misspelled(self, size: int) -> Iterator[Proposal]:
        if len(self.low) < 3:
            return
        extra_cost = _RARE_WORD * (size < NO_WORD) + _SHORT * max(0, 7 - len(self.low))
        for word, cost in _meant(self.low):
            is_other_name = self.typed[0].isupper() and word[0].isupper() and dictionary().size(word) > 20
            if not is_other_name:
                yield self._instead(self._cased(word), "non-word", cost + extra_cost)
        if size < NO_WORD:
            return
        cuts = [(self.typed[:cut], self.typed[cut:]) for cut in range(1, len(self.low))]
        for parts in cuts:
            if _is_contraction(contracted := "'".join(parts)):
                yield self._instead(self._cased(contracted), "no apostrophe")
            if all(dictionary().size(part) <= 20 and (len(part) > 1 or part in "aAI") for part in parts):
                yield self._instead(" ".join(parts), "run together")
        is_compound = any(all(len(part) > 2 and dictionary().size(part) < _RARE for part in parts) for parts in cuts)
        if self.typed.islower() and len(self.low) > 3 and not is_compound:
            yield Proposal(self.start, self.end, self.typed, MISTAKES["unknown"], 0)

    def replaced(self) -> Iterator[Proposal]:
        for word, mistake in _real_words(self.low).items():
            yield self._instead(self._cased(word), mistake)

    def recased(self) -> Iterator[Proposal]:
        usual = dictionary().usual(self.low) or ""
        if self.typed.islower():
            is_start = self.is_first and (self.index or self.clues.passage.opens_sentence)
            is_always = usual[0].isupper() and dictionary().size(self.low) <= 40 and (usual[0] == "I" or len(usual) > 2)
            if is_start or is_always or not self.is_first:
                capital = self.typed[0].upper() + self.typed[1:]
                yield self._instead(capital, "always capital" if is_always else "capital")
        elif not self.is_first and usual.islower() and not self.typed.isupper():
            yield self._instead(self.typed.lower(), "capital")

    def with_the_next(self) -> Iterator[Proposal]:
        later, clues, index = self.next, self.clues, self.index
        if not (later and self.text[self.end : later.start] == " " and _WORD.fullmatch(later.text)):
            return
        if self.low == later.text.lower():
            yield Proposal(self.end, later.end, "", MISTAKES["doubled"], 10)
        elif later.text.islower() and self.typed.islower():
            swapped = f"{later.text} {self.typed}"
            yield Proposal(self.start, later.end, swapped, MISTAKES["swapped"], clues.swapping(index))
        if later.text.islower() and dictionary().size(joined := self.typed + later.text) <= 40:
            misfit = -min(clues.fit(index), clues.fit(index + 1))
            yield Proposal(self.start, later.end, joined, MISTAKES["apart"], misfit - 2)
        hyphen = self.tokens.of("-", True)[0]
        yield Proposal(self.end, later.start, "-", MISTAKES["hyphen"], float(clues.inserting(index + 1)[hyphen]))

    def dropped(self) -> Iterator[Proposal]:
        later, name = self.next, _CLASS_OF.get(self.typed)
        if not (name and later and self.text[self.end : later.start] == " "):
            return
        end = self.end if name == "comma" else later.start
        yield Proposal(self.start, end, "", MISTAKES[f"extra {name}"], self.clues.dropping(self.index))
        if name == "comma" and later.text.lower() in _OPENERS:
            new, stop = f". {later.text[0].upper()}{later.text[1:]}", self.tokens.of(".", True)
            yield Proposal(self.start, later.end, new, MISTAKES["run-on"], self.clues.replacing(self.index, stop))

    def with_one_before(self) -> Iterator[Proposal]:
        if self.is_first or not (self.is_spaced and self.typed[0].isalnum()):
            return
        estimates_V = self.clues.inserting(self.index)
        for word, name in _CLASS_OF.items():
            if name != "comma" or self.text[self.start - 2].isalnum():
                at, new = (self.start - 1, word) if name == "comma" else (self.start, f"{word} ")
                yield Proposal(at, at, new, MISTAKES[f"missing {name}"], float(estimates_V[self._ids(word)[0]]))


@lru_cache(2**12)
def _meant(typed: str) -> list[tuple[str, float]]:
    """The words that a non-word may stand for, each with its cost."""
    words = dictionary().near(typed, 2 if len(typed) < 6 else 3)
    costs = {x: slip_cost(typed, x.lower()) + _RARITY * (dictionary().size(x) - 10) for x in words}
    return sorted(costs.items(), key=lambda entry: entry[1])[:30]


@lru_cache(2**14)
def _real_words(typed: str) -> dict[str, str]:
    """The words that may have been meant by a real one, each with its kind of mistake. Later kinds are likelier."""
    import lemminflect  # only English needs it, and it reads its tables at first use

    found = {word: "slip" for word in dictionary().near(typed, 1, common=True) if word.islower() and len(typed) > 1}
    if name := _CLASS_OF.get(typed):
        found |= dict.fromkeys(_CLASSES[name].split(), f"wrong {name}")
    lemmas = lemminflect.getAllLemmas(typed)
    inflections = (lemminflect.getAllInflections(x, tag) for tag, own in lemmas.items() for x in own)
    found |= {x: "form" for own in inflections for forms in own.values() for x in forms if dictionary().size(x) < _RARE}
    found |= {word: "agreement" for word, mistake in found.items() if mistake != "slip" and _is_number(typed, word)}
    found |= {"a": {"an": "a or an"}, "an": {"a": "a or an"}}.get(typed, {})
    if "NOUN" in lemmas and typed.endswith("s") and typed not in lemmas["NOUN"]:
        found |= dict.fromkeys([f"{typed}'", f"{lemmas['NOUN'][0]}'s"], "apostrophe")
    elif typed.endswith("'s") and dictionary().size(plural := typed.replace("'", "")) < _RARE:
        found[plural] = "apostrophe"
    found |= dict.fromkeys([*_OTHERS.get(typed, ()), *filter(None, [_APART.get(typed)])], "confused")
    found |= {word: "contraction" for word in _OTHERS.get(typed, ()) if "'" in word}
    regional = dictionary().regional if typed in dictionary().regional else ()
    return {word: mistake for word, mistake in found.items() if word != typed and word not in regional}


def _is_number(first: str, second: str) -> bool:
    """Whether one is the other's singular or plural."""
    return any(y in (x + "s", x + "es", _AGREEING.get(x)) for x, y in ((first, second), (second, first)))
