"""Logs the candidate in MLflow, registers it, and moves the champion if it passes the gate.

DVC cannot see the registry, so this stage runs every time and is idempotent.
"""

from hffsl.config.schema import Params
from hffsl.pipeline.spec import STAGES, StageResult
from hffsl.tracking.local_store import read_store_state
from hffsl.tracking.run_state import RunState
from hffsl.tracking.status import refresh_status_cache
from hffsl.utils.files import write_atomic
from hffsl.utils.hashing import compute_digest, hash_directory
from hffsl.workspace.paths import Workspace
from hffsl.workspace.vcs import check_data_unchanged, prune_outdated_weights


def run(workspace: Workspace, params: Params) -> StageResult:
    check_data_unchanged(workspace)
    model_digest, cache_file = hash_directory(workspace.candidate), workspace.cache / "promoted.txt"
    # Experiments may run concurrently, and only one may create the database.
    with workspace.get_lock("registry"):
        cache_file.touch()
        cached_key, _, message = cache_file.read_text("utf-8").partition(" ")
        is_run_open = bool(RunState.read(workspace).run_id)
        if not is_run_open and cached_key == _compute_cache_key(workspace, params, model_digest):
            result = StageResult(f"nothing new; {message}")
        else:
            result = _promote_candidate(workspace, params, model_digest)
            key = _compute_cache_key(workspace, params, model_digest)
            write_atomic(cache_file, f"{key or ''} {result.message}")
    workspace.run_state_file.unlink(missing_ok=True)
    return result


def _compute_cache_key(workspace: Workspace, params: Params, model_digest: str) -> str | None:
    """While this is unchanged, MLflow need not be imported. It is None for a remote store."""
    if (store := read_store_state(workspace)) is None:
        return None
    files = (workspace.metrics.read_bytes(), workspace.data_pointer.read_bytes())
    settings = f"{params.model_dump_json()} {workspace.experiment_name}"
    return compute_digest([model_digest, settings, STAGES["promote"].hash_code(), *files, *store])


def _promote_candidate(workspace: Workspace, params: Params, model_digest: str) -> StageResult:
    import pandas as pd

    from hffsl.pipeline.artifacts import open_dataset
    from hffsl.tracking.client import open_client
    from hffsl.tracking.gate_runner import CandidateGate
    from hffsl.tracking.promotion import apply_gate
    from hffsl.tracking.registry import Registry
    from hffsl.tracking.runs import record_run
    from hffsl.tracking.snapshots import tag_versions

    with open_client(workspace) as client:
        registry = Registry(client, params.promote.model_name)
        mlflow_run, is_new = record_run(registry, workspace, params, model_digest)
        if workspace.experiment_name:
            name = mlflow_run.info.run_name
            return StageResult(f"logged the run {name}; an experiment registers nothing")
        version = registry.register(mlflow_run, model_digest)
        tag_versions(workspace, registry)
        dataset = open_dataset(workspace, pd.read_parquet(workspace.results))
        gate = CandidateGate(registry, version, workspace, dataset, params)
        result = StageResult(*apply_gate(registry, version, gate.run))
        if is_new:  # Its duration includes the gate.
            client.set_terminated(mlflow_run.info.run_id)
    refresh_status_cache(workspace)
    prune_outdated_weights(workspace)
    return result
