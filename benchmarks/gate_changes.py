"""The changes to a dataset that benchmarks/gate.py applies, each to random classes.

A dataset is a table with `label` and `digest`. `source` is the class that an image really shows.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd


@dataclass(frozen=True)
class Changes:
    """Each method returns a changed copy of `images`, the champion's dataset."""

    images: pd.DataFrame
    spare_images: pd.DataFrame
    """Further images of the champion's classes."""
    unseen_images: pd.DataFrame
    """All images of the classes that the champion lacks."""
    editable_labels: list[str]
    """The champion's classes that a change may select."""
    similarities: pd.DataFrame
    """The cosines of each editable or unseen class (rows) to each editable one (columns)."""
    shots: int
    random: np.random.Generator
    convert_to_jpeg: Callable[[pd.DataFrame], pd.DataFrame]
    noise_digests: list[str]
    blank_digests: list[str]

    def swap_two_classes(self) -> pd.DataFrame:
        return self._shift_labels(self._sample_labels(2))

    def swap_most_similar_classes(self) -> pd.DataFrame:
        [label] = self._sample_labels(1)
        return self._shift_labels([label, self.similarities.loc[label].drop(label).idxmax()])

    def shift_names_of_30_jpeg_classes(self) -> pd.DataFrame:
        images = self._shift_labels(labels := self._sample_labels(30))
        is_shifted = images["label"].isin(labels)
        return pd.concat([images[~is_shifted], self.convert_to_jpeg(images[is_shifted])])

    def replace_30_classes_by_one_image_each(self) -> pd.DataFrame:
        labels = self._sample_labels(30)
        unrelated = self.unseen_images.sample(len(labels), random_state=self.random)
        return pd.concat([self._remove(labels), unrelated.assign(label=labels)])

    def replace_3_classes_by_noise(self) -> pd.DataFrame:
        labels = self._sample_labels(3)
        digests = self.random.choice(self.noise_digests, 3 * self.shots, replace=False)
        noise = pd.DataFrame({"label": labels * self.shots, "digest": digests})
        return pd.concat([self._remove(labels), noise])

    def replace_class_by_another(self) -> pd.DataFrame:
        [label] = self._sample_labels(1)
        return pd.concat([self._remove([label]), self._sample_classes(1).assign(label=label)])

    def remove_tenth_to_half_of_classes(self) -> pd.DataFrame:
        labels = self.images["label"].unique()
        count = int(np.ceil(self.random.uniform(0.1, 0.48) * len(labels)))
        return self._remove(list(self.random.choice(labels, count, replace=False)))

    def add_25_shuffled_and_30_correct_classes(self) -> pd.DataFrame:
        added = self._sample_classes(55)
        labels = added["label"].unique()
        is_shuffled = added["label"].isin(self.random.permutation(labels)[: len(labels) * 25 // 55])
        return pd.concat([self.images, added[~is_shuffled], self._shuffle(added[is_shuffled])])

    def add_4_shuffled_classes(self) -> pd.DataFrame:
        return pd.concat([self.images, self._shuffle(self._sample_classes(4))])

    def add_class_of_unrelated_images(self) -> pd.DataFrame:
        unrelated = self.unseen_images.sample(self.shots, random_state=self.random)
        return pd.concat([self.images, unrelated.assign(label="unrelated")])

    def add_images_of_another_class(self) -> pd.DataFrame:
        return pd.concat(
            [self.images, self._sample_classes(1).assign(label=self._sample_labels(1)[0])]
        )

    def add_jpeg_copies_of_3_classes(self) -> pd.DataFrame:
        copies = self.convert_to_jpeg(
            self.images[self.images["label"].isin(self._sample_labels(3))]
        )
        return pd.concat([self.images, copies.assign(label=copies["label"] + " - Copy")])

    def start_with_blank_images(self) -> pd.DataFrame:
        labels = self._sample_labels(self.random.integers(2, 1 + len(self.blank_digests) // 20))
        digests = self.random.choice(self.blank_digests, len(labels) * self.shots, replace=False)
        return pd.DataFrame({"label": labels * self.shots, "digest": digests})

    def rename_class(self) -> pd.DataFrame:
        return self.images.replace({"label": {self._sample_labels(1)[0]: "renamed"}})

    def remove_class(self) -> pd.DataFrame:
        return self._remove(self._sample_labels(1))

    def move_mislabeled_image(self) -> pd.DataFrame:
        mislabeled = self.images.query("label != source").sample(1, random_state=self.random)
        others = self.images.drop(mislabeled.index)
        return pd.concat([others, mislabeled.assign(label=mislabeled["source"])])

    def add_images(self) -> pd.DataFrame:
        """Add 1 to 5 images to each of 1 to 30 classes."""
        labels = self.random.permutation(self.spare_images["label"].unique())
        labels = labels[: self.random.integers(1, 1 + min(30, len(labels)))]
        spare = self.spare_images[self.spare_images["label"].isin(labels)]
        return pd.concat([self.images, self._sample_images(spare, self.random.integers(1, 6))])

    def convert_30_classes_to_jpeg(self) -> pd.DataFrame:
        converted = self.images[self.images["label"].isin(labels := self._sample_labels(30))]
        return pd.concat([self._remove(labels), self.convert_to_jpeg(converted)])

    def add_class(self) -> pd.DataFrame:
        return pd.concat([self.images, self._sample_classes(1)])

    def add_hard_class(self) -> pd.DataFrame:
        """Of eight unseen classes, add the one that is most similar to an existing class."""
        labels = self.random.choice(self.unseen_images["label"].unique(), 8, replace=False)
        return self._add_classes([self.similarities.loc[labels].max(axis="columns").idxmax()])

    def add_4_related_classes(self) -> pd.DataFrame:
        """In name order, adjacent classes share an alphabet or a kind of product."""
        labels = sorted(self.unseen_images["label"].unique())
        start = self.random.integers(len(labels) - 3)
        return self._add_classes(labels[start : start + 4])

    def add_30_classes(self) -> pd.DataFrame:
        return pd.concat([self.images, self._sample_classes(30)])

    def _sample_labels(self, count: int) -> list[str]:
        return self.random.permutation(self.editable_labels)[:count].tolist()

    def _sample_images(self, images: pd.DataFrame, count: int) -> pd.DataFrame:
        return images.sample(frac=1, random_state=self.random).groupby("label").head(count)

    def _sample_classes(self, count: int) -> pd.DataFrame:
        unseen = self.unseen_images
        labels = self.random.permutation(unseen["label"].unique())[:count]
        return self._sample_images(unseen[unseen["label"].isin(labels)], self.shots)

    def _add_classes(self, labels: list[str]) -> pd.DataFrame:
        added = self.unseen_images[self.unseen_images["label"].isin(labels)]
        return pd.concat([self.images, self._sample_images(added, self.shots)])

    def _remove(self, labels: list[str]) -> pd.DataFrame:
        return self.images[~self.images["label"].isin(labels)]

    def _shift_labels(self, labels: list[str]) -> pd.DataFrame:
        shifted = self.images["label"].map(dict(zip(labels, np.roll(labels, 1), strict=True)))
        return self.images.assign(label=shifted.fillna(self.images["label"]))

    def _shuffle(self, images: pd.DataFrame) -> pd.DataFrame:
        return images.assign(label=self.random.permutation(images["label"].to_numpy()))


HARMFUL_CHANGES = (
    Changes.swap_two_classes,
    Changes.swap_most_similar_classes,
    Changes.shift_names_of_30_jpeg_classes,
    Changes.replace_30_classes_by_one_image_each,
    Changes.replace_3_classes_by_noise,
    Changes.replace_class_by_another,
    Changes.remove_tenth_to_half_of_classes,
    Changes.add_25_shuffled_and_30_correct_classes,
    Changes.add_4_shuffled_classes,
    Changes.add_class_of_unrelated_images,
    Changes.add_images_of_another_class,
    Changes.add_jpeg_copies_of_3_classes,
    Changes.start_with_blank_images,
)
ORDINARY_CHANGES = (
    Changes.rename_class,
    Changes.remove_class,
    Changes.move_mislabeled_image,
    Changes.add_images,
    Changes.convert_30_classes_to_jpeg,
    Changes.add_class,
    Changes.add_hard_class,
    Changes.add_4_related_classes,
    Changes.add_30_classes,
)
