"""`--help`, with a command's flags grouped by their purpose."""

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
    "Speed and memory": "device precision micro-batch recompute compile",
    "Hugging Face": "revision",
    "Logs, checkpoints and settings": "save-every log-every eval-every tensorboard config",
}
_GROUP_OF = {f"--{name}": title for title, names in _GROUPS.items() for name in names.split()}


def grouped_help(console: Any, options: Any, panel: Any) -> None:
    if panel.title != "Parameters":
        DefaultFormatter()(console, options, panel)
        return
    for title in [_OWN, *_GROUPS]:
        if entries := [entry for entry in panel.entries if _GROUP_OF.get(entry.names[0], _OWN) == title]:
            DefaultFormatter()(console, options, HelpPanel(panel.format, title, entries=entries))
