"""What `explain` shows, as sections of lines and grids. The terminal and the picture each draw the same page."""

import math
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from permlm.messages import arg
from permlm.studies.explain.inspection import Inspection
from permlm.studies.explain.order import Order

_LONGEST_LABEL = 14
_TERM_TITLES = {
    "content_on_content": "content on content, q·k",
    "content_on_position": "content on position, q·r",
    "u_on_content": "u on content, u·k",
    "v_on_position": "v on position, v·r",
    "segment": "segment",
    "right_gate": "gate on the right side",
}


@dataclass(frozen=True)
class Grid:
    title: str
    rows: list[str]
    columns: list[str]
    visible: np.ndarray
    kind: Literal["mask", "scores", "weights"] = "mask"
    values: np.ndarray | None = None  # unless it is a mask
    marked_row: int | None = None


@dataclass(frozen=True)
class Section:
    title: str
    lines: list[str]
    grids: Sequence[Grid] = ()


def label(token: str) -> str:
    """A token as it can safely stand in a row of others: short, with whatever is invisible spelled out."""
    hidden = ("Cc", "Cf", "Cs", "Zl", "Zp")
    text = "".join(ascii(x)[1:-1] if unicodedata.category(x) in hidden else x for x in token).replace(" ", "_")
    return text if len(text) <= _LONGEST_LABEL else text[: _LONGEST_LABEL - 2] + ".."


def page_of(orders: Sequence[Order], inspections: Sequence[Inspection]) -> list[Section]:
    orders = [replace(order, tokens=[label(token) for token in order.tokens]) for order in orders]
    page = []
    for number, order in enumerate(orders):
        whole = replace(order, cut=0)
        page += [_factors(whole), *(_model(inspections[number]) if inspections else [])]
        page += [_masks(whole), _shuffled(whole)] + [_partial(order)] * (len(order.tokens) > 1)
    return [*page, _neighbours(orders[0]), _side_by_side(orders)]


def _spelled(order: Order) -> str:
    return ",".join(str(index + 1) for index in order.indices)


def _product(order: Order) -> list[str]:
    lines = []
    for target in order.targets:
        seen = " ".join(order.tokens[index] for index in order.seen_by(target))
        lines.append(f"  p({order.tokens[target]} | {seen})" if seen else f"  p({order.tokens[target]})")
    return lines


def _factors(order: Order) -> Section:
    lines = [" → ".join(order.tokens[index] for index in order.indices)]
    lines.append(
        "The text's probability is the product of these factors, each token given those before it in the order:"
    )
    return Section(f"The order {_spelled(order)}", lines + _product(order))


def _streams(order: Order) -> list[Grid]:
    tokens = order.tokens
    return [
        Grid("content stream h", tokens, tokens, order.content_mask),
        Grid("query stream g", tokens, tokens, order.query_mask),
    ]


def _masks(order: Order) -> Section:
    lines = ["A row sees the marked columns. h sees its own token too; g does not, so it can predict that token."]
    return Section("As masks, with the tokens left in place", lines, _streams(order))


def _shuffled(order: Order) -> Section:
    pairs, feed = [f"({order.tokens[index]},{index + 1})" for index in order.indices], np.ix_(*[order.indices] * 2)
    grids = [Grid(grid.title, pairs, pairs, grid.visible[feed]) for grid in _streams(order)]
    lines = ["Feed each token with its position, in the order. The same masks are then triangles, and a cache works."]
    return Section("As shuffled input", lines, grids)


def _partial(order: Order) -> Section:
    """Without a cut of the user's, one that leaves a third to predict."""
    length = len(order.tokens)
    cut = replace(order, cut=order.cut or length - math.ceil(length / 3))
    context = " ".join(cut.tokens[index] for index in sorted(cut.indices[: cut.cut]))
    lines = [f"The context, {context}, sees all of itself and is not predicted. These factors remain:"]
    return Section(f"Partial prediction, with {arg('cut', cut.cut)}", lines + _product(cut), _streams(cut))


def _neighbours(order: Order) -> Section:
    tokens, length = order.tokens, len(order.tokens)
    targets = order.targets if order.cut else order.indices[-math.ceil(length / 3) :]
    masked = ["<mask>" if index in targets else token for index, token in enumerate(tokens)]
    lines = [
        "Autoregressive: no token sees its right side.",
        "Masked: all see both sides, but the targets are gone from the input, so none learns of another.",
    ]
    grids = [
        Grid("autoregressive (GPT)", tokens, tokens, Order(tokens, list(range(length))).content_mask),
        Grid("masked (BERT)", masked, masked, Order(tokens, order.indices, cut=length).content_mask),
        Grid(f"permutation {_spelled(order)}", tokens, tokens, replace(order, cut=0).content_mask),
    ]
    return Section("Beside the other two objectives", lines, grids)


def _side_by_side(orders: Sequence[Order]) -> Section:
    """A single order gets left to right and right to left for company."""
    tokens, length = orders[0].tokens, len(orders[0].tokens)
    company = [list(range(length)), list(range(length))[::-1]] * (len(orders) == 1)
    distinct = dict.fromkeys(map(tuple, [*company, *(order.indices for order in orders)]))
    # The token that has most on its poorer side in some order; of several, the one nearest the middle.
    seen = np.stack([replace(order, cut=0).query_mask for order in orders])
    on_both = np.minimum(np.tril(seen).sum(2), np.triu(seen).sum(2)).max(0)
    focus, grids = max(range(length), key=lambda at: (on_both[at], -abs(at - length // 2))), []
    lines = [
        "Rows are outputs and columns inputs. <s> and <e> stand for the start and the end of the text.",
        f"One set of weights learns to predict {tokens[focus]} from either side:",
    ]
    for order in (Order(tokens, list(indices)) for indices in distinct):
        mask = np.pad(order.query_mask, ((0, 1), (1, 0)), constant_values=True)  # all see <s>, and <e> sees all
        grids.append(Grid(_spelled(order), [*tokens, "<e>"], ["<s>", *tokens], mask, marked_row=focus))
        left, right = (
            " ".join(tokens[index] for index in order.seen_by(focus) if (index < focus) == is_left) or "nothing"
            for is_left in (True, False)
        )
        lines.append(f"  {_spelled(order)}: {left} on its left, {right} on its right")
    return Section("Several orders, from <s> to <e>", lines, grids)


def _model(found: Inspection) -> list[Section]:
    keys = [label(key) for key in found.keys]
    rows = [keys[target] for target in found.targets]
    predictions = [
        f"  {row} has {math.exp(own):.2%}. Best:  " + "   ".join(f"{label(piece)} ({p:.1%})" for piece, p in best)
        for row, own, best in zip(rows, found.log_probs, found.best, strict=True)
    ]
    grids = [Grid(_TERM_TITLES[name], rows, keys, found.visible, "scores", x) for name, x in found.terms.items()]
    grids.append(Grid("weights: softmax of the sum", rows, keys, found.visible, "weights", found.weights))
    lines = [
        f"Each row is {found.objective.predicts_from}.",
        "Terms are divided by √H, and only differences within a row count.",
    ]
    if len(keys) > len(found.ids):
        lines.append(f"Each {keys[-1]} at the end is a placeholder, which shows a converted model how wide a gap is.")
    if "segment" not in found.terms:
        lines.append("Without relative positions, q and k carry position and segment themselves.")
    elif not found.terms["segment"].any():
        lines.append(f"The text is one segment, so the segment term tells no keys apart; try {arg('second_segment')}.")
    return [
        Section("The model's predictions", predictions),
        Section(f"Attention in layer {found.layer}, head {found.head}", lines, grids),
    ]
