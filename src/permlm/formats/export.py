"""Handing a model to other software. The output appears whole or not at all."""

import filecmp
from pathlib import Path
from typing import Literal

import torch

from permlm.engine.determinism import own_randomness
from permlm.engine.model import Model
from permlm.formats.onnx import write_onnx
from permlm.formats.peft_export import write_peft
from permlm.formats.transformers import write_transformers
from permlm.settings import check_choice
from permlm.storage import PARTIAL, new_output, remove, require_unused

Format = Literal["transformers", "onnx", "peft"]


def export_model(model: Model, format: Format, out: Path) -> None:
    check_choice("format", format, Format)
    with own_randomness(torch.device("cpu")), new_output(out) as draft:
        if format == "onnx" and out.suffix == ".onnx":
            _export_beside(model, out, draft)
        else:
            draft.mkdir()
            {"transformers": write_transformers, "onnx": write_onnx, "peft": write_peft}[format](model, draft)


def _export_beside(model: Model, out: Path, draft: Path) -> None:
    """Export to an .onnx file, and put the tokenizer's files in the same folder."""
    remove(scratch := draft.with_name(f"{draft.name}{PARTIAL}"))
    try:
        scratch.mkdir()
        write_onnx(model, scratch, out.name)
        (scratch / out.name).rename(draft)
        companions = {file: out.with_name(file.name) for file in scratch.iterdir()}
        for file, destination in companions.items():
            if not (destination.is_file() and filecmp.cmp(file, destination, shallow=False)):
                require_unused(destination)
        for file, destination in companions.items():
            file.replace(destination)
    finally:
        remove(scratch)
