"""XLNet for today's PyTorch. The names in `__all__` are the public interface."""

import importlib
from typing import TYPE_CHECKING, Any

from permlm.errors import (
    CancelledError,
    DataError,
    FormatError,
    HubError,
    NewerFormatError,
    PermlmError,
    PermlmWarning,
    SettingsError,
    StorageError,
    TrainingError,
    UnsupportedError,
)

if TYPE_CHECKING:
    from permlm.api import (
        Batch,
        Document,
        LanguageModel,
        Memory,
        Results,
        Row,
        Texts,
        cancel_on,
        load,
        read_lines,
        write_fillings,
        write_predictions,
        write_scores,
        write_word_scores,
    )
    from permlm.api.training import finetune, prepare, pretrain
    from permlm.studies.explain.study import explain

__version__ = "0.1.0"
__all__ = [
    "Batch",
    "CancelledError",
    "DataError",
    "Document",
    "FormatError",
    "HubError",
    "LanguageModel",
    "Memory",
    "NewerFormatError",
    "PermlmError",
    "PermlmWarning",
    "Results",
    "Row",
    "SettingsError",
    "StorageError",
    "Texts",
    "TrainingError",
    "UnsupportedError",
    "cancel_on",
    "explain",
    "finetune",
    "load",
    "prepare",
    "pretrain",
    "read_lines",
    "write_fillings",
    "write_predictions",
    "write_scores",
    "write_word_scores",
]
_MODULES = dict.fromkeys(["finetune", "prepare", "pretrain"], "permlm.api.training")
_MODULES["explain"] = "permlm.studies.explain.study"


def __getattr__(name: str) -> Any:
    """torch takes seconds to import, so it waits until something needs it."""
    if name in __all__:
        return getattr(importlib.import_module(_MODULES.get(name, "permlm.api")), name)
    raise AttributeError(f"module 'permlm' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
