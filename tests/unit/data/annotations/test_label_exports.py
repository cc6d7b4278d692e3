"""Label files as annotation tools, dataset hubs and spreadsheets write them."""

import csv
import io
import json

import pytest
from openpyxl import Workbook

from hffsl.errors import HffslError
from tests.support.layouts import describe_images, read_layout, write_files

LABELS = {"007": "cat", "img 2": "dog", "3": "cat", "4": "dog"}


def format_csv(rows, delimiter=",", line_end="\n"):
    csv.writer(text := io.StringIO(), delimiter=delimiter, lineterminator=line_end).writerows(rows)
    return text.getvalue()


def format_workbook(rows):
    """The table is on the second sheet. Cells of digits are numbers, as a user's entry becomes."""
    workbook = Workbook()
    workbook.active.append(["Notes", "on the photos"])
    sheet = workbook.create_sheet()
    for row in rows:
        sheet.append([float(cell) if str(cell).isdecimal() else cell for cell in row])
    workbook.save(file := io.BytesIO())
    return file.getvalue()


def make_table(header, template):
    rows = (template.format(x, y, int(y == "cat"), int(y == "dog")) for x, y in LABELS.items())
    return [line.split("|") for line in (header, *rows)]


# The label file's stem, the image directory, and the table.
TABLES = {
    "hugging face": ("metadata", "", make_table("file_name|label", "{0}.png|{1}")),
    "roboflow": ("_classes", "", make_table("filename|cat|dog|Unlabeled", "{0}.png| {2}| {3}|0")),
    "one-hot and notes": ("train", "", make_table("id|cat|dog|notes", "{0}|{2}|{3}|checked")),
    "label studio": (
        "project-1-at-2026-03-01",
        "images/",
        make_table("annotator|choice|id|image", "1|{1}|9|/data/upload/1/0a1b2c3d-{0}.png"),
    ),
    "ids": ("train", "train_images/", make_table("image_id|breed", "{0}|{1}")),
    "id and file name": ("labels", "", make_table("id|photo_name|label", "4|{0}.png|{1}")),
    "id as the label": ("train", "train/", make_table("Image|Id", "{0}.png|{1}")),
    "windows paths": ("labels", "all/", make_table("File Path|Class Name", "D:\\x\\{0}.PNG|{1}")),
    "urls": (
        "items",
        "photos/",
        make_table("image_url|category", "https://x.test/{0}.png?v=1|{1}"),
    ),
    "other extension": ("annotations/labels", "img/", make_table("name|labels", "{0}.jpeg|{1}")),
}
WRITERS = {
    "commas": (".csv", format_csv),
    "semicolons, CRLF": (".CSV", lambda rows: "\ufeff" + format_csv(rows, ";", "\r\n")),
    "tabs, CR": (".tsv", lambda rows: format_csv(rows, "\t", "\r")),
    "title": (
        ".csv",
        lambda rows: format_csv([["Image list"], [], *rows[:2], ["", ""], *rows[2:]]),
    ),
    "upper case": (
        ".csv",
        lambda rows: format_csv(
            [[x if x in ("cat", "dog") else x.upper() for x in rows[0]], *rows[1:]]
        ),
    ),
    "workbook": (".xlsx", lambda rows: format_workbook([["Image list"], [], *rows])),
}


def write_images(directory, image_directory, contents):
    """Return the expected description of each image."""
    expected = {f"{image_directory}{stem}.png": label for stem, label in LABELS.items()}
    write_files(directory, expected, contents)
    return expected


def read_labels(directory):
    return {file: x.removesuffix(":train") for file, x in describe_images(directory).items()}


@pytest.mark.parametrize("writer_name", WRITERS)
@pytest.mark.parametrize("table_name", TABLES)
def test_table_gives_same_labels_in_every_form(table_name, writer_name, tmp_path):
    (stem, image_directory, rows), (suffix, format_rows) = TABLES[table_name], WRITERS[writer_name]
    expected = write_images(tmp_path, image_directory, {stem + suffix: format_rows(rows)})
    assert read_labels(tmp_path) == expected


def make_task(stem, label):
    results = [{"result": [{"type": "choices", "value": {"choices": [x]}}]} for x in (label, "no")]
    url = f"/data/local-files/?d=shop/{stem.replace(' ', '%20')}.png"
    annotations = [results[0], results[1] | {"was_cancelled": True}]
    return {"id": 1, "data": {"image": url}, "annotations": annotations}


def make_short_task(stem, label):
    image = f"/data/upload/2/deadbeef-{stem.replace(' ', '_')}.png"
    return {"image": image, "id": 1, "choice": {"choices": [label]}}


JSON_FILES = {
    "export.json": json.dumps([make_task(*item) for item in LABELS.items()], indent=1),
    "project-2.json": json.dumps([make_short_task(*item) for item in LABELS.items()]),
    "labels.json": json.dumps(LABELS),
    "metadata.jsonl": "\r\n\r\n".join(
        json.dumps({"file_name": f"{stem}.png", "label": label}) for stem, label in LABELS.items()
    ),
}


@pytest.mark.parametrize("name", JSON_FILES)
def test_json_export_gives_labels(name, tmp_path):
    expected = write_images(tmp_path, "", {name: JSON_FILES[name]})
    assert read_labels(tmp_path) == expected


@pytest.mark.parametrize("valid_name", ["valid", "val"])
def test_table_in_each_split_gives_labels_and_splits(valid_name, tmp_path):
    expected, table = {}, format_csv(TABLES["roboflow"][2])
    for name, split in (("train", "train"), (valid_name, "valid"), ("test", "test")):
        labels = write_images(tmp_path, f"{name}/", {f"{name}/_classes.csv": table})
        expected |= {file: f"{label}:{split}" for file, label in labels.items()}
    assert describe_images(tmp_path) == expected


def test_competition_layout_ignores_test_images_and_sample_submission(tmp_path):
    tables = {
        "train.csv": format_csv(TABLES["ids"][2]),
        "test.csv": "image_id\n3\n4\n",
        "sample_submission.csv": "image_id,breed\n3,cat\n4,cat\n",
    }
    expected = write_images(tmp_path, "train/", tables)
    write_images(tmp_path, "test/", {})
    assert read_labels(tmp_path) == expected


@pytest.mark.parametrize(
    ("test_table", "expected"),
    [
        ("image,label\n2.png,a", {"images/2.png": "a:test"}),
        ("image\n2.png", {}),
        ("image,label\n2.png,", {}),
    ],
)
def test_table_name_gives_split_of_images_in_one_directory(test_table, expected, tmp_path):
    tables = {"train.csv": "image,label\n1.png,a", "test.csv": test_table}
    write_files(tmp_path, ["images/1.png", "images/2.png"], tables)
    assert describe_images(tmp_path) == {"images/1.png": "a:train", **expected}


def test_test_directory_stays_a_split_after_a_class_is_added(tmp_path):
    expected = write_images(tmp_path, "train_images/", {"train.csv": format_csv(TABLES["ids"][2])})
    write_files(tmp_path, ["test_images/9.png", "zebra/8.png"])
    assert read_labels(tmp_path) == expected | {"zebra/8.png": "zebra"}


def test_any_table_applies_if_directories_mix_its_classes(tmp_path):
    expected = {f"shelf{x}/{y}.png": y for x in "12" for y in ("cat", "dog")}
    write_files(
        tmp_path, expected, {"stock.csv": format_csv([("file", "class"), *expected.items()])}
    )
    assert describe_images(tmp_path) == expected


def test_split_column_gives_splits(tmp_path):
    write_files(tmp_path, ["1.png", "2.png"], {"labels.csv": "id,label,set\n1,a,Train\n2,a,TEST"})
    assert describe_images(tmp_path) == {"1.png": "a:train", "2.png": "a:test"}


def test_unusable_rows_are_rejected_with_their_cause(tmp_path):
    rows = "file,label\na/1.png,#N/A\na/2.png,#VALUE!\n3.png,x\nb/1.png,x\na/4.png,#1\n"
    write_files(tmp_path, [*(f"a/{x}.png" for x in "1234"), "b/3.png"], {"labels.csv": rows})
    images = describe_images(tmp_path)
    assert (
        "spreadsheet error #N/A instead of a label in data/labels.csv, line 2" in images["a/1.png"]
    )
    assert "spreadsheet error #VALUE!" in images["a/2.png"]
    assert "line 4 matches both data/a/3.png and data/b/3.png" in images["3.png"]
    assert images["b/1.png"].startswith("no such image")
    assert images["a/4.png"] == "#1"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("train/_annotations.coco.json", '{"images": [], "annotations": []}', "unsupported struct"),
        ("metadata.csv", "file_name,text\ntrain/3.png,a cat\n", "no label column"),
        ("list.csv", "3.png,cat\n4.png,dog\n", "no header"),
        ("list.csv", "file,label\n3.png,é\n".encode("cp1252"), "not UTF-8"),
        ("labels.xls", b"\xd0\xcf", "unsupported format"),
        ("labels.xlsx", b"PK\x03\x04\xff", "corrupt or password-protected"),
        ("annotations.xml", "<annotations/>", "unsupported format"),
        ("export.json", '[{"image": "3.png"', "corrupt or truncated JSON"),
    ],
)
def test_label_file_that_is_not_understood_raises(name, content, message, tmp_path):
    write_images(tmp_path, "train/", {name: content})
    write_images(tmp_path, "test/", {})
    with pytest.raises(HffslError, match=f"data/{name}: {message}"):
        read_layout(tmp_path)


def test_unrelated_tables_do_not_affect_class_directories(tmp_path):
    contents = {
        "predictions.csv": "file,label\ncat/1.png,dog\n",
        "prices.xlsx": format_workbook([["item", "price"]]),
        "labels.txt": "cat\ndog\n",
        "metadata.csv": "file_name,text\ncat/1.png,a cat\n",
        "cat/metadata.csv": "file_name,license\n1.png,CC0\n2.png,CC0\n",
        "label_map.csv": "index,label\n0,cat\n1,dog\n",
        "cat/1.json": "{}",
    }
    write_files(tmp_path, ["cat/1.png", "dog/1.png"], contents)
    assert describe_images(tmp_path) == {"cat/1.png": "cat", "dog/1.png": "dog"}
    assert read_layout(tmp_path).ignored.total() == len(contents)
