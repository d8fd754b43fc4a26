"""A stand-in for the tokenizer of an XLNet checkpoint that came without one. Ids can be used, and text cannot."""

from pathlib import Path
from typing import Any, NoReturn

from permlm.errors import UnsupportedError
from permlm.storage import write_json
from permlm.text.tokenizer import SETTINGS_FILE, XLNET_SPECIALS, Specials, Tokenizer


class NoTokenizer(Tokenizer):
    spaces = "pieces"

    def __init__(self, source: object) -> None:
        self.source, self.vocab_size = source, len(XLNET_SPECIALS)
        ids = map(XLNET_SPECIALS.index, ("<unk>", "<cls>", "<sep>", "<pad>", "<mask>", "<eop>", "<eod>"))
        unknown, cls, sep, pad, mask, line_end, document_end = ids
        self.special = Specials(unknown, cls, sep, pad, mask, line_end, document_end, frozenset(range(self.vocab_size)))

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise UnsupportedError(
            f"{self.source} has no tokenizer, so it takes ids but no text; copy the spiece.model of the release that "
            "it came from beside the original checkpoint"
        )

    encode_batch = tokenize = piece = with_terms = serialised = decode = _decode = _refuse

    def save(self, folder: Path) -> None:
        write_json(folder / SETTINGS_FILE, {"format_version": 1, "file": None})
