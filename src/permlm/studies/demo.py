"""`permlm demo`: pretrain on text that every Python has, its language reference and its library's docstrings."""

import ast
import json
import re
import sysconfig
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from permlm.api.training import pretrain

_GAPS = (
    "Return the number of <mask> in the list.",
    "If the file does not <mask>, an exception is raised.",
    "The <mask> argument must be a string.",
    "Return True if the object <mask> <mask> class.",
)
_NOT_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test", "lib2to3", "encodings", "pydoc_data"}
_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


def run_demo(out: Path, minutes: float, options: dict[str, Any]) -> Iterator[str]:
    """The lines of the report."""
    with tempfile.TemporaryDirectory() as scratch:
        corpus = Path(scratch, "python-docs.txt")
        corpus.write_text("\n\n".join(python_documents()), encoding="utf-8")
        lm = pretrain(corpus, out, minutes=minutes, vocab_size=4000, dropout=0.05, **options)
    results = json.loads((out / "permlm.json").read_text(encoding="utf-8"))["card"]["results"]
    yield f"Held-out loss: {results['valid_loss']:.2f} nats (unigram loss {results['valid_unigram_loss']:.2f})"
    for text in _GAPS:
        fillings: Any = lm.fill(text, top=3)
        yield f"{text}  ->  {', '.join(' '.join(filling.fills) for filling in fillings)}"
    yield f'Try your own: permlm fill {out} "Return a <mask> of the string."'


def python_documents() -> list[str]:
    """One document for each topic and module, with a paragraph of prose a line."""
    from pydoc_data.topics import topics

    seen: set[str] = set()  # a repeated paragraph would be in the held-out text too

    def prose(text: str) -> Iterator[str]:
        for paragraph in re.split(r"\n\s*\n", text):
            line = " ".join(paragraph.split())
            mostly_words = len(re.findall(r"[A-Za-z ]", line)) > 0.8 * len(line) and ">>>" not in line
            if len(line) > 20 and mostly_words and line.isprintable() and line not in seen:
                seen.add(line)
                yield line

    documents = ["\n".join(prose(text)) for text in [*topics.values(), *_module_docstrings()]]
    return [document for document in documents if document]


def _module_docstrings() -> Iterator[str]:
    """Read from the source files: importing modules would run them."""
    library = Path(sysconfig.get_path("stdlib"))
    for entry in sorted(path for path in library.iterdir() if path.name not in _NOT_LIBRARY):
        for path in [entry] if entry.suffix == ".py" else sorted(entry.rglob("*.py")):
            if _NOT_LIBRARY.intersection(path.relative_to(library).parts):
                continue
            try:
                with warnings.catch_warnings(action="ignore"):
                    tree = ast.parse(path.read_bytes())
            except (SyntaxError, ValueError, OSError):
                continue
            yield "\n\n".join(ast.get_docstring(node) or "" for node in ast.walk(tree) if isinstance(node, _DOCUMENTED))
