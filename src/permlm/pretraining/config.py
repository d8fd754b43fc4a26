"""`pretrain`'s options as one frozen record, with every default filled in."""

import math
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Self

from permlm.engine.model import Model
from permlm.errors import SettingsError
from permlm.messages import arg
from permlm.model.config import NetworkConfig
from permlm.pretraining.recipes import Mix, Recipe, choose_recipe, is_converted, new_network, training_defaults
from permlm.settings import PretrainOptions
from permlm.text.tokenizer import Tokenizer
from permlm.training.config import TrainingConfig
from permlm.training.in_memory import NOTHING, InMemory, describe
from permlm.training.run import Run

# With no length given, a run ends at whichever of these comes first.
_DEFAULT_MINUTES, _DEFAULT_EPOCHS, _FEWEST_STEPS = 5, 10, 100
# A new network soon knows so few tokens by heart. Unless --steps or --epochs is given, other defaults then apply.
_SMALL_CORPUS, _VERY_SMALL_CORPUS, _SMALL_CORPUS_EPOCHS = 300_000, 100_000, 12
_CONVERSION_OPTIONS = [field.name for field in fields(Mix)]
_FIXED_OPTIONS = ["layers", "width", "heads", "ff_width", "init", "lora", *_CONVERSION_OPTIONS, "vocab_size"]


@dataclass(frozen=True)
class PretrainConfig:
    network: NetworkConfig  # a new one has no vocabulary until `fitted`
    recipe: Recipe
    mix: Mix | None  # None, unless the run follows the conversion recipe
    training: TrainingConfig
    lora: int | None
    dropout: float | None  # as it was given
    is_new: bool  # there is no --init
    warm_starts: bool  # the network is new, and the recipe is `fast`
    fixed: dict[str, Any]  # what a resumed run must keep, under the names of the flags
    is_small_corpus: bool = False

    @classmethod
    def of(cls, options: PretrainOptions, earlier: Model | None, given: InMemory = NOTHING) -> Self:
        """`earlier` is the --init model, after any conversion. This needs no text, so it refuses mistakes at once."""
        network = earlier.network.config if earlier else new_network(options, vocab_size=1, mask_id=0)
        recipe = choose_recipe(options, network, earlier.pretraining if earlier else None, given)
        training = TrainingConfig.of(options, training_defaults(options, network, recipe))
        fixed = {
            "recipe": options.recipe or "fast",
            "size": None if options.init else options.size or (None if options.width else "tiny"),
            **{name: getattr(options, name) for name in _FIXED_OPTIONS},
            "converted": is_converted(network) or None,
            "positions": network.positions,
            "characters": bool(options.characters),
            **vars(recipe),
            "objective": describe(given.objective) if given.objective else recipe.objective.name,
            "order": recipe.order and recipe.order.name,
            **training.fixed(),
        }
        mix, warm_starts = _mix(options, network, recipe), not earlier and options.recipe != "paper"
        return cls(network, recipe, mix, training, options.lora, options.dropout, not earlier, warm_starts, fixed)

    def fitted(self, tokenizer: Tokenizer, n_tokens: int, run: Run) -> Self:
        """With what depends on the text, to which the run is then bound."""
        network, has_length = self.network, self.training.steps or self.training.epochs
        is_small = self.warm_starts and not has_length and n_tokens < _SMALL_CORPUS
        is_small = run.choose("small corpus", is_small)
        if self.is_new:
            mask_id = tokenizer.special.mask if network.query_start == "mask" else network.mask_id
            network = run.continuing(replace(network, vocab_size=tokenizer.vocab_size, mask_id=mask_id))
        if is_small and self.dropout is None:
            network = replace(network, dropout=0.2 if n_tokens < _VERY_SMALL_CORPUS else 0.1)
        run.bind({"dropout": network.dropout, "network": asdict(network)})
        return replace(self, network=network, fixed=self.fixed | {"dropout": network.dropout}, is_small_corpus=is_small)

    def schedule(self, steps_per_epoch: float) -> TrainingConfig:
        """`training`, with its length in steps or minutes."""
        training = self.training.in_steps(steps_per_epoch)
        if not (training.steps or training.minutes):
            epochs = _SMALL_CORPUS_EPOCHS if self.is_small_corpus else _DEFAULT_EPOCHS
            steps = max(_FEWEST_STEPS, math.ceil(epochs * steps_per_epoch))
            training = replace(training, steps=steps, minutes=_DEFAULT_MINUTES)
        if self.is_small_corpus and not training.eval_every:  # a long run passes its best early
            training = replace(training, eval_every=max(10, round(2 * steps_per_epoch)))
        return training


def _mix(options: PretrainOptions, network: NetworkConfig, recipe: Recipe) -> Mix | None:
    given = {name: value for name, value in options.given().items() if name in _CONVERSION_OPTIONS}
    converts = is_converted(network) and recipe.objective.uses_query_stream
    if converts and options.recipe != "paper" and not recipe.two_segments and not recipe.reuse_len:
        return Mix(**given)
    for name in given:
        raise SettingsError(f"{arg(name)} needs {arg('init')} with a masked model or a decoder, and the default recipe")
    return None
