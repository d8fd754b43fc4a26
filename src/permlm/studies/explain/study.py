"""From a text, its orders and perhaps a model, to an explanation."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from permlm.api import load
from permlm.console import say
from permlm.errors import SettingsError
from permlm.settings import flag
from permlm.storage import require_unused
from permlm.studies.explain.inspection import Inspection, Inspector
from permlm.studies.explain.order import Order, read_orders, split_text
from permlm.studies.explain.page import page_of
from permlm.studies.explain.terminal import draw_text
from permlm.text.checks import check_text
from permlm.text.unknown import report_unknown


@dataclass(frozen=True)
class Explanation:
    orders: list[Order]
    inspections: list[Inspection]  # one for each order, if there is a model

    def as_json(self) -> Iterator[dict[str, Any]]:
        for number, order in enumerate(self.orders):
            yield order.as_json() | (self.inspections[number].as_json() if self.inspections else {})

    def as_text(self, width: int) -> Iterator[str]:
        return draw_text(page_of(self.orders, self.inspections), width)


def explain(
    text: str,
    spellings: Sequence[str],
    cut: int,
    seed: int,
    model: str | None,
    load_options: dict[str, Any],
    view: dict[str, int | None],
    out: Path | None,
) -> Explanation:
    """`view` holds the arguments of `Inspector.of`. With `out`, the explanation is also drawn there."""
    for name, value in view.items():
        SettingsError.require(model or value is None, f"{flag(name)} needs --model")
    check_text(text, "the text")
    if out:
        SettingsError.require(out.suffix.lower() in (".svg", ".png"), f"--out {out} must end in .svg or .png")
        require_unused(out)
    if model is None:
        orders, inspections = read_orders(split_text(text), spellings, cut, seed), []
    else:
        lm = load(model, **load_options)
        inspector, ids = Inspector.of(lm._model, **view), lm.tokenizer.encode(text)
        report_unknown(lm.tokenizer, [text])
        orders = read_orders(list(map(lm.tokenizer.piece, ids)), spellings or inspector.only_orders(ids), cut, seed)
        inspections = [inspector(ids, order) for order in orders]
    if out:
        from permlm.studies.explain.picture import draw_picture  # matplotlib is slow to import

        draw_picture(page_of(orders, inspections), out)
        say(f"Wrote {out}")
    return Explanation(orders, inspections)
