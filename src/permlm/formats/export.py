"""Handing a model to other software. The output appears whole or not at all."""

import tempfile
from pathlib import Path
from typing import Literal

import torch

from permlm.formats.onnx import write_onnx
from permlm.formats.transformers import write_transformers
from permlm.runtime.determinism import own_randomness
from permlm.runtime.model import Model
from permlm.settings import check_choice
from permlm.storage import PARTIAL, require_unused, staged

Format = Literal["transformers", "onnx"]


def export_model(model: Model, format: Format, out: Path) -> None:
    check_choice("format", format, Format)
    require_unused(out)
    with own_randomness(torch.device("cpu")):
        if format == "onnx" and out.suffix == ".onnx":
            return _export_beside(model, out)
        with staged(out) as draft:
            draft.mkdir()
            (write_onnx if format == "onnx" else write_transformers)(model, draft)


def _export_beside(model: Model, out: Path) -> None:
    """The graph under the name asked for, with the tokenizer's files in the same folder."""
    with staged(out) as draft, tempfile.TemporaryDirectory(PARTIAL, ".", out.resolve().parent) as scratch:
        write_onnx(model, Path(scratch), out.name)
        Path(scratch, out.name).rename(draft)
        companions = {file: out.with_name(file.name) for file in Path(scratch).iterdir()}
        for file, destination in companions.items():
            if not (destination.is_file() and destination.read_bytes() == file.read_bytes()):
                require_unused(destination)
        for file, destination in companions.items():
            file.replace(destination)
