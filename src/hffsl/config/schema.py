"""The schema of params.yaml: typed, validated and immutable settings.

The defaults live here, and each attribute's docstring becomes its comment in params.yaml.
"""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator


def flatten_keys(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each leaf value of the nested mapping `tree`, with its dotted key."""
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from flatten_keys(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _reject_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


Number = Annotated[float, BeforeValidator(_reject_boolean)]
Integer = Annotated[int, BeforeValidator(_reject_boolean)]
UnitInterval = Annotated[Number, Field(ge=0, le=1)]
Fraction = Annotated[Number, Field(ge=0, lt=1)]
Positive = Annotated[Number, Field(gt=0)]
NonNegative = Annotated[Number, Field(ge=0)]
Count = Annotated[Integer, Field(ge=0)]
PositiveCount = Annotated[Integer, Field(ge=1)]
TransformSet = Literal["upright", "mirror", "turns", "all"]
Wnid = Annotated[str, Field(pattern=r"^n\d{8}$")]
PoolName = Annotated[str, Field(pattern=r"^\w[\w .-]*$")]
Method = Literal["am-softmax", "cross-entropy", "pn", "mn", "pmn", "r2d2"]
CLASSIFICATION_METHODS = ("am-softmax", "cross-entropy")
CHOICE_KEYS = (
    *("fit", "roles", "shots", "method", "optimizer", "class_poses", "shrink", "views"),
    *("base_weights", "tune", "start", "replay", "device", "network", "pooling"),
)


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
    )

    @field_validator(*CHOICE_KEYS, mode="before", check_fields=False)
    @classmethod
    def _ignore_case(cls, value: object) -> object:
        return value.lower() if isinstance(value, str) else value


class ImageParams(Section):
    size: Annotated[Integer, Field(ge=16, le=1024)] = 32
    """Side of the network's square input, in pixels"""
    color: bool = False
    """RGB if true, else grayscale"""
    fit: Literal["pad", "crop", "stretch", "ink", "ink+pad"] = "pad"
    """Resize mode: pad, crop, stretch, ink (crop to the foreground) or ink+pad (both)"""


class ValidateParams(Section):
    max_rejected: UnitInterval = 0.1
    """Fail if more than this fraction of the images is rejected"""
    min_images: PositiveCount = 1
    """Fail if a class has fewer valid images"""
    zip_encoding: str | None = None
    """Encoding of the names in ZIP archives that are not UTF-8, such as cp932"""

    @field_validator("zip_encoding")
    @classmethod
    def _check_encoding(cls, encoding: str | None) -> str | None:
        try:
            "a".encode(encoding or "ascii")
        except LookupError:
            raise ValueError("should be the name of a text encoding, such as cp932") from None
        return encoding


class WordNetParams(Section):
    base: Wnid = "n00021939"
    """Root synset of the base classes; the default is artifact"""
    novel: Wnid = "n00004258"
    """Root synset of the novel classes; the default is living thing. Other classes are val"""


class RandomRolesParams(Section):
    base: Count = 632
    """Relative number of base classes"""
    novel: PositiveCount = 674
    """Relative number of novel classes"""
    val: Count = 88
    """Relative number of val classes"""


class SplitParams(Section):
    roles: Literal["folders", "wordnet", "random"] = "folders"
    """How classes become base, novel or val: folders (by directory), wordnet or random"""
    shots: PositiveCount | Literal["all"] = 5
    """Support images per novel or val class (the rest are queries), or all"""
    held_out: Fraction = 0.1
    """Fraction of queries in base classes, and in every class with shots: all"""
    rotations: bool = False
    """Add each class rotated by 90, 180 and 270 degrees as three more classes"""
    wordnet: WordNetParams = WordNetParams()
    """For roles: wordnet, where classes are named by WordNet id"""
    random: RandomRolesParams = RandomRolesParams()
    """For roles: random"""


class AugmentParams(Section):
    rotate: Annotated[Number, Field(ge=0, le=180)] = 12
    """Maximum rotation, in degrees"""
    scale: Fraction = 0.18
    """Maximum relative scaling of each axis"""
    shear: Fraction = 0.18
    """Maximum shear of each axis"""
    shift: Fraction = 0.07
    """Maximum translation, as a fraction of the image size"""
    elastic: Annotated[Number, Field(ge=0, le=0.2)] = 0
    """Standard deviation of the elastic deformation, as a fraction of the image size"""
    flip: bool = False
    """Flip half of the images horizontally"""


class TrainingParams(Section):
    """The settings that pretraining and fine-tuning have in common."""

    epochs: Count = 8
    """Passes over the support images; 0 skips the training"""
    max_steps: PositiveCount | None = None
    """Maximum number of optimizer steps; null for no limit"""
    batch_size: Annotated[Integer, Field(ge=2)] = 256
    """Images per step"""
    optimizer: Literal["muon", "adamw", "sgd"] = "muon"
    """muon, adamw or sgd"""
    lr: Positive = 0.08
    """Peak learning rate of the network's weight matrices"""
    head_lr: Positive = 0.03
    """Peak learning rate of the class weights and the scale"""
    margin: Fraction = 0.1
    """AM-Softmax margin m"""
    gor: NonNegative = 1.0
    """Weight lambda of the global orthogonal regularization (GOR)"""
    balance: bool = False
    """Sample each class equally often, whatever its image count"""
    frozen: Fraction = 0
    """Fraction of the backbone's parameters to freeze, from the first layer on"""
    class_poses: TransformSet = "upright"
    """Transformed copies as synthetic classes: upright (none), mirror, turns or all"""
    augment: AugmentParams = AugmentParams()
    """Limits of the random affine and elastic transforms"""

    @model_validator(mode="after")
    def _check_class_poses(self) -> Self:
        if self.augment.flip and self.class_poses in ("mirror", "all"):
            raise ValueError("augment.flip=true is incompatible with mirrored class_poses")
        return self


class EpisodeParams(Section):
    shots: PositiveCount = 1
    """Support images per class; batch_size determines the number of classes"""
    queries: PositiveCount = 1
    """Queries per class"""
    confusable: bool = False
    """Confusable Learning: sample classes that are confused with each other together"""


class PretrainParams(TrainingParams):
    method: Method = "am-softmax"
    """am-softmax, cross-entropy (a linear head), or a baseline: pn, mn, pmn or r2d2"""
    backbone: Annotated[str, Field(min_length=1)] = "compact"
    """compact, timm/NAME, torchvision/NAME, hf-hub:OWNER/NAME or a directory; join with +"""
    pretrained: bool = False
    """Start from the backbone's published weights"""
    pooling: Literal["mean", "center"] = "mean"
    """Global pooling of a timm CNN: mean, or center, which weights the edges of an image less"""
    width: Annotated[Integer, Field(ge=4, le=512)] = 16
    """Channels of the compact backbone's first layer"""
    embedding_dim: Annotated[Integer, Field(ge=2, le=8192)] | None = 128
    """Dimension d of the embedding; null for the backbone's own features"""
    scale: Positive = 16
    """Initial value of the learned logit scale s"""
    shrink: Literal["none", "sgm", "batch-sgm", "l2"] = "none"
    """Feature regularizer for cross-entropy: none, sgm, batch-sgm or l2"""
    shrink_weight: NonNegative = 0.02
    """Weight of the feature regularizer in the loss"""
    choose_epoch: bool = False
    """Keep the epoch with the highest val top-1, instead of the last"""
    episode: EpisodeParams = EpisodeParams()
    """The episode of one training step of a baseline"""

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.shrink != "none" and self.method != "cross-entropy":
            raise ValueError(f"shrink: {self.shrink} needs method: cross-entropy")
        images_per_class = self.episode.shots + self.episode.queries
        if self.method not in CLASSIFICATION_METHODS and self.batch_size < 2 * images_per_class:
            raise ValueError(f"an episode of two classes needs batch_size {2 * images_per_class}")
        if self.pretrained and self.backbone == "compact":
            raise ValueError("the compact backbone has no published weights: set pretrained: false")
        return self


class ImprintParams(Section):
    network: Literal["auto", "accurate", "fast", "float"] = "auto"
    """In int8: accurate, fast (the smallest backbone) or auto (cross-validated); or else float"""
    views: TransformSet = "upright"
    """Views whose embeddings are concatenated: upright, mirror, turns (rotations) or all"""
    base_weights: Literal["means", "learned"] = "means"
    """Weights of the base classes: means (imprinted) or learned (from pretraining)"""
    whiten: bool = False
    """Whiten the embeddings with the within-class covariance"""
    balance: bool = False
    """Correct the bias against classes with few images"""
    hubs: UnitInterval = 0
    """Strength of the hubness correction, for classes with many similar ones; 0 disables it"""


class HallucinateParams(Section):
    count: Annotated[Integer, Field(ge=0, le=1000)] = 0
    """Oversample each novel class to this many features; 0 disables hallucination"""
    centroids: Annotated[Integer, Field(ge=2, le=1000)] = 100
    """Maximum number of k-means centroids per base class"""
    pairs: Annotated[Integer, Field(ge=2, le=1_000_000)] = 40_000
    """Maximum number of centroid pairs to mine; the time is quadratic in it"""
    steps: PositiveCount = 1000
    """Optimizer steps of the generator"""
    mse_weight: NonNegative = 10
    """Weight of the generator's squared error, relative to the classification loss"""


class FinetuneParams(TrainingParams):
    epochs: Count = 3
    """Passes over the novel support images; 0 skips the training, as baselines do"""
    lr: Positive = 0.02
    """Peak learning rate of the network's weight matrices"""
    head_lr: Positive = 0.003
    """Peak learning rate of the class weights and the scale"""
    tune: Literal["network", "weights"] = "network"
    """What is trained: network (with the class weights) or weights (only those)"""
    touch_up_steps: PositiveCount | None = None
    """A lower max_steps that applies while at least half of the classes are base classes"""
    touch_up_lr_factor: Annotated[Number, Field(gt=0, le=1)] = 1
    """Multiplies lr and head_lr while at least half of the classes are base classes"""
    replay: NonNegative | Literal["all"] = 1.0
    """Base images replayed per novel image, against forgetting, or all"""
    reimprint: bool = True
    """After tuning the network, replace the class weights with new class means"""
    restrain: bool = False
    """Weight interpolation: keep 1 - 1/n of the network's change, for n shots"""
    start: Literal["imprinted", "random"] = "imprinted"
    """Initial class weights: imprinted or random"""
    hallucinate: HallucinateParams = HallucinateParams()
    """Generated features for tune: weights, by analogy with the base classes"""

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.hallucinate.count and self.tune != "weights":
            raise ValueError("hallucinate generates features, not images: it needs tune: weights")
        if self.restrain and not self.reimprint:
            raise ValueError("restrain needs reimprint: true, for weights that fit the network")
        return self


class EvaluateParams(Section):
    unknown_share: Annotated[Number, Field(gt=0, lt=1)] = 0.2
    """Expected fraction of unknown-class images; a higher value makes `known` stricter"""


class PromoteParams(Section):
    model_name: Annotated[str, Field(pattern=r"^[\w][\w.-]*$")] = "hffsl"
    """Name of the registered model and of the MLflow experiment"""
    tolerance: Annotated[Number, Field(ge=0, le=100)] = 1.0
    """Points of top-1 that a candidate may lose to the champion, beyond noise"""
    crowding: Annotated[Number, Field(ge=0, le=100)] = 5.0
    """Points that old classes may lose to new ones, beyond noise and ordinary growth"""


class ScheduleParams(Section):
    cron: str = "*/5 * * * *"
    """When to check for new data: minute, hour, day, month, weekday, in local time"""
    settle_seconds: Annotated[Number, Field(ge=0, le=86400)] = 15
    """Wait until nothing in data/ has changed for this long"""
    watch: bool = True
    """Also retrain as soon as data/ changes"""

    @field_validator("cron")
    @classmethod
    def _check_cron(cls, cron: str) -> str:
        """Prefect reads a sixth field as seconds. It validates the fields' values on deployment."""
        if (field_count := len(cron.split())) != 5:
            raise ValueError(f"should be a cron line of 5 fields, not of {field_count}")
        return cron


class WorkersParams(Section):
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    """Device for the stages pretrain to evaluate: auto, cpu, cuda or mps"""
    processes: Annotated[Integer, Field(ge=1, le=64)] = 1
    """Data-parallel training processes, one per GPU of the machine"""
    gpu_pool: PoolName | None = None
    """The Prefect work pool for pretrain to evaluate; null runs them where DVC runs"""
    cpu_pool: PoolName | None = None
    """The Prefect work pool for the other stages"""
    timeout_minutes: Positive = 1440
    """Cancel a stage that has been queued or running on its pool for this long"""
    checkpoint_seconds: NonNegative = 30
    """Interval between training checkpoints"""


class StudyParams(Section):
    budget: dict[str, bool | int | float | str | None] = Field(
        default={"pretrain.max_steps": 600, "finetune.max_steps": 100}
    )
    """Overrides of the other settings during a study"""

    @field_validator("budget", mode="before")
    @classmethod
    def _flatten_budget(cls, budget: object) -> object:
        return dict(flatten_keys(budget)) if isinstance(budget, Mapping) else budget


class Params(Section):
    seed: Annotated[Integer, Field(ge=0, lt=2**32)] = 0
    """Seeds the split and the training"""
    image: ImageParams = ImageParams()
    """How every image is decoded, in training and in prediction"""
    # BaseModel already has an attribute called `validate`.
    validation: ValidateParams = Field(default=ValidateParams(), alias="validate")
    """The data checks"""
    split: SplitParams = SplitParams()
    """The split into support images (for training) and queries (for evaluation)"""
    pretrain: PretrainParams = PretrainParams()
    """Learn the embedding on the base classes"""
    imprint: ImprintParams = ImprintParams()
    """Give each novel class the mean embedding of its support images"""
    finetune: FinetuneParams = FinetuneParams()
    """Tune on the novel support images"""
    evaluate: EvaluateParams = EvaluateParams()
    """Score both models on the queries, and calibrate the better one"""
    promote: PromoteParams = PromoteParams()
    """Register the candidate; make it the champion if it passes the gate"""
    schedule: ScheduleParams = ScheduleParams()
    """Retraining under `hffsl up`"""
    workers: WorkersParams = WorkersParams()
    """Where the stages run; no change here reruns one"""
    study: StudyParams = StudyParams()
    """The papers' tables, from `hffsl study`"""

    def allows_network_selection(self) -> bool:
        """Return whether imprint.network may replace the network, which is then never trained."""
        has_means = self.pretrain.method == "am-softmax" and self.imprint.base_weights == "means"
        is_frozen = self.finetune.tune == "weights" and not self.finetune.hallucinate.count
        is_enabled = self.pretrain.pretrained and self.imprint.network != "float"
        return is_enabled and has_means and is_frozen

    def get_model_settings(self) -> dict[str, Any]:
        """Return the settings that affect a model or its metrics, by dotted key."""
        others = {"promote", "schedule", "workers", "study"}
        return dict(flatten_keys(self.model_dump(by_alias=True, exclude=others)))

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        poses = {self.pretrain.class_poses, self.finetune.class_poses}
        if self.split.rotations and poses & {"turns", "all"}:
            raise ValueError("split.rotations already adds the rotations: use class_poses: mirror")
        if self.image.fit == "ink+pad" and self.pretrain.backbone != "compact":
            raise ValueError("image.fit: ink+pad needs pretrain.backbone: compact")
        method = self.pretrain.method
        if method != "am-softmax" and (self.imprint.whiten or self.imprint.balance):
            raise ValueError(f"pretrain.method: {method} needs imprint.whiten and balance: false")
        has_means = method in CLASSIFICATION_METHODS and self.imprint.base_weights == "means"
        if self.imprint.hubs and not has_means:
            raise ValueError("imprint.hubs needs class means: not a baseline, nor learned weights")
        return self

    @model_validator(mode="after")
    def _check_learned_weights(self) -> Self:
        """Training uses one unwhitened view, so learned class weights fit no other embedding."""
        is_single_view = self.imprint.views == "upright" and not self.imprint.whiten
        if is_single_view or self.pretrain.method not in CLASSIFICATION_METHODS:
            return self
        plain = "needs imprint.views: upright and imprint.whiten: false"
        if self.finetune.tune == "weights" and self.pretrain.method == "cross-entropy":
            raise ValueError(f"finetune.tune: weights with a linear head {plain}")
        if self.imprint.base_weights == "learned":
            raise ValueError(f"imprint.base_weights: learned {plain}")
        if self.finetune.tune == "network" and not self.finetune.reimprint:
            raise ValueError(f"finetune.reimprint: false {plain}")
        return self


def describe_settings(section: type[BaseModel] = Params, prefix: str = "") -> dict[str, str]:
    """Return the description of each setting and subsection of `section`, by dotted key."""
    descriptions = {}
    for name, field in section.model_fields.items():
        key = prefix + (field.alias or name)
        descriptions[key] = field.description or ""
        if isinstance(field.default, BaseModel):
            descriptions |= describe_settings(type(field.default), f"{key}.")
    return descriptions
