"""Synthetic drawings, in any number: a class is two strokes, and each image adds jitter to them."""

import io
import json
import tarfile
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

IMAGE_SIZE = 32

type Member = tuple[str, bytes]
"""A file's relative path and content."""


def render_drawing(label: int, index: int) -> bytes:
    """Return image number `index` of the class `label` as a PNG file."""
    strokes = np.random.default_rng(label).uniform(4, IMAGE_SIZE - 4, (2, 8))
    strokes += np.random.default_rng([label, 1 + index]).normal(0, 0.9, strokes.shape)
    image, file = Image.new("L", (IMAGE_SIZE, IMAGE_SIZE), 255), io.BytesIO()
    for stroke in strokes:
        ImageDraw.Draw(image).line(stroke.tolist(), fill=0, width=2)
    image.save(file, "PNG")
    return file.getvalue()


def generate_class_files(labels: Iterable[int], images_per_class: int) -> Iterator[Member]:
    """Yield `images_per_class` images for each of `labels`, in one directory per class."""
    for label in labels:
        for index in range(images_per_class):
            yield f"class-{label:06}/{index}.png", render_drawing(label, index)


def write_zip(file: Path, members: Iterable[Member]) -> Path:
    """Write `members` to the zip archive `file`, and return `file`."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in members:
            archive.writestr(name, content)
    return file


def write_directory(directory: Path, members: Iterable[Member]) -> Path:
    """Write `members` as files below `directory`, and return `directory`."""
    for name, content in members:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)
    return directory


def write_tar(file: Path, members: Iterable[Member]) -> Path:
    """Write `members` to the tar.gz archive `file`, and return `file`."""
    with tarfile.open(file, "w:gz") as archive:
        for name, content in members:
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return file


def convert_to_labels_csv(images: list[Member]) -> Iterator[Member]:
    """Yield `images` in one directory, with their classes in labels.csv."""
    rows = [f"{name.replace('/', '-')},{name.partition('/')[0]}\n" for name, _ in images]
    yield "labels.csv", "".join(["file,label\n", *rows]).encode()
    yield from ((name.replace("/", "-"), content) for name, content in images)


def convert_to_tiny_imagenet(images: list[Member]) -> Iterator[Member]:
    """Yield `images` in the Tiny ImageNet format."""
    wnids = [f"n{_parse_label(name):08}" for name, _ in images]
    yield "wnids.txt", "\n".join(sorted({*wnids})).encode()
    for index, (wnid, (_, content)) in enumerate(zip(wnids, images, strict=True)):
        yield f"train/{wnid}/images/{wnid}_{index}.JPEG", content


def convert_to_fungi(images: list[Member]) -> Iterator[Member]:
    """Yield `images` in the FGVCx Fungi format."""
    labels = [_parse_label(name) for name, _ in images]
    files = [f"images/{label}_Genus_species/{index}.JPG" for index, label in enumerate(labels)]
    annotations = {
        "categories": [{"id": label, "name": f"Species {label}"} for label in sorted({*labels})],
        "images": [{"id": index, "file_name": file} for index, file in enumerate(files)],
        "annotations": [
            {"id": index, "image_id": index, "category_id": label}
            for index, label in enumerate(labels)
        ],
    }
    yield "train.json", json.dumps(annotations).encode()
    yield from zip(files, (content for _, content in images), strict=True)


def convert_to_imagenet64(images: list[Member]) -> Iterator[Member]:
    """Yield `images` in the ImageNet64 format, which limits the labels to 1,000 by a modulo."""
    planes = [Image.open(io.BytesIO(content)).resize((64, 64)) for _, content in images]
    rows = np.tile(np.stack(planes).reshape(len(images), -1), 3)
    batch = io.BytesIO()
    np.savez(batch, data=rows, labels=[1 + _parse_label(name) % 1000 for name, _ in images])
    yield "train_data_batch_1.npz", batch.getvalue()
    lines = (f"n{label:08} {label} name\n" for label in range(1, 1001))
    yield "map_clsloc.txt", "".join(lines).encode()


def _parse_label(name: str) -> int:
    return int(name.partition("/")[0].removeprefix("class-"))
