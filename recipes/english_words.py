"""Make the English dictionary that `correct` uses, from the word lists of SCOWL (Debian's package `scowl`).

python recipes/english_words.py /usr/share/dict/scowl

The dictionary in the package is from SCOWL 2020.12.07. For another version, put its notice in english.LICENSE.
"""

import argparse
import gzip
import re
from pathlib import Path

TABLE = Path(__file__).parent.parent / "src/permlm/inference/correction/english.tsv.gz"
LIST = re.compile(r"(english|american|british|british_z|canadian|australian|(?:british_)?variant_1)-([a-z-]+)\.(\d+)")
LARGEST = 70  # SCOWL's larger sizes hold many words that are likelier to be misspellings


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    sizes, everywhere = {}, set()
    for path in parser.parse_args().folder.iterdir():
        if (name := LIST.fullmatch(path.name)) and int(name[3]) <= LARGEST:
            words = [x for x in path.read_text(encoding="utf-8").split() if name[2] == "contractions" or "'" not in x]
            sizes |= {word: min(int(name[3]), sizes.get(word, LARGEST)) for word in words}
            everywhere.update(words if name[1] == "english" else ())
    rows = [f"{word}\t{size}\t{int(word not in everywhere)}\n" for word, size in sorted(sizes.items())]
    TABLE.write_bytes(gzip.compress("".join(["word\tsize\tregional\n", *rows]).encode(), mtime=0))


if __name__ == "__main__":
    main()
