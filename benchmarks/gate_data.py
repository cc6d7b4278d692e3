"""The images and the champions of benchmarks/gate.py."""

import io
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from PIL import Image, PngImagePlugin

from hffsl.config.schema import Params
from hffsl.data.discovery import ImageFile, walk_images
from hffsl.data.image_cache import ImageCache
from hffsl.imaging.decode import Preprocessing
from hffsl.utils.hashing import compute_digest

SPARE_IMAGE_COUNT = 5
GENERATED_IMAGE_COUNT = 100
JPEG_QUALITY = 75
# One in this many classes of a champion has an extra, mislabeled image.
CLASSES_PER_MISLABELED_IMAGE = 12


class ImagePool:
    """The images of some archives, with JPEG copies, noise and blank images, decoded once."""

    def __init__(self, archives: list[Path], params: Params, cache_directory: Path) -> None:
        self._cache = ImageCache(cache_directory, Preprocessing(**params.image.model_dump()))
        files = [(a.stem, file) for a in archives for file in walk_images(a, a.name)]
        digests = self._add_contents([file.content for _, file in files])
        self._contents = {d: file.content for d, (_, file) in zip(digests, files, strict=True)}
        self._jpeg_digests: dict[str, str] = {}
        labels: dict[tuple[str, ...], str] = {}
        rows = [(archive, _get_label(file, labels)) for archive, file in files]
        images = pd.DataFrame(rows, columns=["archive", "label"]).assign(digest=digests)
        self.images = images.drop_duplicates("digest").sort_values("digest", ignore_index=True)
        shape = (GENERATED_IMAGE_COUNT, 64, 64, 3)
        noise = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
        self.noise_digests = self._add_contents([_encode(Image.fromarray(x), "PNG") for x in noise])
        self.blank_digests = self._add_contents([*map(_encode_blank, range(GENERATED_IMAGE_COUNT))])

    def convert_to_jpeg(self, images: pd.DataFrame) -> pd.DataFrame:
        """Return `images` with the digests of copies that are saved as JPEG."""
        missing = [digest for digest in images["digest"] if digest not in self._jpeg_digests]
        originals = (Image.open(io.BytesIO(self._contents[d])).convert("RGB") for d in missing)
        contents = [_encode(image, "JPEG", quality=JPEG_QUALITY) for image in originals]
        self._jpeg_digests |= zip(missing, self._add_contents(contents), strict=True)
        return images.assign(digest=[self._jpeg_digests[digest] for digest in images["digest"]])

    def _add_contents(self, contents: list[bytes]) -> list[str]:
        entries = self._cache.add_files(ImageFile("image.png", (), content) for content in contents)
        return [entry.digest for entry in entries]


class Catalog(NamedTuple):
    """The first four fields of `Changes`."""

    images: pd.DataFrame
    spare_images: pd.DataFrame
    unseen_images: pd.DataFrame
    editable_labels: list[str]


def split_classes(images: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the development and the test images: the two archives, or else halves by hash."""
    if images["archive"].nunique() == 2:
        is_development = images["archive"] == images["archive"].min()
    else:
        labels = sorted(images["label"].unique(), key=lambda label: compute_digest([label]))
        is_development = images["label"].isin(labels[: len(labels) // 2])
    return images[is_development], images[~is_development]


def sample_catalog(
    images: pd.DataFrame,
    filler: pd.DataFrame,
    class_count: int,
    shots: int,
    random: np.random.Generator,
) -> Catalog:
    """Sample a champion's dataset from `images`, of whose classes a third or more stay unseen.

    Classes of `filler` complete the `class_count`. No change selects them.
    """
    images = images.groupby("label").head(shots + SPARE_IMAGE_COUNT)
    labels = random.permutation(images["label"].unique())
    labels = labels[: min(class_count, len(labels) * 2 // 3)].tolist()
    filler_labels = random.permutation(filler["label"].unique())[: class_count - len(labels)]
    filler = filler[filler["label"].isin(filler_labels)].groupby("label").head(shots)
    own = images[images["label"].isin(labels)].sample(frac=1, random_state=random)
    groups = own.groupby("label")
    # Where classes have no more than `shots` images, a fifth of them still keep spare ones.
    sizes = groups["digest"].transform("size") - SPARE_IMAGE_COUNT
    counts = sizes.clip(upper=shots).where(own["label"].isin(labels[::5]), shots)
    used, spare = own[groups.cumcount() < counts], own[groups.cumcount() >= counts]
    mislabeled = spare.sample(len(labels) // CLASSES_PER_MISLABELED_IMAGE, random_state=random)
    wrong_labels = [
        random.choice([x for x in labels if x != label]) for label in mislabeled["label"]
    ]
    dataset = pd.concat([used, filler, mislabeled], ignore_index=True)
    dataset = dataset.assign(source=dataset["label"])
    dataset.loc[len(dataset) - len(mislabeled) :, "label"] = wrong_labels
    unseen = images[~images["label"].isin(labels)]
    return Catalog(dataset, spare.drop(mislabeled.index), unseen, labels)


def _get_label(file: ImageFile, labels: dict[tuple[str, ...], str]) -> str:
    """Merge a class's directories in train/ and test/, whose parents may differ, via `labels`."""
    root, *others = file.directories
    if root not in ("train", "test"):
        return "/".join(file.directories)
    return labels.setdefault(file.directories[-1:], "/".join(others))


def _encode(image: Image.Image, image_format: str, **options: object) -> bytes:
    image.save(file := io.BytesIO(), image_format, **options)
    return file.getvalue()


def _encode_blank(index: int) -> bytes:
    """Return a white image whose bytes depend on `index`. A constant one would be rejected."""
    (metadata := PngImagePlugin.PngInfo()).add_text("index", str(index))
    (image := Image.new("L", (64, 64), 255)).putpixel((0, 0), 0)
    return _encode(image, "PNG", pnginfo=metadata)
