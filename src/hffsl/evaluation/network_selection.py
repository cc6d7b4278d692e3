"""Selects the network that serves, by cross-validation on a sample of the support set."""

import json
import math
from dataclasses import asdict, dataclass, field, replace
from functools import partial

import numpy as np
import pandas as pd

from hffsl.config.schema import ImprintParams, Params
from hffsl.data.split import Dataset, get_class_names, select_served
from hffsl.evaluation.cross_validation import cross_validate, tabulate_folds
from hffsl.imaging.augmentations import measure_detail
from hffsl.inference.classifier import Classifier
from hffsl.models.device import select_device
from hffsl.training.candidates import Candidates
from hffsl.training.embedding_cache import EmbeddingCache
from hffsl.utils.hashing import compute_digest

MAX_SAMPLE_IMAGES = 200
MAX_CLASS_IMAGES = 5
MIN_SAMPLE_IMAGES = 50
MIN_SAMPLE_CLASSES = 10
# The points of top-1 that the fast network may lose, including one standard error.
MAX_TOP1_DROP = 3.0
# The points that augmented copies may recover. With a larger loss, they are not even embedded.
MAX_AUGMENTATION_IMPROVEMENT = 4.0
FAST_COPY_COUNT = 6
# Copies are the only source of within-class variance for classes of one image.
ONE_SHOT_COPY_COUNT = 2
# The crops of an image with less detail are blurrier than any query, and lower the accuracy.
MIN_DETAIL = 0.22


@dataclass(frozen=True)
class Selection:
    """The field names are stored in artifacts/network_selection.json."""

    network: str
    """`accurate`, `fast`, or `pretrained` if the settings leave nothing to select."""
    is_quantized: bool = False
    inputs: str = ""
    """A digest of the pretrained network and of imprint.network."""
    class_count: int = 0
    image_count: int = 0
    """The number of images that were cross-validated."""
    top1: dict[str, float] = field(default_factory=dict)
    augmented_copies: int = 0

    def describe(self) -> str:
        """Return the network and the evidence for it, or "" if there was no selection."""
        if self.network == "pretrained":
            return ""
        text = f"the {self.network} network, in {'int8' if self.is_quantized else 'float32'}"
        if not self.top1:
            return text
        top1 = ", ".join(f"{name} {value:.1f}%" for name, value in self.top1.items())
        return (
            f"{text} (top-1 on {self.image_count} images at {self.class_count:,} classes: {top1})"
        )

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=2) + "\n"


def select_network(
    pretrained: Classifier, dataset: Dataset, params: Params, previous: Selection | None = None
) -> tuple[Classifier, Selection]:
    """Return `pretrained` with the network to imprint on, and the record of that selection.

    A `previous` selection is kept until the class count has doubled, or until there are enough
    images for the first time.
    """
    if not params.allows_network_selection():
        return pretrained, Selection("pretrained")
    candidates, setting = (
        Candidates(pretrained, dataset, params.workers.device),
        params.imprint.network,
    )
    inputs, sample = compute_digest([candidates.digest, setting]), _sample_support(dataset, params)
    class_count = dataset.support_set["label"].nunique()
    # A GPU runs the entire float network faster than a CPU runs any.
    uses_gpu = setting == "auto" and select_device(params.workers.device).type == "cuda"
    is_comparable = (
        setting == "auto" and not uses_gpu and candidates.has_fast and _is_sufficient(sample)
    )
    if previous and previous.inputs == inputs:
        has_new_evidence = is_comparable and not previous.top1
        if class_count < 2 * previous.class_count and not has_new_evidence:
            model = candidates.build_model(previous.network, previous.is_quantized)
            return _set_copy_count(model, previous.augmented_copies), previous
    selection = Selection("fast" if setting == "fast" and candidates.has_fast else "accurate")
    if is_comparable:
        selection = _compare_candidates(candidates, sample, params.imprint)
    model = pretrained if uses_gpu else candidates.build_validated_model(selection.network)
    is_quantized = bool(model.network.graph and model.network.graph.is_quantized)
    copy_count = FAST_COPY_COUNT if selection.network == "fast" else 0
    if not copy_count and setting == "auto" and _is_one_shot_with_sharp_images(dataset, model):
        copy_count = ONE_SHOT_COPY_COUNT
    selection = replace(selection, is_quantized=is_quantized, augmented_copies=copy_count)
    selection = replace(selection, inputs=inputs, class_count=class_count)
    return _set_copy_count(model, copy_count), selection


def _set_copy_count(model: Classifier, copy_count: int) -> Classifier:
    return replace(model, transform=replace(model.transform, augmented_copies=copy_count))


def _is_one_shot_with_sharp_images(dataset: Dataset, model: Classifier) -> bool:
    samples = select_served(dataset.samples)
    if samples["label"].value_counts().median() > 1:
        return False
    digests = samples["digest"].sort_values().head(MAX_SAMPLE_IMAGES).tolist()
    pixels, rows = dataset.open_images(model.network.preprocessing).locate_images(digests)
    return bool(np.median([measure_detail(pixels[row]) for row in rows]) >= MIN_DETAIL)


def _sample_support(dataset: Dataset, params: Params) -> pd.DataFrame:
    """Return a few support images each of some classes, on which the network has not trained."""
    images = dataset.support_set
    is_unseen = (images["role"] != "base") | (params.pretrain.epochs == 0)
    images = images[is_unseen & (images["turns"] == 0)]
    images = images[images.duplicated("label", keep=False)].sort_values("digest")
    images = images.groupby("label").head(MAX_CLASS_IMAGES)
    sizes = images.groupby("label", sort=False).size()  # In the random order of the digests.
    labels = sizes.index[sizes.cumsum() <= MAX_SAMPLE_IMAGES]
    return images[images["label"].isin(labels)]


def _is_sufficient(sample: pd.DataFrame) -> bool:
    return len(sample) >= MIN_SAMPLE_IMAGES and sample["label"].nunique() >= MIN_SAMPLE_CLASSES


def _compare_candidates(
    candidates: Candidates, sample: pd.DataFrame, params: ImprintParams
) -> Selection:
    """Select `fast` only if `sample` shows that it loses at most MAX_TOP1_DROP points."""
    score = partial(_find_correct_images, dataset=candidates.dataset, sample=sample, params=params)
    fast, results = candidates.build_validated_model("fast"), pd.DataFrame()
    results["accurate"] = score(candidates.build_validated_model("accurate"))
    results["fast"] = score(fast)
    if (
        100 * (results["accurate"] - results["fast"]).mean()
        <= MAX_TOP1_DROP + MAX_AUGMENTATION_IMPROVEMENT
    ):
        results["fast"] = score(_set_copy_count(fast, FAST_COPY_COUNT))
    if (results := results.dropna()).empty:  # All images of each class are near-duplicates.
        return Selection("accurate")
    name = (
        "fast"
        if compute_max_top1_drop(results["accurate"] - results["fast"]) <= MAX_TOP1_DROP
        else "accurate"
    )
    top1 = {str(key): round(100 * value, 2) for key, value in results.mean().items()}
    return Selection(name, image_count=len(results), top1=top1)


def compute_max_top1_drop(differences: "pd.Series[float]") -> float:
    """Return the mean of the paired `differences` plus one standard error, in points.

    A pseudocount of 1 keeps a few images from showing a certain tie.
    """
    standard_error = math.sqrt(1 + np.square(differences).sum()) / len(differences)
    return 100 * (float(differences.mean()) + standard_error)


def _find_correct_images(
    model: Classifier, dataset: Dataset, sample: pd.DataFrame, params: ImprintParams
) -> "pd.Series[float]":
    """Return 1 for each image of `sample` that cross-validation classifies correctly, or else 0."""
    transform = replace(model.transform, views=params.views)
    model = replace(model, transform=transform, classes=get_class_names(sample))
    is_unseen, embeddings = pd.Series(True, sample.index), EmbeddingCache(dataset, model.network)
    folds = cross_validate(model, embeddings, sample, is_unseen, params)
    return (tabulate_folds(folds)["rank"] == 0).astype(float)
