"""The split into support images and queries, and the dataset that training takes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from hffsl.config.schema import SplitParams
from hffsl.data.file_types import ROLES, TEST_ROLE
from hffsl.data.image_cache import ImageCache, SourceFinder
from hffsl.data.roles import assign_roles
from hffsl.errors import HffslError
from hffsl.imaging.decode import Preprocessing
from hffsl.utils.hashing import compute_digest


@dataclass(frozen=True)
class Dataset:
    samples: pd.DataFrame
    """A result of `split_images`."""
    cache_directory: Path
    """Holds the decoded images, the embeddings and the hallucination generators."""
    find_sources: SourceFinder = list
    """Lists the files to decode if an image is not in the cache."""
    file_names: Mapping[str, str] = field(default_factory=dict)
    """The name of each image, by its digest."""

    @property
    def support_set(self) -> pd.DataFrame:
        """The samples of the base and novel classes that are not queries."""
        return select_support(select_served(self.samples))

    def open_images(self, preprocessing: Preprocessing) -> ImageCache:
        """Return the cache of the images decoded with `preprocessing`."""
        return ImageCache(self.cache_directory, preprocessing, self.find_sources)


def split_images(images: pd.DataFrame, params: SplitParams, seed: int) -> pd.DataFrame:
    """Split the dataset index `images`. Later additions change no earlier sample or class order.

    Returns:
        A row for each sample, in class order, with the stored columns `label`, `role`, `digest`,
        `turns` (90-degree rotations to apply to the image), `query` and `arrival`. Any test
        images are last.
    """
    images = assign_roles(images, params, seed)
    # Validation has checked this only for the roles that the directories give.
    if params.roles != "folders" and select_served(images)["label"].nunique() < 2:
        hint = f"change split.{params.roles}"
        raise HffslError(f"split.roles leaves fewer than two base or novel classes: {hint}")
    is_test = images["role"] == TEST_ROLE
    samples = _assign_queries(images[~is_test], params, seed)
    samples = _add_rotated_classes(samples) if params.rotations else samples.assign(turns=0)
    samples = samples.sort_values(["place", "turns", "digest"])
    test = images[is_test].sort_values("digest").assign(turns=0, query=True)
    samples = pd.concat([samples, test], ignore_index=True)
    return samples[["label", "role", "digest", "turns", "query", "arrival"]]


def select_pretraining_samples(samples: pd.DataFrame, choose_epoch: bool) -> list[pd.DataFrame]:
    """Return all that pretraining reads: the base support set, and the val samples if it uses them.

    Neither table changes when novel classes do.
    """
    base = select_support(samples[samples["role"] == "base"])[["label", "digest", "turns"]]
    val = samples[(samples["role"] == "val") & choose_epoch]
    val = val[["label", "role", "digest", "turns", "query"]]
    return [table.sort_values(["label", "digest"]) for table in (base, val)]


def get_class_names(samples: pd.DataFrame) -> list[str]:
    """Return the distinct labels of `samples`, in order of appearance."""
    return list(samples["label"].unique())


def get_class_indices(samples: pd.DataFrame, classes: list[str]) -> NDArray[np.int64]:
    """Return the index in `classes` of each `samples["label"]`, or -1 if it is absent."""
    return pd.Index(classes, dtype="str").get_indexer(pd.Index(samples["label"])).astype(np.int64)


def group_rows_by_class(samples: pd.DataFrame) -> dict[str, NDArray[np.int64]]:
    """Return the row positions in `samples` of each label."""
    return {str(k): np.asarray(rows) for k, rows in samples.groupby("label").indices.items()}


def count_classes(samples: pd.DataFrame) -> dict[str, int]:
    """Return the number of classes of each role."""
    return {role: samples.loc[samples["role"] == role, "label"].nunique() for role in ROLES}


def is_mostly_novel(samples: pd.DataFrame) -> bool:
    """Return whether `samples` has more novel classes than base classes."""
    counts = count_classes(samples)
    return counts["base"] < counts["novel"]


def select_served(samples: pd.DataFrame) -> pd.DataFrame:
    """Return the samples of the classes that the model predicts: base and novel."""
    return samples[~samples["role"].isin(["val", TEST_ROLE])]


def select_support(samples: pd.DataFrame) -> pd.DataFrame:
    """Return the samples to train on."""
    return samples[~samples["query"]]


def _assign_queries(images: pd.DataFrame, params: SplitParams, seed: int) -> pd.DataFrame:
    """Each ingestion batch fills its class's support set in hash order; the rest are queries."""
    sort_keys = [compute_digest([f"{seed}:", digest]) for digest in images["digest"]]
    images = images.assign(sort_key=sort_keys).sort_values(["arrival", "sort_key"])
    batches = images.groupby(["label", "arrival"])
    index_in_batch = batches.cumcount().to_numpy()
    old_sizes = images.groupby("label").cumcount().to_numpy() - index_in_batch
    new_sizes = old_sizes + batches["digest"].transform("size").to_numpy()

    def count_support(class_sizes: NDArray[np.integer]) -> NDArray[np.float64]:
        # Rounded first, since 0.1 * 30 is slightly above 3.
        counts = np.maximum(1, class_sizes - np.ceil(np.round(params.held_out * class_sizes, 6)))
        if params.shots != "all":
            counts = np.where(images["role"] == "base", counts, params.shots)
        return np.asarray(np.minimum(counts, class_sizes))

    new_support_counts = count_support(new_sizes) - count_support(old_sizes)
    return images.assign(query=index_in_batch >= new_support_counts)


def _add_rotated_classes(samples: pd.DataFrame) -> pd.DataFrame:
    """An image is a query in all four classes or in none, so no rotated query is trained on."""
    rotated = [samples.assign(label=samples["label"] + f"@{90 * n}", turns=n) for n in (1, 2, 3)]
    if conflicts := set(samples["label"]).intersection(pd.concat(rotated)["label"].unique()):
        raise HffslError(f"class {min(conflicts)} has a name that split.rotations needs: rename it")
    return pd.concat([samples.assign(turns=0), *rotated], ignore_index=True)
