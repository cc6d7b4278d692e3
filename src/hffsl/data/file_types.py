"""What a file or directory in a dataset is, judging by its name."""

import re
import unicodedata
from pathlib import PurePosixPath

ROLES = ("base", "novel", "val")
# In the dataset index, this marks the test images of a class, whatever its role.
TEST_ROLE = "test"
TINY_IMAGENET_ANNOTATIONS = "val_annotations.txt"
CLASS_MAP = "map_clsloc.txt"
COCO_ANNOTATIONS = ("train.json", "val.json")
PUBLISHED_ANNOTATIONS = (TINY_IMAGENET_ANNOTATIONS, CLASS_MAP, *COCO_ANNOTATIONS)
TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".xlsm", ".xls", ".ods", ".jsonl", ".json")
# These count as label files only under a name that says so.
OTHER_LABEL_SUFFIXES = (".txt", ".xml", ".parquet", ".numbers")
LABEL_FILE_STEM = re.compile(r"(?i)label|annotation|metadata|^_classes|ground.?truth")
# Hidden files, and the recycle bins, snapshots and caches of operating systems and file servers.
SYSTEM_NAME = re.compile(
    r"\..*|~\$.*|RECYCLE[DR]|FOUND\.\d+|(?i:__MACOSX|Thumbs\.db|desktop\.ini|lost\+found|\$RECYCLE\.BIN|DfsrPrivate"
    r"|System Volume Information|Network Trash Folder|Temporary Items|@GMT-.*|@__thumb|@eaDir|@tmp"
    r"|Recycle Bin|@Transcode"
    r"|@share(bin|snap)|[#@~_](recycle(\.?bin)?|(recently-)?snapshots?))",
    re.DOTALL,
)
SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev"), "valid"),
    **dict.fromkeys(("test", "tests", "testing", "eval", "evaluation", "holdout"), "test"),
}
SPLIT_NAME = re.compile(
    rf"(?i)(?:[a-z0-9]+_)?(?P<word>{'|'.join(SPLIT_WORDS)})"
    r"([ _-]?(set|data(set)?|images?|imgs?|split|dir|folder))?([ _-]?(\d|20\d\d))?"
)
WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
IMAGE_DIRECTORY_NAME = re.compile(r"(?i)(jpeg)?images?|imgs?|photos?|pictures?|pics|files|data")
ZERO_WIDTH_SPACES = "\u200b\u200e\u200f\u2060\ufeff"


def clean_name(name: str) -> str:
    """Return `name` in Unicode NFC, without spaces at its edges."""
    # macOS stores file names in decomposed form (NFD), and other systems do not.
    return unicodedata.normalize("NFC", name.strip().strip(ZERO_WIDTH_SPACES).strip())


def is_system_name(name: str) -> bool:
    """Return whether the file or directory `name` is never part of a dataset."""
    return SYSTEM_NAME.fullmatch(name) is not None


def is_annotation_file(name: str) -> bool:
    """Return whether the path `name` is a file that may assign labels to images."""
    base_name = name.rpartition("/")[2].lower()
    if base_name in PUBLISHED_ANNOTATIONS or base_name.endswith(TABLE_SUFFIXES):
        return True
    return base_name.endswith(OTHER_LABEL_SUFFIXES) and is_named_as_labels(name)


def is_named_as_labels(name: str) -> bool:
    """Return whether the path `name` says that the file has labels, as labels.csv does."""
    return LABEL_FILE_STEM.search(PurePosixPath(name).stem) is not None


def parse_split(name: str) -> str:
    """Return "train", "valid" or "test" if `name` is a spelling of that split, or else ""."""
    match = SPLIT_NAME.fullmatch(name)
    return SPLIT_WORDS.get(match["word"].lower(), "") if match else ""


def find_split_word(name: str) -> str:
    """Like `parse_split`, but accept any `name` that has such a word, as "cats-test (1)" has."""
    splits = {parse_split(word) for word in WORD.findall(name)} - {""}
    return parse_split(name) or (splits.pop() if len(splits) == 1 else "")
