"""Plants each kind of fault that `hffsl audit` reports in a sample of a dataset."""

import io
import random
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageEnhance, ImageFilter

LABEL_ERROR_FRACTION = 0.05
COPY_COUNT = 24
DEGRADED_COUNT = 9
OUTLIER_COUNT = 6
CLASS_FAULT_COUNT = 4


class Sample(NamedTuple):
    file: str
    label: str
    content: bytes


type Trial = tuple[list[Sample], set[frozenset[str]]]
"""A dataset, and its faults. A fault is a file or a class, or a pair of them."""


@dataclass
class Planter:
    """Samples `shots` of each class's files, and plants faults in them, determined by `seed`."""

    files_by_class: dict[str, list[Path]]
    foreign_files: list[Path]
    shots: int
    seed: int

    def __post_init__(self) -> None:
        generator = self._create_generator("order")
        self._pools = {
            label: [
                Sample(str(file), label, file.read_bytes())
                for file in generator.sample(files, len(files))[: 2 * self.shots]
            ]
            for label, files in self.files_by_class.items()
        }
        self.samples = [sample for pool in self._pools.values() for sample in pool[: self.shots]]

    def plant_faults(self, kind: str) -> Trial:
        """Return the sample with faults of `kind`, or with none for "unmodified"."""
        if kind == "unmodified":
            return self.samples, set()
        return getattr(self, f"_plant_{kind}")(self._create_generator(kind))

    def _create_generator(self, purpose: str) -> random.Random:
        return random.Random(f"{purpose} {self.shots} {self.seed}")  # noqa: S311

    def _choose_other_label(self, generator: random.Random, label: str) -> str:
        return generator.choice([other for other in self._pools if other != label])

    def _replace_samples(self, changed: list[Sample]) -> Trial:
        by_file = {sample.file: sample for sample in changed}
        return [by_file.get(x.file, x) for x in self.samples], {frozenset([x]) for x in by_file}

    def _plant_label_error(self, generator: random.Random) -> Trial:
        chosen = generator.sample(self.samples, round(LABEL_ERROR_FRACTION * len(self.samples)))
        return self._replace_samples(
            [x._replace(label=self._choose_other_label(generator, x.label)) for x in chosen]
        )

    def _plant_near_duplicate(self, generator: random.Random) -> Trial:
        """A quarter of the copies are in another class."""
        copies, pairs = [], set()
        for index, (file, label, content) in enumerate(generator.sample(self.samples, COPY_COUNT)):
            copy_label = label if index % 4 else self._choose_other_label(generator, label)
            method = ("resized", "cropped", "re-saved")[index % 3]
            copy = _copy_image(Image.open(io.BytesIO(content)).convert("RGB"), method, generator)
            copies.append(Sample(f"{file} {method}", copy_label, copy))
            pairs.add(frozenset([file, copies[-1].file]))
        return self.samples + copies, pairs

    def _plant_low_quality(self, generator: random.Random) -> Trial:
        changed = []
        for index, sample in enumerate(generator.sample(self.samples, DEGRADED_COUNT)):
            image = Image.open(io.BytesIO(sample.content)).convert("RGB")
            if index % 3 == 0:
                radius = generator.uniform(0.015, 0.03) * min(image.size)
                image = image.filter(ImageFilter.GaussianBlur(radius))
            else:
                factor = generator.uniform(*((0.1, 0.25) if index % 3 == 1 else (3, 5)))
                image = ImageEnhance.Brightness(image).enhance(factor)
            changed.append(sample._replace(content=_encode_jpeg(image, 90)))
        return self._replace_samples(changed)

    def _plant_outlier(self, generator: random.Random) -> Trial:
        labels = generator.sample([*self._pools], OUTLIER_COUNT)
        files = generator.sample(self.foreign_files, OUTLIER_COUNT)
        added = [Sample(str(x), y, x.read_bytes()) for x, y in zip(files, labels, strict=True)]
        return self.samples + added, {frozenset([sample.file]) for sample in added}

    def _plant_duplicate_class(self, generator: random.Random) -> Trial:
        labels = generator.sample([*self._pools], CLASS_FAULT_COUNT)
        samples = [sample for sample in self.samples if sample.label not in labels]
        for label in labels:
            pool = self._pools[label]
            samples += pool[::2] + [x._replace(label=f"{label} again") for x in pool[1::2]]
        return samples, {frozenset([label, f"{label} again"]) for label in labels}

    def _plant_mixed_class(self, generator: random.Random) -> Trial:
        """Half of a class's images are replaced with those of another, which is removed."""
        labels, half = generator.sample([*self._pools], 2 * CLASS_FAULT_COUNT), self.shots // 2
        samples = [sample for sample in self.samples if sample.label not in labels]
        for kept, removed in zip(labels[::2], labels[1::2], strict=True):
            samples += self._pools[kept][half : self.shots]
            samples += [sample._replace(label=kept) for sample in self._pools[removed][:half]]
        return samples, {frozenset([label]) for label in labels[::2]}


def _copy_image(image: Image.Image, method: str, generator: random.Random) -> bytes:
    if method == "re-saved":
        return _encode_jpeg(image, generator.randint(30, 70))
    if method == "resized":
        factor = generator.uniform(0.5, 0.8)
        return _encode_jpeg(image.resize([round(factor * side) for side in image.size]), 90)
    width, height = (round(generator.uniform(0.75, 0.95) * side) for side in image.size)
    left, top = (generator.randint(0, x) for x in (image.width - width, image.height - height))
    return _encode_jpeg(image.crop((left, top, left + width, top + height)), 90)


def _encode_jpeg(image: Image.Image, quality: int) -> bytes:
    image.save(content := io.BytesIO(), "JPEG", quality=quality)
    return content.getvalue()
