"""Label files, such as labels.csv: they give the classes of images outside class directories."""

from collections import defaultdict
from posixpath import dirname, join, normpath

from hffsl.data.annotations.label_rows import Row
from hffsl.data.annotations.table_selection import get_split, is_generic_label, select_label_files
from hffsl.data.entries import Entry
from hffsl.data.file_types import ROLES, is_named_as_labels


def apply_label_files(entries: list[Entry]) -> list[Entry]:
    """Return the images with their listed labels, and an error entry for each missing listed file.

    Args:
        entries: The first component of each `file` is the name of the dataset root.
    """
    tables = [entry for entry in entries if entry.annotation_text is not None]
    if not tables:
        return entries
    images = {entry.file: entry for entry in entries if entry.annotation_text is None}
    matches_by_table = select_label_files(tables, images)
    rows_by_file: defaultdict[str, list[Row]] = defaultdict(list)
    table_by_directory = {
        dirname(t.file): t.file for t in matches_by_table if is_named_as_labels(t.file)
    }
    others = [
        table._replace(ignored=f"table {table.file}")
        for table in tables
        if table not in matches_by_table
    ]
    for table, matches in matches_by_table.items():
        for row, files in matches:
            if len(files) == 1:
                rows_by_file[files[0]].append(row)
                table_by_directory.setdefault(dirname(files[0]), table.file)
            elif row.label or row.split != "test":
                others.append(_create_unmatched_entry(table, row, files))

    has_train_split = any(get_split(images[file]) == "train" for file in rows_by_file)

    def relabel_image(image: Entry) -> Entry:
        rows = rows_by_file.get(image.file, [])
        splits = [get_split(image), *(row.split for row in rows)]
        split = next((x for x in ("test", "valid", "train") if x in splits), "")
        name = _find_applicable_table(image.file, table_by_directory)
        is_labeled = any(row.label for row in rows) or not is_generic_label(image.label)
        if split == "test" and not is_labeled and (name or has_train_split):
            return image._replace(label="", split=split)  # A competition publishes no test labels.
        if rows:
            error = image.error or _find_label_error(rows)
            return image._replace(label=rows[0].label, error=error, split=split)
        if name and split != "test":
            return image._replace(label="", error=image.error or f"not in {name}")
        return image

    return [*map(relabel_image, images.values()), *others]


def _create_unmatched_entry(table: Entry, row: Row, files: list[str]) -> Entry:
    error = f"no such image, but listed in {row.location}"
    if files:
        error = f"{row.location} matches both {files[0]} and {files[1]}; give the path"
    return Entry(normpath(join(dirname(table.file), row.file)), table.role, row.label, "", error)


def _find_applicable_table(file: str, table_by_directory: dict[str, str]) -> str | None:
    """Return the name of the label file that must list `file`, from its nearest ancestor directory.

    The subdirectories of a role directory are classes regardless, so the search ends there.
    """
    parts = dirname(file).split("/")
    for depth in range(len(parts), 0, -1):
        name = table_by_directory.get("/".join(parts[:depth]))
        if depth == 2 and parts[1].lower() in ROLES:
            return name if len(parts) == 2 else None
        if name:
            return name
    return None


def _find_label_error(rows: list[Row]) -> str | None:
    """Return an error message if the `rows` of one image have conflicting or invalid labels."""
    first = rows[0]
    if other := next((row for row in rows if row.label != first.label), None):
        return f"label {first.label!r} in {first.location}, but {other.label!r} in {other.location}"
    return first.find_error()
