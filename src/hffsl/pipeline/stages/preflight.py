"""Runs before the seven stages, every time, in a fraction of a second.

It rejects invalid settings before DVC deletes any output. It also writes a fingerprint of each
stage's code for that stage to depend on, since an installed hffsl has no source in the workspace.
"""

import os
from pathlib import Path

from hffsl.config.schema import Params
from hffsl.errors import HffslError
from hffsl.models.backbones.specification import resolve_backbone_paths, split_backbone_spec
from hffsl.pipeline.experiments import reject_experiment_on_changing_data
from hffsl.pipeline.migration import migrate_workspace
from hffsl.pipeline.spec import STAGES, StageResult
from hffsl.tracking.run_state import RunState, get_time_ms
from hffsl.utils.files import write_atomic
from hffsl.utils.hashing import compute_digest, get_file_signature
from hffsl.workspace.dvc_files import reject_empty_data
from hffsl.workspace.paths import Workspace
from hffsl.workspace.vcs import find_versioned_sources, get_data_hash


def run(workspace: Workspace, params: Params) -> StageResult:
    start_time = get_time_ms()
    reject_experiment_on_changing_data(workspace)
    if not any(path.is_file() for path in workspace.data.rglob("*")):
        reject_empty_data(workspace)
    _reject_linked_directories(workspace)
    migrate_workspace(workspace)
    # This revokes the token of a killed run, whose stage may still be waiting for a worker.
    workspace.dispatch_token_file.unlink(missing_ok=True)
    # DVC hashes data/ for validate only after that stage. Without this hash, a file that arrived
    # at that moment would count as indexed.
    inputs = {"validate": get_data_hash(workspace), "pretrain": hash_backbone(workspace, params)}
    for name, spec in STAGES.items():
        write_atomic(workspace.fingerprints / name, spec.hash_code() + inputs.get(name, ""))
    RunState(start_time).write(workspace)
    return StageResult("params.yaml is valid")


def _reject_linked_directories(workspace: Workspace) -> None:
    """DVC skips a link to a directory, so adding one would not rerun the validate stage."""
    paths = (Path(root, name) for root, names, _ in os.walk(workspace.data) for name in names)
    if any(map(Path.is_symlink, paths)):
        for source in find_versioned_sources(workspace, None):
            if source.error:
                raise source.error


def hash_backbone(workspace: Workspace, params: Params) -> str:
    """Return a digest of the backbone's local files. A new backbone is built once, as a check."""
    backbone = resolve_backbone_paths(params.pretrain.backbone, workspace.home)
    if backbone == "compact":
        return ""
    directories = filter(Path.is_absolute, map(Path, split_backbone_spec(backbone)))
    files = [file for path in directories for file in sorted(path.glob("[!.]*")) if file.is_file()]
    signatures = repr([*map(get_file_signature, files)])
    key = compute_digest([backbone, params.image.model_dump_json(), signatures])
    if not (cache_file := workspace.cache / "backbones" / key).is_file():
        _check_backbone(backbone, params)
        write_atomic(cache_file, compute_digest(file.read_bytes() for file in files))
    return cache_file.read_text()


def _check_backbone(backbone: str, params: Params) -> None:
    from hffsl.imaging.decode import Preprocessing
    from hffsl.models.fast_paths import SkipWeightInitialization
    from hffsl.models.network import Architecture
    from hffsl.models.torch_network import TorchNetwork

    architecture = Architecture(backbone, params.pretrain.width, None)
    try:
        with SkipWeightInitialization():
            TorchNetwork(architecture, Preprocessing(**params.image.model_dump()))
    except HffslError as error:
        raise HffslError(f"params.yaml: {error}") from error
