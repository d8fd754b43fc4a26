"""Replies as JSON, and refusals in the format of the protocol that was spoken."""

import json
from typing import Any

from pydantic_core import to_json
from starlette.responses import PlainTextResponse, Response

from permlm.errors import PermlmError
from permlm.messages import printable

_TYPES = {401: "authentication_error", 403: "permission_error", 500: "server_error", 503: "server_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


class Refusal(Exception):
    def __init__(self, status: int, message: str, field: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.field, self.code = status, field, code

    @classmethod
    def of(cls, error: "Refusal | PermlmError") -> "Refusal":
        return error if isinstance(error, Refusal) else cls(400, str(error))

    def as_json(self) -> dict[str, Any]:
        """As OpenAI has it. Our own API uses the same format."""
        kind = _TYPES.get(self.status, "invalid_request_error")
        field = self.field and printable(self.field)
        return {"error": {"message": printable(str(self)), "type": kind, "param": field, "code": self.code}}

    def reply(self, path: str) -> Response:
        if path.startswith("/v2/"):
            return PlainTextResponse(f"Error: {printable(str(self))}", self.status, _HEADERS.get(self.status))
        return Response(json.dumps(self.as_json()), self.status, _HEADERS.get(self.status), "application/json")


def encoded(value: Any) -> bytes:
    """JSON, with dataclasses as objects."""
    return to_json(value, inf_nan_mode="null")


def reply(value: Any) -> Response:
    return Response(encoded(value), media_type="application/json")
