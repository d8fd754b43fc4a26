"""`--help`, with a command's flags grouped by their purpose."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from cyclopts.help import DefaultFormatter, HelpPanel

_OWN = "Options"  # any flag that is not listed here is the command's own, and comes first
_GROUPS = {
    "Length of the run": "steps epochs minutes",
    "Shape of a new network": "size layers width heads ff-width positions",
    "Tokenizer": "tokenizer vocab-size characters add-tokens",
    "Reading files": "text label text-field context-column documents layout encoding header quotes label-names "
    "label-separator unlabelled answers",
    "Optimisation": "batch-size lr optimizer warmup weight-decay layer-decay dropout",
    "Windows and targets": "seq-len mem-len reuse-len predict-fraction spans two-segments reversed-rows truncate",
    "Converting a model": "teacher teacher-share gap-share token-clip",
    "Speed and memory": "device precision micro-batch recompute compile shard shard-size",
    "Hugging Face": "revision",
    "Logs, checkpoints and settings": "save-every log-every eval-every tensorboard config",
}
_PRETRAIN_FIRST = ["out", "steps", "epochs", "minutes", "size", "init", "lora", "valid", "batch-size", "lr"]
_GROUP_OF = {f"--{name}": title for title, names in _GROUPS.items() for name in names.split()}


def grouped_help(console: Any, options: Any, panel: Any, first: Sequence[str] = (), own: str = _OWN) -> None:
    """The flags in `first` are taken out of their groups to open the list."""
    if panel.title != "Parameters":
        DefaultFormatter()(console, options, panel)
        return
    left = {entry.names[0]: entry for entry in panel.entries}
    groups = {"Most used": [left.pop(f"--{name}") for name in first]}
    for title in [own, *_GROUPS]:
        groups[title] = [entry for name, entry in left.items() if _GROUP_OF.get(name, own) == title]
    for title, entries in groups.items():
        if entries:
            DefaultFormatter()(console, options, HelpPanel(panel.format, title, entries=entries))


pretrain_help = partial(grouped_help, first=_PRETRAIN_FIRST, own="Method")
