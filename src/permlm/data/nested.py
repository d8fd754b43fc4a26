"""Files that nest their examples: SQuAD, CMRC, RACE and Label Studio. Each example becomes a flat record."""

from collections.abc import Iterable, Iterator

from permlm.data.records import Record, pick
from permlm.errors import DataError
from permlm.merging import input_columns


def flattened(records: Iterable[Record]) -> Iterator[Record]:
    for record in records:
        data = record.get("data")
        if isinstance(data, dict) and isinstance(record.get("annotations"), list):
            yield _label_studio(record)
        elif isinstance(data, list) and all(isinstance(x, dict) for x in data) and _is_wrapper(record):
            yield from flattened(Record(f"{record.place}, entry {n}", entry) for n, entry in enumerate(data, 1))
        elif _has_objects(record, "paragraphs") and record.get("text") is None:
            numbered = enumerate(record.get("paragraphs"), 1)
            yield from flattened(Record(f"{record.place}, paragraph {n}", entry) for n, entry in numbered)
        elif isinstance(record.get("qas"), list):
            yield from _squad(record)
        elif isinstance(record.get("questions"), list) and isinstance(record.get("options"), list):
            yield from _race(record)
        else:
            yield record


def _is_wrapper(record: Record) -> bool:
    """Whether a record wraps a whole data set, as in SQuAD, and is not just a row with a column named "data"."""
    return len(record.fields) == 1 or record.get("version") is not None or "paragraphs" in [*record.get("data"), {}][0]


def _has_objects(record: Record, name: str) -> bool:
    return isinstance(entries := record.get(name), list) and all(isinstance(entry, dict) for entry in entries)


def _squad(record: Record) -> Iterator[Record]:
    """CMRC's own files have other names for the same fields."""
    context = pick(record.fields, record.place, str, "context", "context_text")
    for number, fields in enumerate(record.get("qas"), 1):
        place = f"{record.place}, question {number}"
        question = pick(fields, place, str, "question", "query_text")
        own = {name: value for name, value in fields.items() if name.strip().lower() not in ("question", "query_text")}
        yield Record(place, own | {"question": question, "context": context})


def _race(record: Record) -> Iterator[Record]:
    questions, options = record.get("questions"), record.get("options")
    answers = pick(record.fields, record.place, list, "answers", optional=True) or [None] * len(questions)
    DataError.require(
        len(questions) == len(options) == len(answers),
        f"{record.place} has unequal numbers of questions, options and answers",
    )
    passage = pick(record.fields, record.place, str, "article", "passage", "context", "text")
    for number, entries in enumerate(zip(questions, options, answers, strict=True), 1):
        fields = dict(zip(("question", "options", "answer"), entries, strict=True))
        yield Record(f"{record.place}, question {number}", {"article": passage} | fields)


def _label_studio(record: Record) -> Record:
    """The spans or the choices of a task's first finished annotation. Without one, its label is null."""
    place, label = record.place, None
    for annotation in record.get("annotations"):
        results = pick(annotation, place, list, "result")
        if label is None and not annotation.get("was_cancelled"):
            values = [pick(result, place, dict, "value", optional=True) or {} for result in results]
            choices = [
                choice for value in values for choice in pick(value, place, list, "choices", optional=True) or []
            ]
            label = [value for value in values if "labels" in value] or choices
    own = {"label": label}
    return Record(place, {"id": record.get("id")} | input_columns(record.get("data"), own) | own)
