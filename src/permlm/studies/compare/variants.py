"""The runs of a comparison, each as its changes to the options that all share."""

from dataclasses import fields
from typing import Any, NamedTuple

from permlm.engine.model import Model
from permlm.errors import SettingsError
from permlm.messages import arg
from permlm.pretraining.config import PretrainConfig
from permlm.pretraining.recipes import Mix, Recipe
from permlm.pretraining.start import continued_model, converted
from permlm.settings import CompareOptions, PrepareOptions, PretrainOptions, RecipeOptions


class Variant(NamedTuple):
    name: str  # of its folders
    title: str
    options: dict[str, Any]

    @property
    def objective(self) -> str:
        return self.options["objective"]


def recipe_of(options: dict[str, Any], init: Model | None = None) -> Recipe:
    """It also refuses what cannot be trained."""
    checked = PretrainOptions.of(options)
    recipe = PretrainConfig.of(checked, init and converted(continued_model(init, checked), checked)).recipe
    if recipe.order:
        recipe.order.fingerprint(recipe.seq_len)  # which tries the function
    return recipe


def shared_options(options: CompareOptions) -> dict[str, Any]:
    """The text is prepared once, so the runs need none of those options."""
    names = {field.name for field in fields(RecipeOptions)} - {field.name for field in fields(PrepareOptions)}
    return {name: value for name, value in options.given().items() if name in names - {"valid", "config"}}


def variants_of(options: CompareOptions, init: Model | None = None) -> list[Variant]:
    shared = shared_options(options) | {"objective": "plm"}
    changes = [Variant("plm", "plm", {})]
    for order in dict.fromkeys(options.order or []):
        changes.append(Variant(f"plm-order-{order.replace(':', '-')}", f"plm, {order}", {"order": order}))
    if not options.order:
        no_conversion = dict.fromkeys(field.name for field in fields(Mix))
        # Reversed rows would spend half of its training on a direction in which it is never asked.
        changes.append(Variant("clm", "clm", no_conversion | {"objective": "clm", "reversed_rows": False}))
        if not (init and init.tokenizer.special.layout == "decoder"):  # which has no mask token
            changes.append(Variant("mlm", "mlm", no_conversion | {"objective": "mlm"}))
    recipe = recipe_of(shared, init)
    changes += [_ablation(name, recipe, options) for name in dict.fromkeys(options.ablate or [])]
    variants = [variant._replace(options=shared | variant.options) for variant in changes]
    for variant in variants:
        recipe_of(variant.options, init)
    return variants


def _ablation(name: str, recipe: Recipe, options: CompareOptions) -> Variant:
    """`plm` with one part taken away; or with that part added, if the recipe lacks it."""
    if name == "positions":
        if options.positions == "absolute":
            return Variant("plm-relative", "plm, relative positions", {"positions": "relative"})
        changes = {"positions": "absolute", "mem_len": 0, "reversed_rows": False}
        return Variant("plm-absolute", "plm, absolute positions", changes)
    if name == "fraction":
        fraction = options.other_fraction or (1 / 7 if recipe.n_targets == recipe.seq_len // 6 else 1 / 6)
        SettingsError.require(
            fraction != recipe.predict_fraction, f"{arg('other_fraction')} {fraction:g} is the recipe's own share"
        )
        return Variant(f"plm-fraction-{fraction:.3g}", f"plm, {fraction:.0%} targets", {"predict_fraction": fraction})
    field = "mem_len" if name == "memory" else name.replace("-", "_")
    has = getattr(recipe, field)
    value = (0 if has else recipe.seq_len // 2) if name == "memory" else not has
    word = "no" if has else "with"
    return Variant(f"plm-{word}-{name}", f"plm, {word} {name.replace('-', ' ')}", {field: value})
