"""From a text, its orders and perhaps a model, to an explanation."""

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from permlm.api import LanguageModel, load
from permlm.api.arguments import PathLike, listed
from permlm.errors import SettingsError
from permlm.messages import arg, say
from permlm.storage import require_unused
from permlm.studies.explain.html import draw_html
from permlm.studies.explain.inspection import Inspection, Inspector
from permlm.studies.explain.order import Order, read_orders, split_text
from permlm.studies.explain.page import page_of
from permlm.studies.explain.terminal import draw_text
from permlm.studies.explain.web import write_page
from permlm.text.checks import check_text
from permlm.text.unknown import report_unknown


@dataclass(frozen=True, repr=False)
class Explanation:
    orders: list[Order]
    inspections: list[Inspection]  # one for each order, if there is a model

    def as_json(self) -> Iterator[dict[str, Any]]:
        for number, order in enumerate(self.orders):
            yield order.as_json() | (self.inspections[number].as_json() if self.inspections else {})

    def as_text(self, width: int) -> Iterator[str]:
        return draw_text(page_of(self.orders, self.inspections), width)

    def __repr__(self) -> str:
        return "\n".join(self.as_text(shutil.get_terminal_size((120, 24)).columns))

    def _repr_html_(self) -> str:
        return draw_html(page_of(self.orders, self.inspections))


def explain(
    text: str,
    model: PathLike | LanguageModel | None = None,
    *,
    order: Sequence[int] | str | Sequence[str] = (),
    cut: int = 0,
    seed: int = 0,
    layer: int | None = None,
    head: int | None = None,
    top: int | None = None,
    second_segment: int | None = None,
    out: PathLike | None = None,
) -> Explanation:
    """An order's factors and masks; with a model, its predictions and attention too. Print it, or show it in Jupyter.

    Args:
        text: At most 64 tokens.
        model: A loaded model, or anything that `load` opens.
        order: The positions, from 1, in the order of prediction; or strings such as "3,1,2". By default a random one.
        cut: So many tokens of the order are context, and only the rest are predicted.
        seed: Of the random order.
        layer: Whose attention is shown, from 1. By default the last.
        head: Whose attention is shown, from 1. By default the first.
        top: Predictions for each target. By default 3.
        second_segment: The position at which a second segment starts.
        out: A new .svg or .png file to draw in; or an .html file, in which the first order can be changed.

    Example:
        >>> "p(cat | The milk)" in str(permlm.explain("The cat milk", order=[3, 1, 2]))
        True
    """
    view = {"layer": layer, "head": head, "top": top, "second_segment": second_segment}
    given, out = listed(order), None if out is None else Path(out)
    spellings = given if all(isinstance(entry, str) for entry in given) else [",".join(map(str, given))]
    for name, value in view.items():
        SettingsError.require(model or value is None, f"{arg(name)} needs {arg('model')}")
    check_text(text, "the text")
    if out:
        is_known = out.suffix.lower() in (".svg", ".png", ".html")
        SettingsError.require(is_known, f"{arg('out')} {out} must end in .svg or .png, or in .html")
        require_unused(out)
    if model is None:
        orders, inspections = read_orders(split_text(text), spellings, cut, seed), []
    else:
        lm = model if isinstance(model, LanguageModel) else load(model)
        inspector, ids = Inspector.of(lm._model, **view), lm.tokenizer.encode(text)
        report_unknown(lm.tokenizer, [text])
        orders = read_orders(inspector.tokens_of(text), spellings or inspector.only_orders(ids), cut, seed)
        inspections = [inspector(ids, order) for order in orders]
    explanation = Explanation(orders, inspections)
    if out and out.suffix.lower() == ".html":
        write_page(text, next(explanation.as_json()), out)
    elif out:
        from permlm.studies.explain.picture import draw_picture  # matplotlib is slow to import

        draw_picture(page_of(orders, inspections), out)
    if out:
        say(f"Wrote {out}")
    return explanation
