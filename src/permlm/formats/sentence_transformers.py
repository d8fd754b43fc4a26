"""What a sentence-transformers folder says about turning a text into one vector."""

from pathlib import Path

from permlm.console import say
from permlm.errors import FormatError
from permlm.formats.files import Folder
from permlm.runtime.model import Embedding
from permlm.storage import fields_of

# Older folders have a flag for each mode, and newer ones a name. A decoder's "cls" is its last token.
_FLAGS = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max"}


def read_embedding(files: Folder, causal: bool) -> Embedding | None:
    modules = files.settings("modules.json", list)
    if modules is None:
        return None
    with fields_of(Path(str(files), "modules.json")):
        paths = {module["type"].rpartition(".")[2]: module["path"] for module in modules}
        FormatError.require(all(Path(path).name == path != ".." for path in paths.values()), "it names an outer folder")
        pooling = (files.settings(f"{paths['Pooling']}/config.json") if "Pooling" in paths else None) or {}
        flags = [key.removeprefix("pooling_mode_") for key, on in pooling.items() if "pooling_mode_" in key and on]
        named = pooling.get("pooling_mode") or [_FLAGS.get(flag, flag) for flag in flags] or "mean"
        mode = named if isinstance(named, str) else " and ".join(named)
        own = {"mean": "mean", "max": "max", "lasttoken" if causal else "cls": "cls"}.get(mode)
        left_out = sorted(paths.keys() - {"Transformer", "Pooling", "Normalize"}) + ([] if own else [f"{mode} pooling"])
        if left_out:
            say(f"Warning: permlm lacks the {' and '.join(left_out)} of {files}, so its vectors differ")
        settings = files.settings("sentence_bert_config.json") or {}
        limit = settings.get("max_seq_length") or (files.settings("tokenizer_config.json") or {}).get(
            "model_max_length"
        )
        return Embedding(own or "mean", "Normalize" in paths, limit and int(limit), bool(settings.get("do_lower_case")))
