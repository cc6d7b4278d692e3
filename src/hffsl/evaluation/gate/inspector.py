"""Measures the candidate's classes with the champion, which has not trained on the new labels."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import normalize

from hffsl.data.split import group_rows_by_class
from hffsl.evaluation.duplicates import count_copies, estimate_duplicate_cosine
from hffsl.inference.classifier import Classifier
from hffsl.models.calibration import NEIGHBOR_COUNT
from hffsl.models.heads.cosine import CosineHead
from hffsl.models.transform import EmbeddingTransform
from hffsl.training.embedding_cache import EmbeddingCache
from hffsl.training.ranking import score_queries

# These limits make the time linear in the number of changed classes.
MAX_CLASS_IMAGES = 20
BACKGROUND_IMAGE_COUNT = 256


@dataclass(frozen=True)
class ClassInspector:
    """Each `images` argument is a table of unrotated samples, with `label` and `digest`."""

    model: Classifier
    cache: EmbeddingCache

    @property
    def _transform(self) -> EmbeddingTransform:
        """Without whitening, which is fitted to the old images and so sets all new ones apart."""
        return EmbeddingTransform(self.model.transform.views)

    def recognize_classes(self, images: pd.DataFrame, allowed: list[str]) -> pd.DataFrame:
        """Classify the mean embedding of each class in `images`, among the `allowed` classes.

        Returns:
            For each label: the `prediction`, the `cosine` (or a baseline's score), and whether the
            model regards the mean as `known`.
        """
        labels = list(images["label"].unique())
        indices = pd.Index(self.model.classes).get_indexer(pd.Index(allowed)).tolist()
        head = self.model.head.select_classes(indices)
        transform = replace(self.model.transform, augmented_copies=0)
        means = self.cache.sum_by_class(images, labels, transform)
        means /= torch.tensor(images["label"].value_counts()[labels].to_numpy())[:, None]
        means = normalize(means) if head.expects_unit_embeddings else means
        # The weights' norms favor small classes, which suits single images but not means.
        norms = torch.from_numpy(head.weights).norm(dim=1) if isinstance(head, CosineHead) else 1
        compactness, columns = torch.from_numpy(self.model.head.compactness[indices]), []
        for rows in head.iterate_chunks(len(labels)):
            scores = head.score(means[rows])
            top_scores, top_indices = scores.topk(min(1 + NEIGHBOR_COUNT, len(allowed)))
            penalized = compactness[top_indices[:, 0]]
            _, known_flags, _ = self.model.calibration.apply(top_scores, top_scores, penalized)
            columns.append((*(scores / norms).max(dim=1), known_flags))
        cosines, predictions, is_known = (torch.cat(c).numpy() for c in zip(*columns, strict=True))
        names = np.array(allowed, dtype=object)[predictions]
        return pd.DataFrame({"prediction": names, "cosine": cosines, "known": is_known}, labels)

    def measure_coherence(self, images: pd.DataFrame, is_new: "pd.Series[bool]") -> pd.DataFrame:
        """Measure how well the `is_new` images resemble their class.

        They are compared with the old images of the class, or with each other if it has none.

        Returns:
            For each class with such a pair: the `image_count` that the result rests on, and the
            `coherence`. That is the probability that a new image is more similar to an image of its
            class than to one of another class, which is 0.5 for random labels.
        """
        images = images.assign(is_new=is_new, class_index=pd.factorize(images["label"])[0])
        changed = images[images["label"].isin(images.loc[is_new, "label"].unique())]
        changed = changed.groupby(["label", "is_new"]).head(MAX_CLASS_IMAGES)
        changed = changed[changed.duplicated("label", keep=False)]
        backgrounds = [self._embed_background(images[mask]) for mask in (~is_new, is_new)]
        read, rows = self.cache.create_reader(changed, self._transform), {}
        new_flags, class_indices = changed["is_new"].to_numpy(), changed["class_index"].to_numpy()
        for label, indices in group_rows_by_class(changed).items():
            embeddings, flags = normalize(read(indices)), new_flags[indices]
            new, old = embeddings[flags], embeddings[~flags]
            if len(old):  # New images may differ from all old ones, as with another camera.
                positives, references = new @ old.T, backgrounds[:1]
            else:  # The other new classes reveal a shuffle among similar classes.
                is_pair = ~torch.eye(len(new), dtype=torch.bool)
                positives, references = (new @ new.T)[is_pair].view(len(new), -1), backgrounds
            index = class_indices[indices[0]]
            negatives = [(new @ others.T)[:, classes != index] for others, classes in references]
            if win_rates := [_compute_win_rate(positives, x) for x in negatives if x.numel()]:
                rows[label] = min(len(new), 1 + positives.shape[1]), float(np.mean(win_rates))
        return pd.DataFrame([*rows.values()], [*rows], ["image_count", "coherence"])

    def find_copies(self, images: pd.DataFrame, nearest: "pd.Series[str]") -> dict[str, str]:
        """Find the new classes in which most images are near-duplicates of another class's.

        Args:
            images: All images of the candidate.
            nearest: For each new class, the most similar existing class, if there is one.

        Returns:
            The evidence for each such class.
        """
        transform, labels = self._transform, list(nearest.index)
        background = _sample_background(images)
        embeddings = self.cache.embed(background, transform)
        min_cosine = estimate_duplicate_cosine(embeddings, background["label"])
        # A class and its copy may arrive together.
        sums = self.cache.sum_by_class(images[images["label"].isin(labels)], labels, transform)
        scores = score_queries(sums, torch.arange(len(labels)), CosineHead(normalize(sums).numpy()))
        nearest_new = [labels[index] for index in scores.negative_indices[:, 0]]
        pairs = [*zip(labels, nearest_new, strict=True), *zip(labels, nearest, strict=True)]
        images = images[images["label"].isin({label for pair in pairs for label in pair})]
        read, indices = self.cache.create_reader(images, transform), group_rows_by_class(images)
        evidence = {}
        for label, original in pairs:
            if original != label and original in indices:
                embeddings = read(indices[label][:MAX_CLASS_IMAGES])
                count = count_copies(embeddings, read(indices[original]), min_cosine)
                if 2 * count > len(embeddings):
                    evidence[label] = (
                        f"shares {count} of {len(embeddings)} images with {original!r}"
                    )
        return evidence

    def _embed_background(self, images: pd.DataFrame) -> tuple[Tensor, Tensor]:
        """Return the unit embeddings and the `class_index` of a sample of `images`."""
        sample = _sample_background(images)
        embeddings = normalize(self.cache.embed(sample, self._transform))
        return embeddings, torch.tensor(sample["class_index"].to_numpy())


def _sample_background(images: pd.DataFrame) -> pd.DataFrame:
    return images.sample(min(len(images), BACKGROUND_IMAGE_COUNT), random_state=0)


def _compute_win_rate(positives: Tensor, negatives: Tensor) -> float:
    """Return how often one of (N, P) `positives` exceeds one of its row's (N, M) `negatives`."""
    return float((positives[:, :, None] - negatives[:, None]).sign().mean() + 1) / 2
