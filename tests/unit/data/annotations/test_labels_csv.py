"""labels.csv in the dialects and encodings that editors and spreadsheets write."""

import zipfile
from functools import partial

import pytest

from hffsl.config.io import write_params
from hffsl.config.schema import Params
from hffsl.data.annotations.resolve import resolve_layout
from hffsl.data.discovery import find_sources, walk_images
from hffsl.data.image_cache import ImageCache
from hffsl.data.index import build_dataset_index, filter_valid_images, get_rejected_files
from hffsl.errors import HffslError
from hffsl.imaging.decode import Preprocessing
from hffsl.workspace.paths import Workspace
from tests.support.datasets import find_present_classes
from tests.support.images import encode_image, make_drawing, write_class

LABELS = {"1.png": "007", "2.png": "NA", "é 3.png": "crème, brûlée"}
VALID_CSV = 'file,label\n1.png,007\n2.png,NA\né 3.png,"crème, brûlée"\n'


@pytest.fixture
def flat_workspace(tmp_path):
    """The files of `LABELS` directly in data/, with no class directories."""
    workspace = Workspace(tmp_path)
    workspace.data.mkdir()
    write_params(Params(), workspace.params_file)
    for file_name in LABELS:
        make_drawing(file_name, 0).save(workspace.data / file_name)
    return workspace


def scan_dataset(workspace, csv_content=None):
    """Write `csv_content`, if given, to data/labels.csv, and return the dataset index."""
    if csv_content is not None:
        csv_bytes = csv_content if isinstance(csv_content, bytes) else csv_content.encode()
        (workspace.data / "labels.csv").write_bytes(csv_bytes)
    list_sources = partial(find_sources, workspace.data, "data")
    cache = ImageCache(workspace.cache, Preprocessing(16, False, "pad"), list_sources)
    return build_dataset_index(resolve_layout(cache.scan_sources()).images, None)


def get_labels(dataset_index):
    rows = filter_valid_images(dataset_index).itertuples()
    return {row.file.removeprefix("data/"): row.label for row in rows}


@pytest.mark.parametrize(
    "csv_content",
    [
        VALID_CSV,
        "\ufeff" + VALID_CSV.replace("\n", "\r\n"),
        VALID_CSV.replace("\n", "\r"),
        "sep=;\nfile;label\n1.png;007\n2.png;NA\né 3.png;crème, brûlée",
        "file\tlabel\n1.png\t007\n2.png\tNA\né 3.png\tcrème, brûlée\n",
        'Stock,,\n\n"Class", Filename ,N\n007,1.png,x\n,,\nNA ,.\\2.PNG\n"crème, brûlée",é 3.png,',
        VALID_CSV.replace("é", "e\u0301") + "1.png,007\nfile,label\n",
    ],
    ids=["lf", "bom-crlf", "cr", "semicolons", "tabs", "irregular", "nfd-and-duplicate-rows"],
)
def test_build_dataset_index_reads_labels_from_csv(csv_content, flat_workspace):
    dataset_index = scan_dataset(flat_workspace, csv_content)
    assert get_labels(dataset_index) == LABELS
    assert get_rejected_files(dataset_index) == []
    assert find_present_classes(flat_workspace) == set(LABELS.values())


def test_build_dataset_index_relabels_images_after_csv_edit(flat_workspace):
    scan_dataset(flat_workspace, VALID_CSV)
    dataset_index = scan_dataset(flat_workspace, VALID_CSV.replace("007", "008"))
    assert get_labels(dataset_index)["1.png"] == "008"


def test_csv_in_archive_inherits_role_and_does_not_affect_class_directories(tmp_path):
    workspace = Workspace(tmp_path)
    write_class(workspace.data / "base", "directory", image_count=1)
    with zipfile.ZipFile(workspace.data / "base/set.zip", "w") as archive:
        archive.writestr("set/Labels.CSV", "file,label\nimages/1.png,val\n")
        archive.writestr("set/images/1.png", encode_image(make_drawing("x", 0)))
        archive.writestr("set/images/2.png", encode_image(make_drawing("x", 1)))
    rows = filter_valid_images(scan_dataset(workspace))[["role", "label"]].to_numpy().tolist()
    assert rows == [["base", "directory"], ["base", "val"]]


def test_directory_below_csv_is_class_only_inside_role_directory(flat_workspace):
    write_class(flat_workspace.data, "other", image_count=1)
    write_class(flat_workspace.data / "novel", "later", image_count=1)
    dataset_index = scan_dataset(flat_workspace, VALID_CSV)
    assert get_labels(dataset_index) == LABELS | {"novel/later/0.png": "later"}
    assert get_rejected_files(dataset_index) == [("data/other/0.png", "not in data/labels.csv")]


def test_build_dataset_index_rejects_conflicting_unlabeled_and_missing_files(flat_workspace):
    csv_content = "file,label\n1.png,a\n2.png,\n1.png,b\nmissing.png,a\n"
    dataset_index = scan_dataset(flat_workspace, csv_content)
    reasons = dict(get_rejected_files(dataset_index))
    assert get_labels(dataset_index) == {}
    assert (
        "'a' in data/labels.csv, line 2, but 'b' in data/labels.csv, line 4"
        in reasons["data/1.png"]
    )
    assert reasons["data/2.png"] == "empty label in data/labels.csv, line 3"
    assert reasons["data/é 3.png"] == "not in data/labels.csv"
    assert reasons["data/missing.png"] == "no such image, but listed in data/labels.csv, line 5"


@pytest.mark.parametrize(
    ("csv_content", "message"),
    [
        ("1.png,007\n", "labels.csv: no header"),
        ("", "labels.csv: no header"),
        (VALID_CSV.replace('"', ""), "labels.csv, line 4: more fields than the header"),
        (VALID_CSV.replace("007", '"007'), "labels.csv, line 2: .*check its quotes"),
        (VALID_CSV.encode("cp1252"), "labels.csv: not UTF-8"),
        (VALID_CSV.encode("utf-16"), "labels.csv: not UTF-8"),
    ],
    ids=["no-header", "empty", "extra-field", "unclosed-quote", "cp1252", "utf-16"],
)
def test_scan_sources_raises_for_malformed_csv(csv_content, message, flat_workspace):
    with pytest.raises(HffslError, match=message):
        scan_dataset(flat_workspace, csv_content)


def test_walk_images_ignores_labels_csv(flat_workspace):
    (flat_workspace.data / "labels.csv").write_text("invalid")
    file_names = [file.name for file in walk_images(flat_workspace.data, "d")]
    assert file_names == [f"d/{name}" for name in LABELS]
