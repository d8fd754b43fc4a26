"""The served page's Orders view as one file, which needs no server."""

import base64
import hashlib
import json
import re
from importlib.resources import files
from pathlib import Path
from typing import Any

from permlm.storage import new_output

_MODULES = ("dom.js", "orders.js", "alone.js")  # each imports only from those before it


def write_page(text: str, explained: dict[str, Any], path: Path) -> None:
    folder = files("permlm") / "page"
    modules = "".join((folder / name).read_text("utf-8") for name in _MODULES)
    script, style = re.sub(r"(?m)^import .*;$|^export ", "", modules), (folder / "style.css").read_text("utf-8")
    policy = f"default-src 'none'; script-src {_hash(script)}; style-src {_hash(style)}; img-src data:"
    data = json.dumps({"text": text, "explained": explained}).replace("<", "\\u003c")  # so no text can end the element
    parts = {
        '<link rel="stylesheet" href="page/style.css" />': (
            f'<meta http-equiv="Content-Security-Policy" content="{policy}" /><style>{style}</style>'
        ),
        '<script type="module" src="page/main.js"></script>': (
            f'<script type="application/json" id="explained">{data}</script><script type="module">{script}</script>'
        ),
    }
    page = (folder / "index.html").read_text("utf-8")
    for old, new in parts.items():
        page = page.replace(old, new, 1)
    with new_output(path) as draft:
        draft.write_bytes(page.encode())


def _hash(content: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(content.encode()).digest()).decode()}'"
