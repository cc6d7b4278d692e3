"""The declaration of the stages, from which dvc.yaml, the flows and the fingerprints derive."""

from typing import Any, NamedTuple

from hffsl.config.schema import Params
from hffsl.tracking.outcome import Outcome
from hffsl.utils.hashing import compute_digest, hash_code

WORKSPACE_FORMAT = 3
MODEL_CODE = "imaging models training data/split.py inference/classifier.py"
SELECTION_FILE = "artifacts/network_selection.json"


class StageResult(NamedTuple):
    message: str
    outcome: Outcome = Outcome.COMPLETED


class StageSpec(NamedTuple):
    """A stage, which `run` in the module hffsl.pipeline.stages.NAME implements.

    The fields `code`, `deps`, `params` and `outs` are space-separated lists.
    """

    name: str
    description: str
    deps: str
    params: str
    outs: str
    code: str = MODEL_CODE
    """The paths in the hffsl package whose changes rerun the stage."""

    @property
    def uses_gpu(self) -> bool:
        """Whether the stage runs a network."""
        return "models" in self.code.split()

    def get_work_pool(self, params: Params) -> str | None:
        return params.workers.gpu_pool if self.uses_gpu else params.workers.cpu_pool

    def format_params(self, params: Params) -> str:
        """Return the stage's sections of `params` as text, for a digest."""
        sections = {key.partition(".")[0] for key in self.params.split()}
        return repr([params.model_dump(by_alias=True)[section] for section in sorted(sections)])

    def hash_code(self) -> str:
        """Return a digest of the stage's code and of the defaults of its settings."""
        code = hash_code(f"pipeline/stages/{self.name}.py", *self.code.split())
        return compute_digest([code, self.format_params(Params())])


_SPECS = (
    StageSpec(
        "validate",
        "List, hash and decode each image once; check the index with Great Expectations.",
        code="imaging data/*.py data/annotations pipeline/expectations.py",
        deps="data",
        params="image validate",
        outs="artifacts/listing.parquet reports/rejected.csv reports/data_docs.html",
    ),
    StageSpec(
        "split",
        "Assign class roles, and split the images into support set and queries.",
        code="data/split.py data/roles.py data/wordnet.py",
        deps="artifacts/listing.parquet",
        params="seed split pretrain.choose_epoch",
        outs="artifacts/split.parquet artifacts/base_support.parquet artifacts/val_samples.parquet",
    ),
    StageSpec(
        "pretrain",
        "Learn the embedding on the base classes.",
        deps="artifacts/base_support.parquet artifacts/val_samples.parquet",
        params="seed image pretrain",
        outs="artifacts/pretrained reports/curves/pretrain.csv",
    ),
    StageSpec(
        "imprint",
        "Select the network, and append the novel classes.",
        code=f"{MODEL_CODE} evaluation/network_selection.py evaluation/cross_validation.py "
        "evaluation/duplicates.py",
        deps="artifacts/pretrained artifacts/split.parquet",
        params="imprint finetune.tune finetune.hallucinate.count",
        outs=f"artifacts/imprinted {SELECTION_FILE}",
    ),
    StageSpec(
        "finetune",
        "Tune the network, or the class weights alone, on the novel support images.",
        deps="artifacts/imprinted artifacts/split.parquet",
        params="seed imprint finetune",
        outs="artifacts/finetuned reports/curves/finetune.csv",
    ),
    StageSpec(
        "evaluate",
        "Score both models, select the better one as the candidate, audit the data, and report.",
        code=f"{MODEL_CODE} evaluation/*.py evaluation/gate/results.py auditing reporting",
        deps="artifacts/imprinted artifacts/finetuned artifacts/split.parquet "
        "artifacts/listing.parquet reports/rejected.csv",
        params="split.shots pretrain.pretrained imprint finetune.tune evaluate",
        outs="artifacts/candidate artifacts/results.parquet reports/curves/accuracy_by_classes.csv "
        "reports/plots reports/samples reports/curves/accuracy_by_shots.csv reports/audit.csv "
        "reports/per_class.csv reports/report.html",
    ),
    StageSpec(
        "promote",
        "Log the run, register the candidate, and move the champion if it passes the gate.",
        code="tracking export evaluation/gate",
        deps="artifacts/candidate artifacts/results.parquet reports/metrics.json",
        params="promote",
        outs="",
    ),
)
STAGES = {spec.name: spec for spec in _SPECS}


def _declare_output(stage_name: str, path: str) -> object:
    """The index and the selection continue their history, and unchanged tables keep their bytes."""
    persists = stage_name in ("validate", "split") or path == SELECTION_FILE
    return {path: {"persist": True}} if persists else path


def build_pipeline() -> dict[str, Any]:
    """Return the content of dvc.yaml."""
    stages: dict[str, dict[str, Any]] = {
        "preflight": {
            "desc": "Check params.yaml, and fingerprint the code so that an upgrade reruns stages.",
            "cmd": "hffsl stage preflight",
            "always_changed": True,
            "deps": ["data"],
            "outs": [{"artifacts/code": {"cache": False, "persist": True}}],
            "meta": {"workspace_format": WORKSPACE_FORMAT},
        }
    }
    for name, spec in STAGES.items():
        stage = stages[name] = {"desc": spec.description, "cmd": f"hffsl stage {name}"}
        stage |= {"deps": spec.deps.split(), "params": spec.params.split()}
        if spec.outs:
            stage["deps"].insert(0, f"artifacts/code/{name}")
            stage["outs"] = [_declare_output(name, path) for path in spec.outs.split()]
    stages["evaluate"]["metrics"] = [{"reports/metrics.json": {"cache": False}}]
    stages["promote"]["always_changed"] = True  # DVC cannot see the registry.
    accuracy = {"reports/curves/accuracy_by_classes.csv": ["imprinted", "finetuned"]}
    accuracy_plot = {"x": "classes", "y": accuracy, "y_label": "top-1 (%)"}
    plots = [
        {"Pretraining": {"x": "step", "y": {"reports/curves/pretrain.csv": "loss"}}},
        {"Fine-tuning": {"x": "step", "y": {"reports/curves/finetune.csv": "loss"}}},
        {"Accuracy against the number of classes": accuracy_plot},
    ]
    return {"stages": stages, "plots": [*plots, "reports/plots"]}
