"""Small synthetic datasets in the published formats, and the stages that index and split them."""

import csv
import hashlib
import json
import shutil
import zipfile
import zlib
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
from PIL import Image

from hffsl.config.io import load_preset, write_params
from hffsl.data.discovery import parse_role_and_label, walk_images
from hffsl.data.sources import imagenet, omniglot
from hffsl.pipeline.runner import run_stage
from hffsl.pipeline.scaffold import fill_data
from hffsl.tracking.pending import find_pending_changes
from hffsl.workspace.paths import Workspace
from tests.support.file_server import serve_directory
from tests.support.images import encode_image, make_drawing

# Teapot, tench, pizza and goldfish. Unsorted, as in map_clsloc.txt.
WNID_ROLES = {"n04398044": "base", "n01440764": "novel", "n07873807": "val", "n01443537": "novel"}
# The name and the directory of each category ID. As in the published annotations, a name repeats,
# a name has trailing white space, and a directory's numeric prefix is not the ID.
FUNGI_CATEGORIES = {
    7: ("Inocybe rimosa", "12_Inocybe_rimosa"),
    12: ("Amanita phalloides var. phalloides ", "7_Amanita_phalloides var. phalloides "),
    3: ("Inocybe rimosa", "15_Inocybe_rimosa"),
}


def create_preset_workspace(root, preset, source=None):
    """Write params.yaml and data/ as `hffsl init` does, with no git or DVC repository."""
    workspace = Workspace(root)
    root.mkdir()
    write_params(load_preset(preset), workspace.params_file)
    if source:
        fill_data(workspace, preset, source)
    return workspace


def compute_split(workspace):
    """Run `validate` and `split` with the workspace's params.yaml, and return the split."""
    run_stage("validate", workspace)
    run_stage("split", workspace)
    return pd.read_parquet(workspace.split)


def read_rejections(workspace):
    """Return the (file, reason) rows of rejected.csv, in order."""
    with workspace.rejected.open(encoding="utf-8", newline="") as file:
        return [(row["file"], row["reason"]) for row in csv.DictReader(file)]


def write_noise_image(path):
    """Write 8 x 6 random pixels, seeded by the last three components of `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    seed = zlib.crc32("/".join(path.parts[-3:]).encode())
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)).save(path)


def archive_directory(directory, base_name, archive_format="zip"):
    """Replace `directory` with an archive that contains it, and return the archive's path."""
    archive = shutil.make_archive(base_name, archive_format, directory.parent, directory.name)
    shutil.rmtree(directory)
    return Path(archive)


def write_tiny_imagenet(root, train_count=2):
    """Write `train_count` train images, one val image and one test image per class."""
    annotations = []
    for class_index, wnid in enumerate(WNID_ROLES):
        for image_index in range(train_count):
            write_noise_image(root / f"train/{wnid}/images/{wnid}_{image_index}.JPEG")
        (root / f"train/{wnid}/{wnid}_boxes.txt").write_text(f"{wnid}_0.JPEG\t0\t0\t5\t5\n")
        write_noise_image(root / f"val/images/val_{class_index}.JPEG")
        write_noise_image(root / f"test/images/test_{class_index}.JPEG")
        annotations.append(f"val_{class_index}.JPEG\t{wnid}\t0\t0\t5\t5\n")
    (root / "val/val_annotations.txt").write_text("".join(annotations))
    (root / "wnids.txt").write_text("\n".join(WNID_ROLES))
    return root


def write_imagenet64(root):
    """Write two train images and one val image per class. Return the (4, 12288) val rows."""
    root.mkdir(exist_ok=True)
    rows = np.random.default_rng(0).integers(0, 256, (12, 12288), np.uint8)
    labels = [1, 2, 3, 4]
    np.savez(root / "train_data_batch_1.npz", data=rows[:8], labels=2 * labels, mean=rows.mean(0))
    np.savez_compressed(root / "val_data.npz", data=rows[8:], labels=labels)
    lines = [f"{wnid} {label} some_name\n" for label, wnid in enumerate(WNID_ROLES, start=1)]
    (root / "map_clsloc.txt").write_text("".join(lines))
    return rows[8:]


@contextmanager
def serve_class_map(directory):
    """Create `directory`, and make the product download map_clsloc.txt from it."""
    directory.mkdir()
    with (
        serve_directory(directory) as base_url,
        patch.object(imagenet, "CLASS_MAP_URL", f"{base_url}/map_clsloc.txt"),
    ):
        yield directory


def write_fungi(root, categories=FUNGI_CATEGORIES):
    """Write two images in train.json and one in val.json per category."""
    for subset, image_count in (("train", 2), ("val", 1)):
        images = [
            (category_id, f"images/{directory_name}/{subset}{index}.JPG")
            for category_id, (_, directory_name) in categories.items()
            for index in range(image_count)
        ]
        for _, file_name in images:
            write_noise_image(root / file_name)
        # Image IDs are not list indices, and the declared image sizes are wrong.
        content = {
            "annotations": [
                {"id": index, "image_id": 9000 - index, "category_id": category_id}
                for index, (category_id, _) in enumerate(images)
            ][::-1],
            "categories": [
                {"id": category_id, "name": name} for category_id, (name, _) in categories.items()
            ],
            "images": [
                {"id": 9000 - index, "file_name": file_name, "width": 0, "height": 99999}
                for index, (_, file_name) in enumerate(images)
            ],
        }
        (root / f"{subset}.json").write_text(json.dumps(content))
    return root


def write_omniglot(root, monkeypatch):
    """Write both archives with two characters each, and patch `omniglot.SUBSETS` to match."""
    root.mkdir()
    subsets = []
    for subset in omniglot.SUBSETS:
        archive_path = root / f"{subset.name}.zip"
        with zipfile.ZipFile(archive_path, "w") as archive:
            for index in range(40):
                name = f"{subset.name}/{subset.role}_abc/character{index // 20}/{index}.png"
                archive.writestr(name, encode_image(make_drawing(name, 0)))
        md5 = hashlib.md5(archive_path.read_bytes(), usedforsecurity=False).hexdigest()
        subsets.append(subset._replace(class_count=2, md5=md5))
    monkeypatch.setattr(omniglot, "SUBSETS", subsets)
    return root


def read_images_by_role(data_directory):
    """Return `{role: {label: [content of each image]}}` for `data_directory`."""
    images = {}
    for file in walk_images(data_directory, "data"):
        role, label = parse_role_and_label(file.directories)
        images.setdefault(role, {}).setdefault(label, []).append(file.content)
    return images


def find_present_classes(workspace):
    """Return the classes that `hffsl status` lists as new when there is no champion."""
    changes = find_pending_changes(workspace, None)
    return {change.label for change in changes}
