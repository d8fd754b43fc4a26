"""The application: the page, the three protocols' routes, and how an error becomes a refusal."""

import mimetypes
from pathlib import Path

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

import permlm
from permlm.errors import PermlmError
from permlm.messages import excerpt
from permlm.server import languagetool, native, openai
from permlm.server.guard import Access, Guard
from permlm.server.models import Models
from permlm.server.replies import Refusal

_PAGE = Path(permlm.__file__).with_name("page")


def build_app(loaded: dict[str, "permlm.LanguageModel"], access: Access) -> ASGIApp:
    models = Models(loaded)
    app = FastAPIOffline(
        title="permlm",
        version=permlm.__version__,
        redoc_url=None,
        lifespan=lambda _: models.scheduler.running(),
        responses={
            "4XX": {"description": "Refused. The message says why."},
            503: {"description": "The queue is full."},
        },
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},  # it can hold text
        exception_handlers=dict.fromkeys(
            (Refusal, PermlmError, RequestValidationError, HTTPException, Exception), _refuse
        ),
    )
    for protocol in (native, openai, languagetool):
        app.include_router(protocol.routes(models))

    @app.get("/health", tags=["permlm"])
    async def health() -> dict[str, str]:
        """Answers once the models are loaded."""
        return {"status": "ok"}

    @app.get("/", include_in_schema=False)
    async def page() -> Response:
        return FileResponse(_PAGE / "index.html")

    mimetypes.add_type("text/javascript", ".js")  # on Windows the registry may say otherwise
    app.mount("/page", StaticFiles(directory=_PAGE))
    return Guard(app, access)


async def _refuse(request: Request, error: Exception) -> Response:
    match error:
        case Refusal() | PermlmError():
            refusal = Refusal.of(error)
        case RequestValidationError():
            refusal = _invalid(error)
        case HTTPException():
            refusal = Refusal(error.status_code, f"{error.detail}; /docs lists what this server answers")
        case _:
            refusal = Refusal(500, f"permlm failed with {type(error).__name__}; the server's log says where")
    return refusal.reply(request.scope["path"])


def _invalid(error: RequestValidationError) -> Refusal:
    problems = error.errors()
    # A field that takes several types has a problem for each. One that is not about the type says the most.
    first = next((x for x in problems if not x["type"].endswith("_type")), problems[0])
    if first["type"] == "json_invalid":
        return Refusal(400, f"the body is not valid JSON: {first['ctx']['error']}, at character {first['loc'][1]}")
    if len(first["loc"]) < 2:
        return Refusal(400, "the body must be a JSON object, sent with Content-Type: application/json")
    field, problem = str(first["loc"][1])[:60], first["msg"].removeprefix("Value error, ")
    if first["type"] == "extra_forbidden":
        return Refusal(400, f"the field {excerpt(field)} is not supported", field, "unknown_parameter")
    return Refusal(400, f"`{field}`: {problem}", field)
