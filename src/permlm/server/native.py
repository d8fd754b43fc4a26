"""Our own API. Each route calls the method of its name, and gives the fields that the command prints with --json."""

import inspect
from collections.abc import AsyncIterator, Callable
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field

import permlm
from permlm.errors import PermlmError
from permlm.server.limits import MAX_TEXTS, Body, NewTokens, Terms, Texts, check_size
from permlm.server.models import CORRECTING, Models
from permlm.server.replies import Refusal, encoded, reply
from permlm.settings import DocumentLayout

_EXPLAINED_CHARACTERS = 2000
_PARAGRAPH_CHARACTERS = 1000  # as a rough size of a step's work


class TextsBody(Body):
    texts: Texts = Field(examples=[["The cat drinks milk."]])


class Score(TextsBody):
    method: Literal["forward", "backward", "random", "pseudo"] | None = None
    context: str | Texts | None = None
    orders: int | None = Field(None, le=32)
    seed: int | None = None
    per_token: bool | None = None
    per_word: bool | None = None
    word_boundaries: bool | None = None
    end: bool | None = None
    top: int | None = Field(None, le=20)


class Fill(Body):
    texts: Texts = Field(examples=[["The cat drinks <mask>."]])
    top: int | None = Field(None, le=100)
    beam: int | None = Field(None, le=256)
    rank: Literal["total", "mean", "text", "posterior"] | None = None
    order: Literal["left", "right", "random", "confident"] | None = None
    candidates: Annotated[list[str | list[str]], Field(max_length=256)] | None = None
    samples: int | None = Field(None, le=100)
    seed: int | None = None
    temperature: float | None = None
    require: Terms | None = None
    ban: Terms | None = None
    gap_mark: str | None = None


class Correcting(Body):
    caution: float | None = None
    protect: Terms | None = None
    layout: DocumentLayout | None = None


class Correct(Correcting, TextsBody):
    pass


class CorrectStream(Correcting):
    text: str


class Generate(TextsBody):
    max_tokens: NewTokens | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    chat: bool | None = None
    system: str | None = None
    suffix: str | None = None
    reencode_every: int | None = None


class Embed(TextsBody):
    pooling: Literal["mean", "cls"] | None = None
    prompt_name: str | None = None


class Predict(Body):
    texts: list[str | list[str] | dict[str, str | list[str]]] = Field(max_length=MAX_TEXTS)


class Explain(Body):
    text: str = Field(max_length=_EXPLAINED_CHARACTERS, examples=["New York is a city"])
    order: Annotated[list[int], Field(max_length=_EXPLAINED_CHARACTERS)] | None = None
    cut: int | None = None
    seed: int | None = None
    layer: int | None = None
    head: int | None = None
    top: int | None = None
    second_segment: int | None = None


class Results(BaseModel):
    results: list[Any] = Field(description="One for each text, in their order.")
    notices: list[str] = Field([], description="What was guessed, skipped or cut. Left out if there is nothing.")


def _score_row(score: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(score).items() if value is not None or name == "perplexity"}


# Each job's body, the options that it always gets, and how a result becomes JSON.
JOBS: dict[str, tuple[type[Body], dict[str, Any], Callable[[Any], Any]]] = {
    "score": (Score, {}, _score_row),
    "fill": (Fill, {}, list),
    "correct": (Correct, {}, vars),
    "generate": (Generate, {"full": True}, vars),
    "embed": (Embed, {}, lambda vector: vector.tolist()),
    "predict": (Predict, {}, dict),
}


def routes(models: Models) -> APIRouter:
    router = APIRouter(prefix="/api", tags=["permlm"])

    def add(job: str, schema: Any, fixed: dict[str, Any], as_json: Callable[[Any], Any]) -> None:
        @router.post(f"/{job}", name=job, description=_help(getattr(permlm.LanguageModel, job)), response_model=Results)
        async def answer(body: schema) -> Response:
            results, notices = await models.find(body.model, job).ask(job, body.texts, **body.options(), **fixed)
            return _results(list(map(as_json, results)), notices)

    for job, how in JOBS.items():
        add(job, *how)

    @router.post("/correct/stream", response_class=StreamingResponse)
    async def correct_stream(body: CorrectStream) -> Response:
        """Proofread one text. Each line of the reply is a JSON object, whose `results` has one paragraph's findings."""
        check_size(1, len(body.text), is_search=False)
        served, work = models.find(body.model, "correct"), CORRECTING * min(len(body.text), _PARAGRAPH_CHARACTERS)
        steps = served.steps(lambda: served.lm.correct_stream(body.text, **body.options()), len(body.text) + work, work)

        def line(found: Any, notices: list[str]) -> bytes:
            return encoded({"results": [] if isinstance(found, StopIteration) else [found], "notices": notices}) + b"\n"

        async def lines(first: bytes) -> AsyncIterator[bytes]:
            yield first
            try:
                async for step in steps:
                    yield line(*step)
            except (Refusal, PermlmError) as error:
                yield encoded(Refusal.of(error).as_json()) + b"\n"

        # The first step comes before the status, so that a bad request is refused as any other is.
        return StreamingResponse(lines(line(*await anext(steps))), media_type="application/x-ndjson")

    @router.post("/explain", response_model=Results)
    async def explain(body: Explain) -> Response:
        """An order's factors and masks, with the model's predictions and the attention of one head."""
        served = models.find(body.model, "score")
        found = await served.alone(
            lambda: list(permlm.explain(body.text, served.lm, **body.options()).as_json()), len(body.text)
        )
        return _results(*found)

    @router.get("/models")
    async def list_models() -> dict[str, Any]:
        """The models that were started, and what each can do."""
        return {"results": [served.describe() for served in models.all.values()]}

    return router


def _results(results: list[Any], notices: list[str]) -> Response:
    return reply({"results": results} | ({"notices": notices} if notices else {}))


def _help(method: Callable[..., Any]) -> str:
    """The method's own words on its arguments."""
    summary, arguments = (inspect.getdoc(method) or "").split("\n\nExample:")[0].split("\n\nArgs:\n")
    return f"{summary}\n\nThe fields are the arguments of `LanguageModel.{method.__name__}`:\n\n{arguments}"
