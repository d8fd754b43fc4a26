"""Make the table of Chinese characters' sounds and shapes that `correct` uses, from Unicode's Unihan database.

python recipes/han_table.py Unihan_{Readings,DictionaryLikeData,OtherMappings,IRGSources,Variants}.txt

The table in the package is from Unicode 15.0.0. For another version, put that version's notice in han.LICENSE, and its
licence in pyproject.toml.
"""

import argparse
import re
import unicodedata
from collections import defaultdict
from pathlib import Path

TABLE = Path(__file__).parent.parent / "src/permlm/inference/correction/han.tsv"
COMMON = ("kGB0", "kTGH")  # GB 2312, and the Table of General Standard Chinese Characters
LAST_COMMON_BIG5 = "C67E"
JAPANESE = "kJoyoKanji"  # such as 対 for 对, which OCR and some keyboards put into Chinese text
VARIANTS = ("kSimplifiedVariant", "kTraditionalVariant")


def counts(fields):
    return {reading: int(count) for reading, count in re.findall(r"(\S+)\((\d+)\)", fields.get("kHanyuPinlu", ""))}


def syllables(fields):
    """Without tones, and with v for ü. Nobody types a character by a reading that it has once in fifty times."""
    usual = [reading for reading, count in counts(fields).items() if 50 * count > sum(counts(fields).values())]
    listed = " ".join([fields.get("kMandarin", ""), *(usual or [fields.get("kTGHZ2013", "")])])
    plain = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFD", listed).replace("u\u0308", "v"))
    return dict.fromkeys(re.findall("[a-z]+", plain))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    characters = defaultdict(dict)
    for path in parser.parse_args().files:
        for code, name, value in re.findall(r"^U\+(\w+)\t(\w+)\t(.*)", path.read_text(encoding="utf-8"), re.MULTILINE):
            characters[chr(int(code, 16))][name] = value
    rows = ["character\tpinyin\tcangjie\tcorners\tphonetic\tstrokes\tscript\tsimplified\tcount"]
    for character, fields in sorted(characters.items()):
        is_simplified, is_traditional = (
            any(name in fields for name in COMMON),
            fields.get("kBigFive", "Z") <= LAST_COMMON_BIG5,
        )
        if not (is_simplified or is_traditional):  # then it is a mistake for its forms in either script
            fields = {name: value for name, value in fields.items() if name not in VARIANTS}
        if is_simplified or is_traditional or JAPANESE in fields:
            # A character is of one script only if the other script writes it differently.
            forms = {
                name: {chr(int(code[2:], 16)) for code in fields.get(name, "").split()} - {character}
                for name in VARIANTS
            }
            simplified, traditional = forms.values()
            script = (
                "traditional"
                if simplified and not is_simplified
                else "simplified"
                if traditional and not is_traditional
                else ""
            )
            corners, series = fields.get("kFourCornerCode", "")[:4], re.findall(r"\d+", fields.get("kPhonetic", ""))
            shape = [fields.get("kCangjie", ""), corners, " ".join(series), fields["kTotalStrokes"].split()[0]]
            usage = [script, "".join(sorted(simplified)), str(sum(counts(fields).values()) or "")]
            rows.append("\t".join([character, " ".join(syllables(fields)), *shape, *usage]))
    TABLE.write_text("\n".join(rows) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
