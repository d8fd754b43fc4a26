"""From tags to labelled spans and back, in IO, IOB1, IOB2, BIOES (also as BMES and BILOU) and plain tags."""

import re
from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple

Scheme = Literal["plain", "io", "iob2", "bioes"]

_BARE = "SPAN"  # the label of spans whose tags have none
_ROLES = {"B": "B", "I": "I", "M": "I", "E": "E", "L": "E", "S": "S", "U": "S"}


class Chunk(NamedTuple):
    start: int
    end: int  # exclusive
    label: str


def _split(tag: str) -> tuple[str | None, str]:
    return (_ROLES[tag[0]], tag[2:]) if tag[:1] in _ROLES and tag[1:2] in ("-", "_") else (None, tag)


def standard_tags(tags: Collection[str]) -> dict[str, str]:
    """The usual spelling of each tag, where all of them are spelled another way: `b-per`, `PER-B`, or a bare `B`."""
    others = {tag for tag in tags if tag.upper() != "O"}
    roles = {tag.upper() for tag in others}
    if roles <= _ROLES.keys() and "B" in roles and roles & {"I", "M", "E"}:
        usual = {tag: f"{tag.upper()}-{_BARE}" for tag in others}
    else:
        before = {tag: tag[0].upper() + tag[1:] for tag in others if _split(tag.upper())[0]}
        after = {tag: f"{tag[-1].upper()}-{tag[:-2]}" for tag in others if re.fullmatch(r"(?i).+[-_][BIMES]", tag)}
        usual = max(before, after, key=len)
        if 2 * len(usual) < len(others) or (usual is after and not any(tag[0] == "B" for tag in usual.values())):
            return {tag: tag for tag in tags}
    return {tag: usual.get(tag, tag if tag in others else "O") for tag in tags}


def stray_tags(tags: Collection[str]) -> set[str]:
    """The tags that lack a prefix such as B-, where the others have one. Even one would change the detected scheme."""
    roles = {tag: _split(tag) for tag in tags if tag != "O"}
    strays = {tag for tag, (role, _) in roles.items() if role is None}
    goes_on = any(role == "B" and ("I", label) in roles.values() for role, label in roles.values())
    begins = any(role == "B" for role, _ in roles.values())
    return strays if goes_on or (begins and "O" in tags) or 2 * len(strays) < len(roles) else set()


def scheme_of(tags: Collection[str]) -> Scheme:
    """IOB1 counts as IOB2, into which it is converted."""
    roles = {_split(tag)[0] for tag in tags if tag != "O"}
    if None in roles or not roles:
        return "io" if "O" in tags else "plain"
    return "bioes" if roles & {"E", "S"} else "iob2" if "B" in roles else "io"


def chunks_of(tags: Sequence[str], scheme: Scheme) -> list[Chunk]:
    """Read leniently, as conlleval and seqeval do: a stray I- starts a chunk."""
    if scheme == "plain":
        return [Chunk(index, index + 1, tag) for index, tag in enumerate(tags)]
    chunks: list[Chunk] = []
    is_open = False
    for index, tag in enumerate(tags):
        role, label = _split(tag)
        if tag != "O" and is_open and role in ("I", "E", None) and chunks[-1].label == label:
            chunks[-1] = chunks[-1]._replace(end=index + 1)
        elif tag != "O":
            chunks.append(Chunk(index, index + 1, label))
        is_open = tag != "O" and role not in ("E", "S")
    return chunks


def tags_of(chunks: Sequence[Chunk], length: int, scheme: Scheme) -> list[str]:
    tags = ["O"] * length
    for start, end, label in chunks:
        roles = ["I-" if scheme != "plain" else ""] * (end - start)
        if scheme in ("iob2", "bioes"):
            roles[0] = "B-"
        if scheme == "bioes":
            roles[-1] = "S-" if end - start == 1 else "E-"
        tags[start:end] = [role + label for role in roles]
    return tags
