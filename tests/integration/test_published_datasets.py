"""ImageNet, Tiny ImageNet, ImageNet64 and Fungi, from their published formats to the split."""

import json
import pickle
import shutil
import tarfile
from functools import partial

import numpy as np
import pandas as pd
import pytest

from hffsl.data.split import count_classes
from hffsl.errors import HffslError
from hffsl.imaging.decode import Preprocessing
from hffsl.pipeline.artifacts import open_dataset
from hffsl.pipeline.scaffold import create_workspace
from hffsl.workspace.paths import Workspace
from tests.support.datasets import (
    WNID_ROLES,
    archive_directory,
    compute_split,
    create_preset_workspace,
    find_present_classes,
    read_rejections,
    serve_class_map,
    write_fungi,
    write_imagenet64,
    write_noise_image,
    write_tiny_imagenet,
)

WNIDS = list(WNID_ROLES)
FUNGI_LABELS = [
    "Amanita phalloides var. phalloides (12)",
    "Inocybe rimosa (3)",
    "Inocybe rimosa (7)",
]


@pytest.fixture(autouse=True)
def server_directory(tmp_path):
    with serve_class_map(tmp_path / "server") as directory:
        yield directory


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source").mkdir()
    return tmp_path / "source"


@pytest.fixture
def make_workspace(tmp_path):
    return partial(create_preset_workspace, tmp_path / "new")


def count_images_by_class(split):
    return split.groupby("label").size().to_dict()


def assert_imagenet_split(workspace):
    """Assert that the split has 3 images of each class in `WNID_ROLES`, and no rejected file."""
    split = compute_split(workspace)
    assert dict(zip(split["label"], split["role"], strict=True)) == WNID_ROLES
    assert count_images_by_class(split) == dict.fromkeys(WNIDS, 3)
    assert read_rejections(workspace) == []
    served_classes = find_present_classes(workspace)
    assert served_classes == {wnid for wnid, role in WNID_ROLES.items() if role != "val"}


def zip_batches(directory):
    for batch_file in list(directory.glob("*.npz")):
        batch_directory = directory / f"Imagenet64_{batch_file.stem}_npz"
        batch_directory.mkdir()
        shutil.move(batch_file, batch_directory)
        archive_directory(batch_directory, batch_directory)


def test_create_workspace_imports_tiny_imagenet_zip(source, tmp_path):
    dataset_root = write_tiny_imagenet(source / "tiny-imagenet-200")
    archive = archive_directory(dataset_root, dataset_root)
    create_workspace(tmp_path / "new", "tiny-imagenet", archive)
    assert_imagenet_split(Workspace(tmp_path / "new"))


@pytest.mark.parametrize("subdirectory", [".", "tiny-imagenet-200"])
def test_tiny_imagenet_val_images_get_annotated_labels(subdirectory, source, make_workspace):
    write_tiny_imagenet(source / subdirectory)
    workspace = make_workspace("tiny-imagenet", source)
    assert_imagenet_split(workspace)
    labels = pd.read_parquet(workspace.dataset_index).set_index("file")["label"]
    assert labels[labels.index.str.endswith("val_2.JPEG")].tolist() == [WNIDS[2]]


def test_tiny_imagenet_accepts_val_images_in_class_directories(source, make_workspace):
    write_tiny_imagenet(source)
    for index, wnid in enumerate(WNIDS):
        (source / "val" / wnid).mkdir()
        shutil.move(source / f"val/images/val_{index}.JPEG", source / "val" / wnid)
    assert_imagenet_split(make_workspace("tiny-imagenet", source))


def test_tiny_imagenet_in_base_directory_provides_base_classes(make_workspace):
    workspace = make_workspace("drawings")
    write_tiny_imagenet(workspace.data / "base/tiny")
    write_noise_image(workspace.data / "base/tiny/val/images/unlisted.JPEG")
    write_noise_image(workspace.data / "novel/test/images/0.png")
    assert count_classes(compute_split(workspace)) == {"base": 4, "novel": 1, "val": 0}
    assert read_rejections(workspace) == [
        ("data/base/tiny/val/images/unlisted.JPEG", "not in data/base/tiny/val/val_annotations.txt")
    ]


def test_tiny_imagenet_duplicates_are_rejected_and_roles_are_unchanged(source, make_workspace):
    dataset_root = write_tiny_imagenet(source / "tiny-imagenet-200", train_count=10)
    train_files = sorted(dataset_root.glob(f"train/{WNIDS[0]}/images/*"))
    other_class_file = dataset_root / f"train/{WNIDS[1]}/images/{WNIDS[1]}_0.JPEG"
    shutil.copyfile(train_files[0], train_files[1])
    shutil.copyfile(train_files[2], dataset_root / "val/images/val_0.JPEG")
    shutil.copyfile(train_files[3], other_class_file)

    workspace = make_workspace("tiny-imagenet", archive_directory(dataset_root, dataset_root))
    split = compute_split(workspace)
    assert count_classes(split) == {"base": 1, "novel": 2, "val": 1}
    reasons = [reason for _, reason in read_rejections(workspace)]
    assert len(reasons) == 3
    assert all(reason.startswith("the same bytes as") for reason in reasons)
    assert len(split) + len(reasons) == 4 * (10 + 1)


@pytest.mark.parametrize("is_archived", [False, True], ids=["directories", "archives"])
@pytest.mark.parametrize(
    "parent_names",
    [["."] * 3, ["train", "train", "val"], ["CLS-LOC/train", "CLS-LOC/val", "CLS-LOC/val"]],
    ids=["flat", "train and val", "CLS-LOC"],
)
def test_imagenet_subsets_are_merged_by_class(parent_names, is_archived, source, make_workspace):
    for wnid in WNIDS:
        for index, parent_name in enumerate(parent_names):
            write_noise_image(source / parent_name / wnid / f"{index}.JPEG")
    if is_archived:
        for class_directory in list(source.rglob("n0*")):
            shutil.make_archive(class_directory, "tar", class_directory)
            shutil.rmtree(class_directory)
    assert_imagenet_split(make_workspace("tiny-imagenet", source))


def test_wnid_only_in_val_directory_keeps_val_role(make_workspace):
    workspace = make_workspace("drawings")
    for wnid, role in WNID_ROLES.items():
        write_noise_image(workspace.data / role / wnid / "0.png")
    assert count_classes(compute_split(workspace)) == {"base": 1, "novel": 2, "val": 1}


def test_imagenet64_preserves_pixels_and_labels(source, make_workspace):
    val_rows = write_imagenet64(source)
    workspace = make_workspace("imagenet64", source)
    assert_imagenet_split(workspace)
    dataset_index = pd.read_parquet(workspace.dataset_index).set_index("file")
    val_images = dataset_index.loc[[f"data/val_data.npz/{index}" for index in range(4)]]
    assert val_images["label"].tolist() == WNIDS
    image_cache = open_dataset(workspace).open_images(Preprocessing(64, True, "crop"))
    pixels, indices = image_cache.locate_images(val_images["digest"].tolist())
    assert np.array_equal(pixels[indices].transpose(0, 3, 1, 2), val_rows.reshape(-1, 3, 64, 64))


def test_imagenet64_import_extracts_batches_and_downloads_class_map(
    source, server_directory, make_workspace
):
    write_imagenet64(source)
    zip_batches(source)
    shutil.move(source / "map_clsloc.txt", server_directory)
    (source / "val_data").write_bytes(pickle.dumps({}))
    workspace = make_workspace("imagenet64", source)
    file_names = {file.name for file in workspace.data.iterdir()}
    assert file_names == {"map_clsloc.txt", "train_data_batch_1.npz", "val_data.npz"}
    assert_imagenet_split(workspace)


def test_imagenet64_import_accepts_single_batch_with_sibling_class_map(source, make_workspace):
    write_imagenet64(source)
    workspace = make_workspace("imagenet64", source / "val_data.npz")
    assert count_images_by_class(compute_split(workspace)) == dict.fromkeys(WNIDS, 1)


def test_validate_reads_zipped_batches_and_requires_class_map(make_workspace):
    workspace = make_workspace("imagenet64")
    write_imagenet64(workspace.data)
    zip_batches(workspace.data)
    assert_imagenet_split(workspace)
    (workspace.data / "map_clsloc.txt").unlink()
    with pytest.raises(HffslError, match=r"\.npz: .* put map_clsloc\.txt in the same directory"):
        compute_split(workspace)


def test_validate_raises_for_pickled_batch(make_workspace):
    workspace = make_workspace("imagenet64")
    workspace.data.mkdir()
    (workspace.data / "train_data_batch_1").write_bytes(pickle.dumps({"labels": [1]}))
    with pytest.raises(HffslError, match=r"train_data_batch_1: a pickled batch.* npz form"):
        compute_split(workspace)


@pytest.mark.parametrize(
    "corrupt_bytes",
    [lambda content: content[:-99], lambda content: content[:500] + bytes(9) + content[509:]],
    ids=["truncated", "overwritten"],
)
def test_validate_raises_for_corrupt_batch(corrupt_bytes, make_workspace):
    workspace = make_workspace("imagenet64")
    write_imagenet64(workspace.data)
    batch_file = workspace.data / "train_data_batch_1.npz"
    batch_file.write_bytes(corrupt_bytes(batch_file.read_bytes()))
    with pytest.raises(HffslError, match=r"^data/train_data_batch_1\.npz: corrupt"):
        compute_split(workspace)


@pytest.mark.parametrize("is_archived", [False, True], ids=["directories", "archives"])
def test_fungi_species_are_distinguished_by_category_id(is_archived, source, make_workspace):
    write_fungi(source)
    write_noise_image(source / "test/0.JPG")
    if is_archived:
        archive_directory(source / "images", source / "fungi_train_val", "gztar")
        archive_directory(source / "test", source / "fungi_test", "gztar")
        with tarfile.open(source / "train_val_annotations.tar.gz", "w:gz") as archive:
            for annotation_file in list(source.glob("*.json")):
                archive.add(annotation_file, annotation_file.name)
                annotation_file.unlink()
    workspace = make_workspace("fungi", source)
    assert count_images_by_class(compute_split(workspace)) == dict.fromkeys(FUNGI_LABELS, 3)
    assert read_rejections(workspace) == []
    dataset_index = pd.read_parquet(workspace.dataset_index)
    files = dataset_index.loc[dataset_index["label"] == "Inocybe rimosa (7)", "file"]
    assert files.str.contains("/12_Inocybe").all()


def test_fungi_accepts_one_annotation_file_and_stripped_directory_names(source, make_workspace):
    write_fungi(source)
    (source / "train.json").unlink()
    [padded_directory] = source.glob("images/* ")
    padded_directory.rename(str(padded_directory).strip())
    write_noise_image(source / "novel/Morel/0.png")
    split = compute_split(make_workspace("fungi", source))
    assert count_images_by_class(split) == dict.fromkeys([*FUNGI_LABELS, "Morel"], 1)


def test_validate_rejects_missing_and_unannotated_fungi_images(source, make_workspace):
    class_directory = write_fungi(source) / "images/12_Inocybe_rimosa"
    (class_directory / "val0.JPG").rename(class_directory / "other.JPG")
    workspace = make_workspace("fungi", source)
    with pytest.raises(HffslError, match="2 of 10 images would be rejected"):
        compute_split(workspace)
    assert read_rejections(workspace) == [
        ("data/images/12_Inocybe_rimosa/other.JPG", "not in train.json or val.json"),
        ("data/images/12_Inocybe_rimosa/val0.JPG", "no such image, but annotated"),
    ]


def test_fungi_preset_splits_1394_categories_into_published_counts(source, make_workspace):
    names = [f"Genus species{index}" for index in range(1392)]
    names += names[:2]
    category_ids = np.random.default_rng(0).permutation(1394).tolist()
    categories, expected_labels = {}, []
    for index, (category_id, name) in enumerate(zip(category_ids, names, strict=True)):
        raw_name = name.replace(" ", "  ") + " " if index % 100 == 5 else name
        categories[category_id] = (raw_name, f"{10000 + index}_{raw_name}")
        expected_labels.append(f"{name} ({category_id})")

    split = compute_split(make_workspace("fungi", write_fungi(source, categories)))
    assert count_classes(split) == {"base": 632, "novel": 674, "val": 88}
    assert count_images_by_class(split) == dict.fromkeys(expected_labels, 3)


def test_validate_tolerates_unrelated_files_with_dataset_file_names(workspace):
    rows = np.zeros((2, 12288), np.uint8)
    (workspace.data / "train.json").write_bytes(b"\xff\xfe{")
    (workspace.data / "val.json").write_text('{"annotations": [{"category_id": 1, "bbox": []}]}')
    (workspace.data / "val_data").write_text("notes")
    (workspace.data / "map_clsloc.txt").write_text("notes")
    np.savez(workspace.data / "features.npz", features=rows)
    assert count_classes(compute_split(workspace)) == {"base": 24, "novel": 12, "val": 3}
    assert read_rejections(workspace) == []

    coco_annotations = {
        "images": [{"id": 1, "file_name": "0.png"}],
        "categories": [{"id": 1, "name": "a"}],
        "annotations": [{"image_id": 1, "category_id": 1}],
    }
    (workspace.data / "val.json").write_text(json.dumps(coco_annotations))
    np.savez(workspace.data / "val_data.npz", x=rows)
    assert count_classes(compute_split(workspace)) == {"base": 24, "novel": 12, "val": 3}
    assert "val_data.npz,not an ImageNet64 batch" in workspace.rejected.read_text()
