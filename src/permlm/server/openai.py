"""OpenAI's completions and embeddings, as the `openai` package speaks them."""

import base64
import time
import uuid
from collections.abc import AsyncIterator, Iterator
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Response
from fastapi.responses import StreamingResponse
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from permlm.errors import PermlmError
from permlm.server.limits import MAX_TEXTS, Body, NewTokens, check_size, n_characters
from permlm.server.models import Models, Served
from permlm.server.replies import Refusal, encoded, reply


def _strings(value: Any) -> Any:
    if isinstance(value, list) and any(isinstance(entry, int | list) for entry in value):
        raise ValueError("send text, since token ids may be those of another tokenizer")
    return [value] if isinstance(value, str) else value


def _only(default: object) -> AfterValidator:
    """For a parameter that permlm lacks. Many clients always send its default, which asks for nothing."""

    def check(value: Any) -> Any:
        if value not in (None, default):
            raise ValueError(f"this server supports only {default}")
        return value

    return AfterValidator(check)


Strings = Annotated[list[str], BeforeValidator(_strings), Field(min_length=1, max_length=MAX_TEXTS)]
Stop = Annotated[str, Field(min_length=1, max_length=200)]


class StreamOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    include_usage: bool = False


class CompletionRequest(Body):
    prompt: Strings = Field(examples=["The cat drinks"])
    max_tokens: NewTokens | None = None
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    n: int | None = Field(None, ge=1, le=16)
    suffix: str | None = None
    echo: bool | None = None
    logprobs: int | None = Field(None, ge=0, le=20)
    stop: Annotated[list[Stop], BeforeValidator(_strings), Field(max_length=16)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    user: str | None = None
    best_of: Annotated[int | None, _only(1)] = None
    frequency_penalty: Annotated[float | None, _only(0)] = None
    presence_penalty: Annotated[float | None, _only(0)] = None
    logit_bias: Annotated[dict[str, float] | None, _only({})] = None


class EmbeddingRequest(Body):
    input: Strings = Field(examples=["The cat drinks milk."])
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None
    user: str | None = None


class _Completion:
    """One request's choices. Each comes in parts, and its last part has the `finish_reason`."""

    def __init__(self, served: Served, body: CompletionRequest) -> None:
        if body.suffix and body.logprobs is not None:
            raise Refusal(400, "`logprobs` does not go with `suffix`", "logprobs")
        self.served, self.body, self.n, self.n_written, self.notices = served, body, body.n or 1, 0, list[str]()
        self.max_tokens = 16 if body.max_tokens is None else body.max_tokens
        check_size(len(body.prompt) * self.n, n_characters(body.prompt) * self.n, is_search=self.max_tokens > 1)
        self.head = {"id": f"cmpl-{uuid.uuid4().hex}", "object": "text_completion", "created": int(time.time())}
        self.head["model"] = served.name

    def _options(self, turn: int) -> dict[str, Any]:
        body = self.body
        options = {"max_tokens": self.max_tokens, "temperature": 1 if body.temperature is None else body.temperature}
        return options | {"top_p": body.top_p, "seed": None if body.seed is None else body.seed + turn}

    async def parts(self) -> AsyncIterator[dict[str, Any]]:
        body = self.body
        # Writing step by step is slower than in a batch. It pays where the client reads along, or `stop` may end it.
        in_steps = (body.stream or body.stop) and not body.suffix and self.max_tokens > 1
        for turn in range(self.n):
            texts, reasons = [], []
            whole = [] if in_steps else await self._whole(turn)
            for number, prompt in enumerate(body.prompt):
                text, sent, echo, reason = "", 0, prompt if body.echo else "", None
                async for piece, n_tokens in self._steps(prompt, turn) if in_steps else _once(whole[number]):
                    text, n_safe, is_stopped = _until_stop(text + piece, body.stop or [])
                    if is_stopped or n_tokens is not None:
                        self.n_written += n_tokens or len(self.served.lm.tokenizer.encode(text))
                        reason, n_safe = "stop" if is_stopped or n_tokens != self.max_tokens else "length", len(text)
                    if new := echo + text[sent:n_safe]:
                        yield _choice(number * self.n + turn, new)
                        sent, echo = n_safe, ""
                    if reason:
                        break
                texts.append(text)
                reasons.append(reason)
            for number, ending in enumerate(zip(reasons, await self._logprobs(texts), strict=True)):
                yield _choice(number * self.n + turn, "", *ending)

    async def _whole(self, turn: int) -> list[tuple[str, int]]:
        """Each prompt's text, and its number of tokens."""
        prompts, suffix = self.body.prompt, self.body.suffix or ""
        if not self.max_tokens:
            return [("", 0)] * len(prompts)
        found, notices = await self.served.ask("generate", prompts, full=True, suffix=suffix, **self._options(turn))
        self.notices += notices
        return [(x.text[len(x.prompt) : len(x.text) - len(suffix)], x.n_tokens) for x in found]

    async def _steps(self, prompt: str, turn: int) -> AsyncIterator[tuple[str, int | None]]:
        """The pieces of one text. The number of its tokens comes last."""

        def start() -> Iterator[str]:
            return self.served.lm.stream(prompt, **self._options(turn))

        async for piece, notices in self.served.steps(start, len(prompt), 1):
            self.notices += notices
            yield ("", piece.value) if isinstance(piece, StopIteration) else (piece, None)

    async def _logprobs(self, texts: list[str]) -> list[dict[str, list[Any]] | None]:
        body, prompts = self.body, self.body.prompt
        if body.logprobs is None:
            return [None] * len(texts)
        how = {"per_token": True, "top": body.logprobs, "end": False}
        echoed = (await self.served.ask("score", prompts, **how)).results if body.echo else []
        written = (await self.served.ask("score", texts, context=prompts, **how)).results if any(texts) else []
        found: list[dict[str, list[Any]] | None] = []
        for number, prompt in enumerate(prompts):
            rows = [*_tokens(echoed[number], 0)] if echoed else []
            rows += _tokens(written[number], len(prompt)) if written else []
            names = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
            found.append({name: [row[column] for row in rows] for column, name in enumerate(names)})
        return found

    def ending(self) -> dict[str, Any]:
        n_read = _n_tokens(self.served, self.body.prompt)
        usage = {"prompt_tokens": n_read, "completion_tokens": self.n_written, "total_tokens": n_read + self.n_written}
        return {"usage": usage} | _noticed(self.notices)

    async def whole(self) -> Response:
        choices: dict[int, dict[str, Any]] = {}
        async for part in self.parts():
            choices[part["index"]] = part | {"text": choices.get(part["index"], {}).get("text", "") + part["text"]}
        return reply(self.head | {"choices": [choices[index] for index in sorted(choices)]} | self.ending())

    async def streamed(self) -> Response:
        parts = self.parts()
        first = await anext(parts)  # until the first part is sent, a refusal can still have its own status

        async def events() -> AsyncIterator[bytes]:
            yield _event(self.head | {"choices": [first]})
            try:
                async for part in parts:
                    yield _event(
                        self.head | {"choices": [part]} | _noticed(self.notices if part["finish_reason"] else [])
                    )
                if self.body.stream_options and self.body.stream_options.include_usage:
                    yield _event(self.head | {"choices": []} | self.ending())
            except (Refusal, PermlmError) as error:
                yield _event(Refusal.of(error).as_json())
            yield b"data: [DONE]\n\n"

        return StreamingResponse(events(), media_type="text/event-stream")


async def _once(item: Any) -> AsyncIterator[Any]:
    yield item


def _until_stop(text: str, stops: list[str]) -> tuple[str, int, bool]:
    """The text before the first stop; how much of it cannot be the start of a stop; and whether there was one."""
    if starts := [at for stop in stops if (at := text.find(stop)) >= 0]:
        return text[: min(starts)], min(starts), True
    begun = [n for stop in stops for n in range(1, len(stop)) if text.endswith(stop[:n])]
    return text, len(text) - max(begun, default=0), False


def _choice(index: int, text: str, finish_reason: str | None = None, logprobs: Any = None) -> dict[str, Any]:
    return {"index": index, "text": text, "finish_reason": finish_reason, "logprobs": logprobs}


def _tokens(score: Any, offset: int) -> Iterator[tuple[str, float, dict[str, float], int]]:
    """Each token is spelled as it was typed, with the space before it, so that the tokens join to give the text."""
    start = 0
    for number, token in enumerate(score.tokens, 1):
        end = len(score.text) if number == len(score.tokens) else max(start, token.end)
        others = [x for rank, x in enumerate(getattr(token, "best", []), 1) if rank != token.rank]
        likeliest = {guess.text: guess.log_prob for guess in reversed(others)} | {score.text[start:end]: token.log_prob}
        yield (
            score.text[start:end],
            token.log_prob,
            dict(sorted(likeliest.items(), key=lambda x: -x[1])),
            offset + start,
        )
        start = end


def _event(value: Any) -> bytes:
    return b"data: " + encoded(value) + b"\n\n"


def _noticed(notices: list[str]) -> dict[str, Any]:
    """The protocol has no place for these, and its clients pass over a field that they do not know."""
    return {"notices": list(dict.fromkeys(notices))} if notices else {}


def _n_tokens(served: Served, texts: list[str]) -> int:
    return sum(len(served.lm.tokenizer.encode(text)) for text in texts)


def routes(models: Models) -> APIRouter:
    router, started = APIRouter(prefix="/v1", tags=["OpenAI"]), int(time.time())

    def card(name: str) -> dict[str, Any]:
        return {"id": name, "object": "model", "created": started, "owned_by": "permlm"}

    @router.get("/models")
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": list(map(card, models.all))}

    @router.get("/models/{name:path}")
    async def retrieve_model(name: str) -> dict[str, Any]:
        return card(models.find(name, "embed").name)

    @router.post("/completions")
    async def completions(body: CompletionRequest) -> Response:
        """Write on from a prompt. `suffix` fills the gap before it, and `echo` with `logprobs` scores the prompt."""
        completion = _Completion(models.find(body.model, "generate"), body)
        return await (completion.streamed() if body.stream else completion.whole())

    @router.post("/embeddings")
    async def embeddings(body: EmbeddingRequest) -> Response:
        """One vector for each text."""
        served = models.find(body.model, "embed")
        vectors, notices = await served.ask("embed", body.input)
        if body.dimensions not in (None, width := len(vectors[0])):
            raise Refusal(400, f"`dimensions`: this model's vectors have {width}", "dimensions")
        is_packed, n_read = body.encoding_format == "base64", _n_tokens(served, body.input)
        spelled = (base64.b64encode(x.astype("<f4")).decode() if is_packed else x.tolist() for x in vectors)
        data = [{"object": "embedding", "index": index, "embedding": x} for index, x in enumerate(spelled)]
        usage = {"prompt_tokens": n_read, "total_tokens": n_read}
        return reply({"object": "list", "data": data, "model": served.name, "usage": usage} | _noticed(notices))

    return router
