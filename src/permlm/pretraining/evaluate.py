"""`permlm evaluate` on text: the held-out loss of pretraining, over the whole of any corpus."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from permlm.errors import require
from permlm.formats.model import Model
from permlm.inference.reading import longest_pass
from permlm.inference.score import perplexity_of
from permlm.model.network import NO_HEAD
from permlm.pretraining.heldout import HeldOut
from permlm.pretraining.prepare import open_source
from permlm.pretraining.stream import Stream
from permlm.settings import EvaluateOptions, check_number
from permlm.text.corpus import Corpus
from permlm.text.store import TokenStore
from permlm.training.world import World


def evaluate_text(model: Model, sources: Sequence[str], options: EvaluateOptions) -> dict[str, float]:
    require(model.network.config.lm_head, NO_HEAD)
    seq_len = options.seq_len or model.pretraining.seq_len
    check_number("seq_len", seq_len, 4, longest_pass(model))
    source = open_source(sources, options)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        if isinstance(source, Corpus):
            source = TokenStore.write(Path(scratch, "store"), source, model.tokenizer, source="")
        same = source.tokenizer.fingerprint() == model.tokenizer.fingerprint()
        require(same, f"{sources[0]} was prepared with another tokenizer than the model's; give the text itself")
        results = HeldOut(model, Stream(source.tokens), seq_len).measure(World())
    perplexity = perplexity_of(-results["loss"], 1) or 0.0
    return {
        "loss": results["loss"],
        "perplexity": perplexity,
        "n_targets": results["n_targets"],
        "n_tokens": len(source.tokens),
    }
