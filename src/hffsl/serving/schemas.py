"""The response bodies, for the OpenAPI description."""

from pydantic import BaseModel


class Schema(BaseModel, use_attribute_docstrings=True):
    """A model whose attribute docstrings become the field descriptions."""


class ClassScore(Schema):
    label: str
    score: float


class Neighbor(Schema):
    file: str | None
    """The support image's name, or null in a model that was exported without names."""
    label: str
    similarity: float
    """The cosine of the two embeddings."""


class FilePrediction(Schema):
    file: str
    label: str
    score: float
    """The probability of `label`, given that the image belongs to one of the model's classes."""
    known: bool
    """False if the image probably belongs to none of the model's classes."""
    top: list[ClassScore]
    neighbors: list[Neighbor] = []
    """Present only if `neighbors` is above 0."""


class FileError(Schema):
    file: str
    error: str


class ModelInfo(Schema):
    model: str
    """The registered name, or the path that was loaded."""
    version: str | None
    """The registered version."""


class PredictResponse(ModelInfo):
    predictions: list[FilePrediction | FileError]
    """One item per file, in upload order."""


class ClassesResponse(ModelInfo):
    classes: list[str]


class StoredFile(Schema):
    file: str
    id: str
    """The digest that names the image in the inbox."""


class FeedbackResponse(Schema):
    label: str
    files: list[StoredFile | FileError]
    """One item per file, in upload order."""


class HealthResponse(ModelInfo):
    status: str
    """`ok`, or `stale` while the registry or the newest champion cannot be read."""
    classes: int


class ErrorResponse(Schema):
    detail: str
    predictions: list[FileError] = []
    """The error of each file, if no file could be read."""
