"""The prediction for one image."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hffsl.imaging.decode import UnreadableImageError

DEFAULT_TOP = 5


class ClassScore(NamedTuple):
    label: str
    score: float


class Neighbor(NamedTuple):
    """A support image that is similar to a query."""

    file: str | None
    """Its name when it was imprinted, or None in a model that was exported without names."""
    label: str
    similarity: float
    """The cosine of the two embeddings, which is 1 for the same image."""


@dataclass(frozen=True)
class Prediction:
    label: str
    score: float
    """The probability of `label`, given that the image is of one of the model's classes."""
    known: bool
    """False if the image is likely to be of none of them."""
    top: list[ClassScore]
    """The most probable classes, in descending order."""
    familiarity: float
    """The open-set score, which `known` compares with the model's threshold."""
    file: str | None = field(default=None, compare=False)
    """The image's path, if it was given as a path or found in a directory or an archive."""
    neighbors: list[Neighbor] = field(default_factory=list)
    """As many of the most similar support images as were requested, in descending order."""


type Row = dict[str, Any]
type PredictionResult = Prediction | UnreadableImageError


def to_row(result: PredictionResult) -> Row:
    """Return the fields that the command line, the HTTP server and the pyfunc give for `result`."""
    if isinstance(result, UnreadableImageError):
        return {"error": result.cause}
    top = [{"label": label, "score": round(score, 6)} for label, score in result.top]
    row = {**top[0], "known": result.known, "top": top}
    if result.neighbors:
        row["neighbors"] = [
            {"file": file, "label": label, "similarity": round(similarity, 4)}
            for file, label, similarity in result.neighbors
        ]
    return row
