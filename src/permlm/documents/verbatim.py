"""What is not language even where no markup says so: addresses, paths, flags, identifiers and placeholders."""

from collections.abc import Iterator

import regex

from permlm.text.normalise import Span

_REST = r"[^\s<>\"，。；：！？、（）《》“”]*"  # of an address, which may have Chinese in it
_FOUND = regex.compile(
    rf"""(?x)
      (?P<sure> (?:[a-zA-Z]{{2,10}}://|www\.|[A-Z]:\\|[.~]{{0,2}}/[a-zA-Z][\w.-]{{0,100}}/){_REST}
      | `[^`]{{1,200}}` | \{{[{{%].{{0,200}}?[%}}]\}} | \{{[^\s{{}}]*\}} | </?[a-zA-Z][^<>]{{0,200}}> | \]\([^\s()]*\)
      | \[[@^][^\[\]]*\] | \\\(.{{1,200}}?\\\) | \\\[.{{1,500}}?\\\] | (?<!\S):[a-z_]+: )
    | (?:(?![a-zA-Z]{{2,10}}://|/[a-zA-Z][\w.-]{{0,100}}/)[\p{{Latin}}\d_./\\@=#$~%+-])+ (?:\(\))?
    """
)
_CODE = regex.compile(r"[_\\@=]|\w/|/\w|\w\.\w|^(--?|[#$%.])\p{L}|\(\)").search


def verbatim_spans(text: str) -> Iterator[Span]:
    for found in _FOUND.finditer(text):
        if found["sure"] or _CODE(found[0]):
            yield found.start(), found.start() + len(found[0].rstrip(".,;!?"))
