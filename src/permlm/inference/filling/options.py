"""What a caller asks of `fill`, checked before any text is read."""

from collections.abc import Sequence
from dataclasses import dataclass

from permlm.engine.engine import Engine
from permlm.errors import SettingsError, UnsupportedError
from permlm.inference.filling.ranking import Ranking
from permlm.inference.filling.search import OrderName
from permlm.messages import arg, either
from permlm.settings import check_choice, check_number
from permlm.text.checks import check_text

MAX_SEARCH = 200_000  # tokens that one text's searches may decode


@dataclass(frozen=True)
class FillOptions:
    engine: Engine
    top: int = 5
    beam: int | None = None
    rank: Ranking | None = None
    order: OrderName = "left"
    candidates: Sequence[Sequence[str]] | None = None
    samples: int | None = None
    seed: int | None = None
    temperature: float | None = None
    require: Sequence[str] = ()
    ban: Sequence[str] = ()
    gap_mark: str | None = None

    def __post_init__(self) -> None:
        check_number("top", self.top, 1, MAX_SEARCH)
        check_number("beam", self.width, self.top)
        check_choice("rank", self.rank or "total", Ranking)
        check_choice("order", self.order, OrderName)
        check_number("samples", 1 if self.samples is None else self.samples, 1, MAX_SEARCH)
        check_number("seed", self.seed or 0, 0)
        check_number("temperature", 1 if self.temperature is None else self.temperature, 0.01, 100, whole=False)
        is_unused = not self.samples and (self.temperature or (self.seed is not None and self.order != "random"))
        SettingsError.require(not is_unused, f"{arg('seed')} and {arg('temperature')} need {arg('samples')}")
        UnsupportedError.require(
            self.order == "left" or self.engine.abilities.fills_gaps,
            f"this model reads left to right only, so it cannot decode with {arg('order', self.order)}",
        )
        require, ban, mark = arg("require"), arg("ban"), arg("gap_mark")
        for text in (*self.require, *self.ban):
            if not check_text(text, f"{require} or {ban}").strip():
                raise SettingsError(f"{require} and {ban} need some text")
        is_mark = self.gap_mark is None or len(check_text(self.gap_mark, mark).strip()) == len(self.gap_mark) == 1
        SettingsError.require(is_mark, f"{mark} must be one character, not {self.gap_mark!r}")
        SettingsError.require(
            self.candidates is None or not (self.samples or self.require or self.ban or self.gap_mark),
            f"{either('--candidate', '`candidates`')} does not go with {arg('samples')}, {require}, {ban} or {mark}",
        )
        SettingsError.require(self.candidates is None or self.candidates, "the list of candidates is empty")
        self.engine.require_head()

    @property
    def width(self) -> int:
        return max(16, 2 * self.top) if self.beam is None else self.beam
