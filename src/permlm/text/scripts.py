"""Which scripts put spaces between words."""

import regex

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}ー"
_WIDE_MARKS = r"\u3000-\u303f\uff00-\uffef"
WORD_CHARACTER = rf"(?:(?![{_UNSPACED}])[\p{{L}}\p{{N}}\p{{M}}])"
UNSPACED_CHARACTER = f"[{_UNSPACED}{_WIDE_MARKS}]"
SENTENCE_END = r"^\s?[.!?。！？]$"  # as the text of a token

_is_unspaced = regex.compile(UNSPACED_CHARACTER).match
_is_word_character = regex.compile(WORD_CHARACTER).match
_ATTACHED = regex.compile(
    r"(?i)[,;:!?…%°\p{Pe}”»]|\.(?!\w)|(n['’]t|['’](s|m|d|re|ve|ll))\b|[\"'’](?![^\s.,;:!?])|[-‐‑/]\p{L}|[–—]\w"
).match
# An opening bracket or quotation mark; a hyphen, dash or slash that hangs on a word; or French "l'" and its like.
_OPENING = regex.compile(r"(?ri)([\p{Ps}¿¡]|(?<!\S)[\p{Pi}\"']|\S[\p{Pd}/\\_@]|\b([cdjlmnt]|qu)['’])\Z").match
_SIGN = regex.compile(r"(?r)((?<!\d)[\p{Sc}#]|(?<!\S)[-−+±~@])\Z").match  # that a number follows
_IN_QUOTATION = regex.compile(r'(?r)(?<!\S)"[^"]*\Z').match
ends_sentence = regex.compile(r"(?r)\p{Sentence_Terminal}\W*").match
_SPACE_BY_HAN = regex.compile(rf" (?=[\p{{Han}}{_WIDE_MARKS}])|(?<=[\p{{Han}}{_WIDE_MARKS}]) ")

# Words and punctuation marks; in scripts without spaces, characters.
WORD_PATTERN = rf"{WORD_CHARACTER}+|\S"


def is_unspaced(character: str) -> bool:
    return bool(_is_unspaced(character))


def is_word_character(character: str) -> bool:
    """A letter or digit of a script that has spaces, so that two in a row belong to one word."""
    return bool(_is_word_character(character))


def is_spaced_after(before: str, text: str) -> bool:
    """Whether a writer would put a space between the two. None stands before "." or "n't", or after "(" or "well-"."""
    if is_unspaced(before[-1]) or is_unspaced(text[0]) or _OPENING(before) or (_SIGN(before) and text[0].isdigit()):
        return False
    return not (_IN_QUOTATION(before) if text == '"' else _ATTACHED(text))


def close_up(text: str) -> str:
    """Remove the spaces that WordPiece puts around Chinese characters."""
    return _SPACE_BY_HAN.sub("", text)


def split_words(text: str, pattern: str = WORD_PATTERN) -> list[tuple[int, int]]:
    return [match.span() for match in regex.finditer(pattern, text)]
