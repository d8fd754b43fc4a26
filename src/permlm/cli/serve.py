"""The command that serves models over HTTP."""

import os
from typing import Annotated

from cyclopts import Parameter

from permlm.cli.common import Flags, given
from permlm.settings import LoadOptions


def serve(
    model: Annotated[list[str] | None, Parameter(help="The models to load. Default: english.")] = None,
    /,
    *,
    host: str = "127.0.0.1",
    port: int = 8081,
    allow_origin: Annotated[list[str] | None, Parameter(consume_multiple=False)] = None,
    options: Flags[LoadOptions] = None,
) -> None:
    """Serve a page to try models in, and an API that OpenAI's and LanguageTool's clients speak too.

    Example: permlm serve english chinese --port 8081

    Args:
        host: The address to listen on. Any but loopback needs a key, in the variable PERMLM_API_KEY.
        port: 0 takes any free one.
        allow_origin: A site whose pages may call the API, such as https://example.org. It may be given several times.
    """
    from permlm.server import run

    run.serve(
        model or ["english"], given(options), host, port, allow_origin or [], os.environ.get("PERMLM_API_KEY", "")
    )
