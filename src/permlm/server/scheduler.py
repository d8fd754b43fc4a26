"""Who uses the models next.

A request joins one of three lanes, by how much work it is, and each lane has its own thread. So a short request never
waits for a long one. A lane takes its oldest request, and with it those that can share its batch.
"""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from threading import Event
from typing import Any, NamedTuple

import permlm
from permlm.messages import collected_notices
from permlm.server.openmp import end_own_team
from permlm.server.replies import Refusal

# A lane waits for a batch to fill: for this share of the last batch's time, and at most this long.
_LINGER_SHARE, _LINGER_SECONDS = 0.2, 0.02


class Answer(NamedTuple):
    results: Sequence[Any]  # one for each item
    notices: list[str]


@dataclass(eq=False)
class Request:
    call: Callable[[list[Any]], Sequence[Any]]  # gives one result for each item
    items: list[Any]
    work: float  # about as much as reading this many characters once
    kind: Hashable = None  # requests of one kind have the same `call`, and can share a batch
    is_begun: bool = False  # a later step of a stream is never refused
    answer: asyncio.Future[Answer] = field(default_factory=asyncio.Future)


class _Lane:
    def __init__(self, most_work: float, batch_work: int, most_waiting: int) -> None:
        self.most_work, self.batch_work, self.most_waiting = most_work, batch_work, most_waiting
        self.waiting: list[Request] = []
        self._arrival = asyncio.Event()

    async def ask(self, request: Request) -> Answer:
        if len(self.waiting) >= self.most_waiting and not request.is_begun:
            raise Refusal(503, "too many requests are waiting; try again shortly", code="overloaded")
        self.waiting.append(request)
        self._arrival.set()
        try:
            return await request.answer
        finally:
            with suppress(ValueError):
                self.waiting.remove(request)

    async def serve(self) -> None:
        with ThreadPoolExecutor(1) as thread:
            while True:
                if not self.waiting:
                    thread.submit(end_own_team)
                await self._until_waiting(1)
                start = time.monotonic()
                n_answered = await self._run(self._next_batch(), thread)
                # Clients that were just answered often ask again at once, and one large batch beats two small ones.
                with suppress(TimeoutError):
                    async with asyncio.timeout(min(_LINGER_SECONDS, _LINGER_SHARE * (time.monotonic() - start))):
                        await self._until_waiting(n_answered + len(self.waiting))

    async def _until_waiting(self, count: int) -> None:
        while len(self.waiting) < count:
            self._arrival.clear()
            await self._arrival.wait()

    def _next_batch(self) -> list[Request]:
        first, *others = self.waiting
        batch, work, self.waiting = [first], first.work, []
        for request in others:
            if first.kind is not None and request.kind == first.kind and work + request.work <= self.batch_work:
                batch.append(request)
                work += request.work
            else:
                self.waiting.append(request)
        return batch

    async def _run(self, batch: list[Request], thread: ThreadPoolExecutor) -> int:
        """Gives the number of requests that it answered."""
        if not (batch := [request for request in batch if not request.answer.done()]):
            return 0
        stop, items = Event(), [item for request in batch for item in request.items]
        # An answer is cancelled when its client leaves. The work stops when all of them have.
        asyncio.gather(*(x.answer for x in batch), return_exceptions=True).add_done_callback(lambda _: stop.set())
        try:
            outcome = await asyncio.get_running_loop().run_in_executor(thread, _outcome, batch[0].call, items, stop)
        finally:
            stop.set()  # for when the server is forced to quit
        if len(batch) > 1 and (isinstance(outcome, Exception) or outcome.notices):
            # An error or a notice is about one client's text, and may quote it. Only running each alone tells whose.
            return sum([await self._run([request], thread) for request in batch])
        first = 0
        for request in batch:
            own = slice(first, first := first + len(request.items))
            if request.answer.done():
                continue
            if isinstance(outcome, Exception):
                request.answer.set_exception(outcome)
            else:
                request.answer.set_result(Answer(outcome.results[own], outcome.notices))
        return len(batch)


def _outcome(call: Callable[[list[Any]], Sequence[Any]], items: list[Any], stop: Event) -> Answer | Exception:
    try:
        with permlm.cancel_on(stop), collected_notices() as notices:
            return Answer(call(items), notices)
    except Exception as error:
        return error


class Scheduler:
    def __init__(self) -> None:
        self.lanes = [_Lane(1_000, 16_000, 256), _Lane(30_000, 60_000, 64), _Lane(math.inf, 0, 16)]

    async def ask(self, request: Request) -> Answer:
        return await next(lane for lane in self.lanes if request.work <= lane.most_work).ask(request)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(lane.serve()) for lane in self.lanes]
            yield
            for task in tasks:
                task.cancel()
