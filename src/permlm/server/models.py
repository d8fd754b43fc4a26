"""The models that were started, and how a job for one of them is sized and sent to the scheduler."""

import json
import re
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import regex

import permlm
from permlm.messages import excerpt, listing
from permlm.server.limits import check_size, n_characters
from permlm.server.replies import Refusal
from permlm.server.scheduler import Answer, Request, Scheduler

# Rough costs, as multiples of reading a character once. They only choose a request's lane.
_A_TEXT, _A_NEW_TOKEN, CORRECTING, _PSEUDO, _AN_OPEN_GAP = 10, 20, 20, 20, 50
_OPEN_GAP = re.compile(r"<mask:")


@dataclass(frozen=True)
class Served:
    name: str
    lm: "permlm.LanguageModel"
    scheduler: Scheduler

    @cached_property
    def languages(self) -> list[str]:
        """Of the two that permlm proofreads, by the share of Chinese in a sample of the vocabulary."""
        tokenizer = self.lm.tokenizer
        sample = range(0, tokenizer.vocab_size, tokenizer.vocab_size // 500 + 1)
        share = sum(has_chinese(tokenizer.decode([token])) for token in sample) / len(sample)
        return ["en"] * (share < 0.5) + ["zh"] * (share > 0.05)

    def describe(self) -> dict[str, Any]:
        config = self.lm.config
        shape = {"layers": config.n_layers, "heads": config.n_heads, "width": config.width}
        return {"name": self.name, "languages": self.languages} | self.lm.info | shape

    async def ask(self, job: str, texts: list[Any], **options: Any) -> Answer:
        """Call the method `job` of the model, in a batch with whoever else waits for the same."""
        context = options.get("context", "")
        # Text in these options is read again with each text.
        shared = n_characters([options.get(x) for x in ("suffix", "candidates")]) + len(context) * isinstance(
            context, str
        )
        size = n_characters(texts) + len(texts) * shared + n_characters(context) * isinstance(context, list)
        n_new = options.get("max_tokens", 32) if job == "generate" else 0
        check_size(
            len(texts), size, is_search=job == "fill" or n_new > 1 or options.get("method") in ("pseudo", "random")
        )
        work = size * _passes(job, texts, options) + len(texts) * (_A_TEXT + _A_NEW_TOKEN * n_new)
        kind = (self.name, job, json.dumps(options, sort_keys=True)) if isinstance(context, str) else None
        return await self.scheduler.ask(
            Request(lambda batch: getattr(self.lm, job)(batch, **options), texts, work, kind)
        )

    async def alone(self, call: Callable[[], Any], work: float, is_begun: bool = False) -> tuple[Any, list[str]]:
        """The result and the notices of a call that shares no batch."""
        [result], notices = await self.scheduler.ask(Request(lambda _: [call()], [None], work, is_begun=is_begun))
        return result, notices

    async def steps(self, start: Callable[[], Iterator[Any]], first_work: float, work: float) -> AsyncIterator[Any]:
        """Each item of an iterator and last its `StopIteration`, with notices. Others get their turn between steps."""
        items, _ = await self.alone(start, first_work)

        def step() -> Any:
            try:
                return next(items)
            except StopIteration as end:
                return end

        yield (last := await self.alone(step, first_work, is_begun=True))
        while not isinstance(last[0], StopIteration):
            yield (last := await self.alone(step, work, is_begun=True))


def _passes(job: str, texts: list[Any], options: dict[str, Any]) -> float:
    """About how often each text is read."""
    if job == "fill":
        marks = (len(_OPEN_GAP.findall(text)) + text.count(options.get("gap_mark") or "\0") for text in texts)
        width = max(16, options.get("beam", 0), 2 * options.get("top", 0), 4 * options.get("samples", 0))
        return (2 + _AN_OPEN_GAP * max(marks, default=0)) * width / 16
    if job == "score":
        return {"pseudo": _PSEUDO, "random": options.get("orders", 4)}.get(options.get("method", ""), 1)
    return CORRECTING if job == "correct" else 1


def has_chinese(text: str) -> bool:
    return bool(regex.search(r"\p{Han}", text))


def language_of(text: str) -> str:
    """Chinese, if it has more Chinese characters than words in Latin letters."""
    return "zh" if len(regex.findall(r"\p{Han}", text)) > len(regex.findall(r"\p{Latin}+", text)) else "en"


class Models:
    def __init__(self, models: dict[str, "permlm.LanguageModel"]) -> None:
        self.scheduler = Scheduler()
        self.all = {name: Served(name, lm, self.scheduler) for name, lm in models.items()}

    def able(self, job: str) -> list[Served]:
        return [served for served in self.all.values() if job in served.lm.info["jobs"]]

    def find(self, name: str | None, job: str) -> Served:
        """A name is only ever looked up here, so a request cannot make the server open a path or download a model."""
        if name is None:
            return next(iter(self.able(job) or self.all.values()))  # one that cannot do the job says why itself
        if name not in self.all:
            message = f"the model {excerpt(name)} was not started; this server has {listing(list(self.all))}"
            raise Refusal(404, message, "model", "model_not_found")
        return self.all[name]
