"""Starting the server, and stopping it."""

import contextvars
import signal
import socket
from collections.abc import Sequence
from typing import Any

import uvicorn

import permlm
from permlm.errors import SettingsError
from permlm.messages import arg, say
from permlm.server.app import build_app
from permlm.server.guard import Access, is_loopback
from permlm.server.openmp import end_own_team
from permlm.settings import check_number


def serve(names: Sequence[str], options: dict[str, Any], host: str, port: int, origins: list[str], key: str) -> None:
    """`options` are those of `permlm.load`. After SIGTERM, it returns once all requests in hand are answered."""
    access = Access(host, origins, key)
    # The port is taken first, since loading is slow. A client that comes meanwhile waits.
    with listen(host, port) as listener:
        server = server_of({name: permlm.load(name, **options) for name in dict.fromkeys(names)}, access)
        end_own_team()  # which did the loading
        signal.signal(signal.SIGTERM, server.handle_exit)  # uvicorn raises it again when done, which would kill us
        print(f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}", flush=True)
        say(f"Serving {', '.join(names)} at that address. Ctrl+C stops it")
        if not is_loopback(host):
            say("HTTP is not encrypted. Outside a network that you trust, put a proxy with TLS in front")
        contextvars.Context().run(server.run, [listener])  # in a new context, errors name fields and not flags


def listen(host: str, port: int) -> socket.socket:
    check_number("port", port, 0, 65535)
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise SettingsError(
            f"cannot listen on {host}, port {port}: {error.strerror}; give another {arg('port')} or {arg('host')}"
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or a reply's body waits 40 ms behind its headers
    return listener


def server_of(models: dict[str, "permlm.LanguageModel"], access: Access) -> uvicorn.Server:
    # There is no access log, because an address can hold a user's text.
    config = uvicorn.Config(build_app(models, access), access_log=False, log_level="error", ws="none")
    return uvicorn.Server(config)
