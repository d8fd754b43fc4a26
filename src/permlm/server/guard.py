"""What every request passes first: who may ask, how large a body may be, and whether the client is still there."""

import asyncio
import hmac
import ipaddress
import logging
import re
import traceback
from collections.abc import Sequence
from contextlib import suppress

from starlette.datastructures import Headers, MutableHeaders, QueryParams
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from permlm.errors import SettingsError
from permlm.messages import arg, say
from permlm.server.limits import MAX_BODY_BYTES
from permlm.server.replies import Refusal

_BODY_SECONDS = 30
_ADD_ON = r"(chrome|moz|safari-web)-extension://[\w-]+"  # the origin of a browser's add-on, which no web page can have
_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://([\w.-]+|\[[0-9a-f:]+\])(:\d+)?")
_WORK = ("/api/", "/v1/", "/v2/check")  # the other paths hold nothing of a user's, and need no key
_POLICY = "default-src 'none'; script-src 'self'{0}; style-src 'self'{0}; img-src 'self' data:; connect-src 'self'; "
_POLICY += "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
_HEADERS = {"x-content-type-options": "nosniff", "referrer-policy": "no-referrer", "cache-control": "no-store"}


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    return host == "localhost"


def _host_of(origin: str) -> str:
    return found[1] if (found := _ORIGIN.fullmatch(origin)) else ""


class Access:
    """Who may use the server."""

    def __init__(self, host: str = "127.0.0.1", origins: Sequence[str] = (), key: str = "") -> None:
        self.is_local, self.key = is_loopback(host), key.strip()
        self.origins = [origin.lower().rstrip("/") for origin in origins]
        SettingsError.require(
            self.is_local or self.key,
            f"{arg('host', host)} lets other machines connect, so it needs a key: set the variable PERMLM_API_KEY",
        )
        for origin in self.origins:
            SettingsError.require(
                _host_of(origin), f"{arg('allow_origin', origin)} must name one site, such as https://example.org"
            )

    def check_sender(self, path: str, headers: Headers) -> None:
        """Any web page can make its visitor's browser send requests to loopback. These headers give it away."""
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        name = _host_of(f"http://{host}")
        # A page can point its own name at this machine, and its requests then come from "its own" origin.
        if self.is_local and not (is_loopback(name) or name in map(_host_of, self.origins)):
            raise Refusal(403, "this server answers only to localhost, and to the sites that it was told to allow")
        if origin is None:  # as for an image's address
            is_foreign = path.startswith(_WORK) and headers.get("sec-fetch-site") in ("cross-site", "same-site")
        else:
            is_foreign = not (
                origin in (f"http://{host}", f"https://{host}", *self.origins) or re.fullmatch(_ADD_ON, origin)
            )
        if is_foreign:
            raise Refusal(403, "pages of other sites may not use this server, unless it was told to allow their origin")

    def check_key(self, scope: Scope, headers: Headers, body: bytes) -> None:
        if not (self.key and scope["path"].startswith(_WORK)) or scope["method"] == "OPTIONS":
            return
        scheme, _, given = headers.get("authorization", "").partition(" ")
        keys = [given.strip().encode("latin-1")] * (scheme.lower() == "bearer")
        if scope["path"].startswith("/v2/"):  # LanguageTool's clients send it as a field
            keys += [key.encode() for key in QueryParams(scope["query_string"] + b"&" + body).getlist("apiKey")[:1]]
        if not any(hmac.compare_digest(key, self.key.encode()) for key in keys):
            raise Refusal(401, "this server needs its API key, as a bearer token", code="invalid_api_key")


class Guard:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self.app, self.access = app, access
        self.shared = CORSMiddleware(self._answer, access.origins, ["GET", "POST"], ["*"], allow_origin_regex=_ADD_ON)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                inline = " 'unsafe-inline'" * (scope["path"] == "/docs")  # Swagger UI does not start without it
                MutableHeaders(scope=message).update(_HEADERS | {"content-security-policy": _POLICY.format(inline)})
            await send(message)

        try:
            self.access.check_sender(scope["path"], Headers(scope=scope))
        except Refusal as refusal:
            return await refusal.reply(scope["path"])(scope, receive, send_with_headers)
        await self.shared(scope, receive, send_with_headers)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            body = await _read_body(headers := Headers(scope=scope), receive)
            self.access.check_key(scope, headers, body or b"")
        except Refusal as refusal:
            return await refusal.reply(scope["path"])(scope, receive, send)
        if body is None:
            return
        replayed = asyncio.Queue[Message]()
        replayed.put_nowait({"type": "http.request", "body": body})
        # With the body read, the only message that can still come is that the client has left.
        work, leaving = asyncio.ensure_future(self.app(scope, replayed.get, send)), asyncio.ensure_future(receive())
        try:
            await asyncio.wait([work, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            work.cancel()
            leaving.cancel()
        if work.done() and not work.cancelled() and (error := work.exception()):
            # Its message may quote a user's text, so only its type and its place are logged.
            say("".join(traceback.format_tb(error.__traceback__)) + type(error).__name__, logging.ERROR)


async def _read_body(headers: Headers, receive: Receive) -> bytes | None:
    """None if the client leaves first."""
    body, promised = bytearray(), int(headers.get("content-length", 0))
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            while max(promised, len(body)) <= MAX_BODY_BYTES:
                if (message := await receive())["type"] == "http.disconnect":
                    return None
                body += message.get("body", b"")
                if not message.get("more_body") and len(body) <= MAX_BODY_BYTES:
                    return bytes(body)
    except TimeoutError:
        raise Refusal(408, f"the body did not arrive within {_BODY_SECONDS} seconds") from None
    raise Refusal(413, f"the body is larger than the limit of {MAX_BODY_BYTES:,} bytes")
