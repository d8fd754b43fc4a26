"""Finding installed fonts that have a text's characters."""

from contextlib import suppress

import regex
from matplotlib import font_manager

from permlm.messages import excerpt

DEFAULT = "DejaVu Sans"  # comes with matplotlib


def fonts_for(text: str) -> tuple[list[str], str]:
    """Font families that cover the text between them, and the characters that none has."""
    families, missing = [DEFAULT], _lacking(DEFAULT, set(text) - {"\n"})
    if missing:
        # matplotlib's list is cached, and would miss a font that was just installed.
        for path in set(font_manager.findSystemFonts()) - {font.fname for font in font_manager.fontManager.ttflist}:
            with suppress(OSError, RuntimeError, ValueError):
                font_manager.fontManager.addfont(path)
    # "Last Resort" has a box for every character.
    names = {font.name for font in font_manager.fontManager.ttflist if "lastresort" not in font.fname.lower()}
    for name in sorted(names, key=lambda name: ("Mono" in name, "Serif" in name, not name.endswith(" SC"), name)):
        if missing and (rest := _lacking(name, missing)) != missing:
            families, missing = [*families, name], rest
    return families, "".join(sorted(missing))


def _lacking(family: str, characters: set[str]) -> set[str]:
    try:
        font = font_manager.get_font(
            font_manager.findfont(font_manager.FontProperties(family=[family]), fallback_to_default=False)
        )
    except (OSError, RuntimeError, ValueError):
        return characters
    return {character for character in characters if not font.get_char_index(ord(character))}


def advice(missing: str) -> str:
    is_cjk = regex.search(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}]", missing)
    font, package = (
        ("Noto Sans CJK SC", "fonts-noto-cjk") if is_cjk else ("Noto Sans for that script", "fonts-noto-core")
    )
    return f"no installed font has {excerpt(missing, 8)}. Install {font} (on Debian and Ubuntu: apt install {package})"
