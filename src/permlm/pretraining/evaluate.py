"""`permlm evaluate` on text: the held-out loss of pretraining, over the whole of any corpus."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from permlm.data.corpus import Corpus
from permlm.data.reader import Source, name_of
from permlm.engine.abilities import Abilities
from permlm.engine.model import Model
from permlm.errors import SettingsError
from permlm.inference.score import perplexity_of
from permlm.messages import arg
from permlm.pretraining.heldout import HeldOut
from permlm.pretraining.prepare import open_source
from permlm.pretraining.stream import Stream
from permlm.settings import EvaluateOptions, check_number
from permlm.text.store import TokenStore
from permlm.training.world import World


def evaluate_text(model: Model, sources: Sequence[Source], options: EvaluateOptions) -> dict[str, float]:
    model.network.require_head()
    if options.by_class or options.errors:
        raise SettingsError(f"{arg('by_class')} and {arg('errors')} need a fine-tuned model")
    seq_len = options.seq_len or model.pretraining.seq_len
    check_number("seq_len", seq_len, 4, Abilities.of(model).longest_pass)
    source = open_source(
        sources, replace(options, text_field=options.text_field or next(iter(options.text or []), None))
    )
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        if isinstance(source, Corpus):
            source = TokenStore.write(Path(scratch, "store"), source, source.name, model.tokenizer, source="")
        same = source.tokenizer.fingerprint() == model.tokenizer.fingerprint()
        SettingsError.require(
            same, f"{name_of(sources[0])} was prepared with another tokenizer than the model's; give the text itself"
        )
        results = HeldOut(model, Stream(source.tokens), seq_len).measure(World())
        n_tokens = len(source.tokens)
        del source  # Windows cannot remove a file that is mapped
    perplexity = perplexity_of(-results["loss"], 1) or 0.0
    return {
        "loss": results["loss"],
        "perplexity": perplexity,
        "n_targets": results["n_targets"],
        "n_tokens": n_tokens,
    }
