"""WordNet 3.0's hierarchy of nouns. A synset is named by its wnid: n and its offset."""

import lzma
import re
from functools import cache
from pathlib import Path

# Made by scripts/wordnet_table.py.
TABLE = Path(__file__).parent / "wordnet-3.0" / "hypernyms.txt.xz"
WNID = re.compile(r"n[0-9]{8}")


def is_wnid(name: str) -> bool:
    """By its form alone."""
    return WNID.fullmatch(name) is not None


def is_synset(wnid: str) -> bool:
    return wnid in _hypernyms()


def get_ancestors(wnid: str) -> dict[str, int]:
    """The synset and all above it, each with the fewest steps that lead there."""
    steps, waiting = {wnid: 0}, [wnid]
    for synset in waiting:
        for parent in _hypernyms()[synset]:
            if parent not in steps:
                steps[parent] = steps[synset] + 1
                waiting.append(parent)
    return steps


@cache
def _hypernyms() -> dict[str, list[str]]:
    with lzma.open(TABLE, "rt", encoding="ascii") as table:
        rows = ([f"n{offset}" for offset in line.split()] for line in table)
        return {synset: parents for synset, *parents in rows}
