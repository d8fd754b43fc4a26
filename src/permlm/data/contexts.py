"""Finding the column of contexts. One called "context" may instead name an experiment's condition, as in "neutral"."""

import regex

from permlm.data.cells import are_classes, is_number, is_wordy
from permlm.data.columns import find_column, named_column
from permlm.data.records import Records, field_named
from permlm.errors import DataError
from permlm.messages import arg, excerpt, note

_CONDITION_WORD = (
    r"(un|in|im|non|mis)?(neutral|bias(ed|ing)?|related|congruent|predictable|supportive|ambiguous|plausible|formal"
    r"|constraint|constraining|match(ing)?)|control|baseline|filler|high|hi|low|lo|strong|weak|long|short|positive"
    r"|negative|none|null|cloze|context|condition|[b-hj-z]|\p{L}*\d+|.*(中性|偏向|控制|限制|一致|条件|语境|预测).*"
)
_is_usual_condition = regex.compile(rf"(?i)(no[- ])?({_CONDITION_WORD})([- ]({_CONDITION_WORD}))*|\w+_\w+").fullmatch
_could_be_name = regex.compile(r"[\w-]{0,20}\w( \w{1,20}){0,2}").fullmatch


def context_column(records: Records, name: str | None, texts: list[str]) -> str | None:
    """`name` is --context-column, and `texts` are the columns that are scored."""
    if name:
        return (
            None if name == "none" and not find_column(records, name) else named_column(records, name, "context_column")
        )
    column = field_named(dict.fromkeys(records.columns), "context") or "context"  # only later rows may have it
    cells = list(filter(None, records.column(column)))
    if column in texts:
        return None
    if not cells or not all(_could_be_name(cell) or is_number(cell) for cell in cells):
        return column
    scored = records.column(texts[0])
    # A phrase with no full stop is unlikely to be the context of a whole sentence.
    before_sentences = 2 * sum(text[:1].isupper() and " " in text for text in scored) > len(scored)
    are_words = not any(map(is_wordy, cells))
    names_conditions = 2 * sum(bool(_is_usual_condition(cell)) or is_number(cell) for cell in cells) >= len(cells)
    holds, as_text = f"{records.source}: the column {column!r} holds", arg("context_column", column)
    if (are_words and before_sentences) or (names_conditions and are_classes(cells)):
        note(f"{holds} names such as {excerpt(cells[0])}, so it is not read as text ({as_text} reads it so)")
        return None
    DataError.require(
        not (names_conditions or (before_sentences and are_classes(cells)) or (are_words and "".join(cells).islower())),
        f"{holds} either text or the names of conditions, such as {excerpt(cells[0])}. "
        f"Give {as_text} to read it before each text, or {arg('context_column', 'none')}",
    )
    return column
