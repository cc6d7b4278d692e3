"""Matches the classes of the validation and test splits with those of the training split."""

from collections import defaultdict

from hffsl.data.entries import Entry

UNMATCHED_TEST_IMAGE = "test image of a class without training images"


def match_split_classes(entries: list[Entry]) -> list[Entry]:
    """Give validation and test images the class and the role of their training images.

    val/ is a split if it repeats a class of train/, or mostly repeats other training classes.
    """
    images = [entry for entry in entries if entry.annotation_text is None and entry.label]
    is_training = (image.role != "val" and image.split in ("", "train") for image in images)
    roles = {
        image.label: image.role for image, flag in zip(images, is_training, strict=True) if flag
    }
    roles = roles or {image.label: image.role for image in images if image.split == "valid"}
    labels_by_name = defaultdict(list)
    for label in roles:
        labels_by_name[_get_last_name(label)].append(label)

    def find_class(label: str) -> str | None:
        """The splits may differ in a class's parent directory, or in letter case."""
        matches = [label] if label in roles else labels_by_name.get(_get_last_name(label), [])
        return matches[0] if len(matches) == 1 else None

    val_labels = {image.label for image in images if image.role == "val"}
    # Unrelated classes often share their last name, as in Greek/character01.
    repeat_count = len({label.casefold() for label in val_labels} & {*map(str.casefold, roles)})
    has_train_split = any(image.split == "train" for image in images)
    is_val_split = repeat_count > (0 if has_train_split else len(val_labels) / 2)

    def relabel_entry(entry: Entry) -> Entry:
        if entry.role == "val" and is_val_split:
            entry = entry._replace(role="novel", split="valid")
        if entry.annotation_text is not None or entry.split in ("", "train") or entry.role == "val":
            return entry
        if not entry.label:
            return (
                entry if entry.error else entry._replace(ignored=f"unlabeled {entry.split} image")
            )
        if label := find_class(entry.label):
            return entry._replace(label=label, role=roles[label])
        if entry.split == "test":
            return entry._replace(ignored=UNMATCHED_TEST_IMAGE)
        return entry

    return [*map(relabel_entry, entries)]


def _get_last_name(label: str) -> str:
    return label.rpartition("/")[2].casefold()
