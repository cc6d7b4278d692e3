"""Protection of data/ under `dvc exp run` without `--temp` or `--queue`.

That form hashes data/ and then force-checks it out, before any stage runs. The checkout deletes
the files that were added in between, and all of data/ if one was added during the hashing.
"""

import json
import shutil
import time
from contextlib import suppress
from pathlib import Path

import psutil

from hffsl.errors import HffslError
from hffsl.utils.text import format_count
from hffsl.workspace.data_snapshot import take_data_snapshot
from hffsl.workspace.dvc_files import find_last_data_record, write_data_pointer
from hffsl.workspace.paths import Workspace


def reject_experiment_on_changing_data(workspace: Workspace) -> None:
    """Raise if data/ has changed since DVC started, after restoring what DVC had cached of it."""
    if not workspace.experiment_name or workspace.home.resolve() != workspace.root.resolve():
        return
    start_time = _get_dvc_start_time()
    if take_data_snapshot(workspace).changed_at < start_time:
        return
    cause = (
        "data/ changed while `dvc exp run` was starting, and without --temp DVC deletes the files "
        "that are added at that moment"
    )
    if restored_count := _restore_deleted_files(workspace, start_time):
        cause += f" ({format_count(restored_count, 'older file')} restored from its cache)"
    raise HffslError(f"{cause}: repeat the copy into data/, and use `dvc exp run --temp`")


def _get_dvc_start_time() -> float:
    """DVC is the nearest ancestor without the variable that it sets for its stages."""
    this_process = dvc = psutil.Process()
    with suppress(psutil.Error):
        for dvc in this_process.parents():
            if "DVC_EXP_NAME" not in dvc.environ():
                break
    # A creation time is off by up to a second, but the difference of two is exact.
    return time.time() - (this_process.create_time() - dvc.create_time())


def _restore_deleted_files(workspace: Workspace, start_time: float) -> int:
    """Copy back the missing files of the version of data/ that DVC cached when it started."""
    from dvc.repo import Repo

    with Repo(str(workspace.root)) as repo:
        cache_directory = Path(repo.cache.local.path)

    def get_cached_path(md5: str) -> Path:
        return cache_directory / md5[:2] / md5[2:]

    def read_index(md5: str) -> set[tuple[str, str]]:
        file = get_cached_path(md5)
        entries = json.loads(file.read_bytes()) if file.exists() else []
        return {(entry["relpath"], entry["md5"]) for entry in entries}

    recent = (file for file in cache_directory.glob("*/*.dir") if file.stat().st_ctime > start_time)
    indexes = {md5: read_index(md5) for md5 in (file.parent.name + file.name for file in recent)}
    # A shared cache also holds the directories of other workspaces.
    record = find_last_data_record(workspace)
    known_files = read_index(record["md5"]) if record else set()
    own_indexes = (md5 for md5, files in indexes.items() if not files.isdisjoint(known_files))
    data_md5 = max(own_indexes, key=lambda md5: len(indexes[md5]), default="")

    files = indexes.get(data_md5, set())
    missing_files = [(name, md5) for name, md5 in files if not (workspace.data / name).exists()]
    for name, md5 in missing_files:
        (workspace.data / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(get_cached_path(md5), workspace.data / name)
    if missing_files:
        size = sum(get_cached_path(md5).stat().st_size for _, md5 in files)
        write_data_pointer(workspace, {"md5": data_md5, "size": size, "nfiles": len(files)})
    return len(missing_files)
