"""Generate the hypernym table that hffsl ships, from WordNet 3.0's data.noun.

Debian's wordnet-base package contains that file:

    python scripts/wordnet_table.py /usr/share/wordnet/data.noun
"""

import argparse
import lzma
from itertools import batched
from pathlib import Path

from hffsl.data.wordnet import HYPERNYMS_PATH

# The pointer symbols for a hypernym and an instance hypernym.
HYPERNYM_SYMBOLS = ("@", "@i")
CREDIT = """\
hypernyms.txt.xz is derived from data.noun of WordNet 3.0 (Princeton University; Fellbaum, 1998).
Each line has a noun synset's offset, then those of its hypernyms and instance hypernyms.
WordNet's notice applies to it:
"""


def format_table_row(line: str) -> str:
    """Return the offsets of a synset and its hypernyms, from its `line` in data.noun.

    The fields are: offset, file, type, word count, words, pointer count, pointers, | gloss.
    """
    fields = line.partition("|")[0].split()
    word_count = int(fields[3], 16)
    pointers = batched(fields[5 + 2 * word_count :], 4, strict=True)
    parents = [offset for symbol, offset, *_ in pointers if symbol in HYPERNYM_SYMBOLS]
    return " ".join([fields[0], *parents])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nouns", type=Path, help="the path of data.noun")
    lines = parser.parse_args().nouns.read_text(encoding="ascii").splitlines()
    # The file starts with the license, in indented, numbered lines.
    notice = [line.strip().partition(" ")[2] for line in lines if line.startswith(" ")]
    table = "".join(f"{format_table_row(line)}\n" for line in lines if not line.startswith(" "))
    HYPERNYMS_PATH.write_bytes(lzma.compress(table.encode(), preset=9 | lzma.PRESET_EXTREME))
    HYPERNYMS_PATH.with_name("LICENSE").write_text(
        "\n".join([CREDIT, *notice, ""]), encoding="ascii"
    )


if __name__ == "__main__":
    main()
