"""The champion, with what it says about the catalog and the inbox."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, Self

import numpy as np

from hffsl.curation.inbox import InboxItem, is_doubtful
from hffsl.data.inputs import NamedImage
from hffsl.evaluation.accuracy_report import AccuracyReport
from hffsl.evaluation.grouping import estimate_group_cosine, group_images
from hffsl.imaging.decode import Pixels
from hffsl.inference.classifier import Classifier
from hffsl.inference.predictor import apply_to_readable
from hffsl.loading import load_champion
from hffsl.models.arrays import FloatArray
from hffsl.tracking.pending import load_champion_results
from hffsl.utils.hashing import get_file_signature
from hffsl.workspace.paths import Workspace

# The time of grouping grows with the square of this.
MAX_GROUPED_ITEMS = 2000


class Suggestion(NamedTuple):
    """The champion's prediction for an image of the inbox."""

    label: str
    score: float
    known: bool
    embedding: FloatArray


class SortedInbox(NamedTuple):
    """Each item of the inbox is in one of the lists."""

    groups: list[list[InboxItem]]
    """Captured images that resemble each other and no class."""
    feedback: list[InboxItem]
    others: list[InboxItem]

    @property
    def item_count(self) -> int:
        return sum(map(len, (*self.groups, self.feedback, self.others)))


@dataclass(frozen=True)
class Champion:
    number: str
    model: Classifier
    accuracy: AccuracyReport
    class_results: dict[str, Any]
    """Each row of `accuracy.per_class` by its label, weakest first."""
    suggestions: dict[str, Suggestion | None] = field(default_factory=dict)
    """By digest, for the images that `sort_inbox` has seen. An unreadable one has None."""

    @classmethod
    def load(cls, workspace: Workspace, number: str) -> Self:
        """Load the champion of `workspace`, whose version is `number`."""
        accuracy = AccuracyReport.from_results(load_champion_results(workspace).results)
        results = {str(row.label): row for row in accuracy.per_class.itertuples()}
        return cls(number, load_champion(workspace), accuracy, results)

    def find_confusions(self, label: str) -> list[tuple[str, int]]:
        """Return the classes that `label` is confused with, in either direction, and how often."""
        errors = self.accuracy.predictions[self.accuracy.predictions["rank"] > 0]
        pairs = (("label", "predicted"), ("predicted", "label"))
        others = chain(*(errors.loc[errors[own] == label, other] for own, other in pairs))
        return Counter(others).most_common()

    def sort_inbox(self, items: list[InboxItem]) -> SortedInbox:
        """Predict the new `items`, and group the captured images that are still doubtful."""
        self._predict_items(
            [x for x in items[:MAX_GROUPED_ITEMS] if x.digest not in self.suggestions]
        )
        captured = [item for item in items if not item.label]
        pairs = [(item, x) for item in captured if (x := self.suggestions.get(item.digest))]
        pairs = [(item, x) for item, x in pairs if is_doubtful(x.score, x.known)]
        del pairs[MAX_GROUPED_ITEMS:]
        embeddings = np.array([suggestion.embedding for _, suggestion in pairs])
        rows = group_images(embeddings, estimate_group_cosine(self.model.support_index))
        groups = [[pairs[row][0] for row in group] for group in rows]
        grouped = set(chain(*groups))
        return SortedInbox(
            groups, [x for x in items if x.label], [x for x in captured if x not in grouped]
        )

    def _predict_items(self, items: list[InboxItem]) -> None:
        backend, classes = self.model.backend, self.model.classes

        def suggest(pixels: Pixels) -> Iterator[Suggestion]:
            for [index], [score], known, _, embedding in zip(*backend.rank(pixels, 1), strict=True):
                yield Suggestion(classes[index], float(score), bool(known), embedding)

        images = (
            NamedImage(x.digest, x.file, get_file_signature(x.file).size, x.digest) for x in items
        )
        for digest, result in chain.from_iterable(
            self.model.map_batches(partial(apply_to_readable, suggest), images)
        ):
            self.suggestions[str(digest)] = result if isinstance(result, Suggestion) else None
