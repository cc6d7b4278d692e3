"""Recovery of data.dvc and dvc.lock, which DVC rewrites before hffsl can check anything.

Never write a data.dvc that has no hash: `dvc checkout` and `dvc pull` then delete all of data/.
"""

import io
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from ruamel.yaml import YAML

from hffsl.config.io import read_yaml
from hffsl.errors import HffslError
from hffsl.utils.files import write_atomic
from hffsl.workspace.paths import Workspace
from hffsl.workspace.vcs import get_data_hash, read_locked_entries, try_git

MERGE_CONFLICT_MARKER = b"<<<<<<<"


def find_last_data_record(workspace: Workspace) -> dict[str, Any] | None:
    """Return DVC's entry for the last validated data, or else for nonempty committed data."""
    records = read_locked_entries(workspace, "validate", "deps")
    records += _read_committed_pointer(workspace).get("outs", [])
    return next((item for item in records if item["path"] == "data" and item.get("nfiles")), None)


def write_data_pointer(workspace: Workspace, record: dict[str, Any]) -> None:
    """Write the `md5`, `size` and `nfiles` of `record` to data.dvc, and keep its other keys."""
    yaml, text = YAML(), io.StringIO()
    current = yaml.load(workspace.data_pointer) if get_data_hash(workspace) else None
    pointer = current or _read_committed_pointer(workspace) or {"outs": [{}]}
    pointer["outs"][0].update(record)
    yaml.dump(pointer, text)
    write_atomic(workspace.data_pointer, text.getvalue())


def reject_empty_data(workspace: Workspace) -> NoReturn:
    """Raise for a data/ without images, after undoing DVC's record of it in data.dvc."""
    hint = "add class directories to it"
    if record := find_last_data_record(workspace):
        write_data_pointer(workspace, record)
        hint = (
            "mount it or copy them back; data.dvc keeps the last version with images, and "
            "`hffsl restore VERSION DIR` writes a registered version's images to a new directory"
        )
    raise HffslError(f"data/ has no images: {hint}")


def repair_dvc_files(workspace: Workspace, log: Callable[[str], None]) -> bool:
    """Repair DVC's files that a kill or a full disk truncated. Return whether there were any."""
    rwlock_file = workspace.root / ".dvc/tmp/rwlock"

    def is_lock_truncated() -> bool:
        return workspace.lock_file.exists() and _is_truncated(workspace.lock_file, _is_valid_lock)

    def is_pointer_truncated() -> bool:
        return _is_truncated(workspace.data_pointer, _is_valid_pointer)

    def is_rwlock_empty() -> bool:
        return rwlock_file.exists() and not rwlock_file.stat().st_size

    checks = (is_lock_truncated, is_pointer_truncated, is_rwlock_empty)
    if not ((workspace.root / ".dvc").is_dir() and any(check() for check in checks)):
        return False
    from dvc.lock import LockError, make_lock
    from dvc.repo import Repo, lock_repo

    # While DVC holds its lock, it may be in the middle of a write that will complete.
    with suppress(LockError), Repo(str(workspace.root)) as repo, lock_repo(repo):
        uses_hardlinks = repo.config["core"].get("hardlink_lock", False)
        with make_lock(f"{rwlock_file}.lock", repo.tmp_dir, hardlink_lock=uses_hardlinks):
            if is_rwlock_empty():  # It lists the paths that running stages use.
                log(".dvc/tmp/rwlock was truncated, and is deleted")
                rwlock_file.unlink()
        if is_lock_truncated():
            # DVC's run cache restores the outputs of the training stages without a rerun.
            log("dvc.lock was truncated, and is rebuilt")
            workspace.lock_file.unlink()
        if is_pointer_truncated():
            log("data.dvc was truncated, and is rebuilt")
            workspace.data_pointer.unlink(missing_ok=True)
            if record := find_last_data_record(workspace):
                write_data_pointer(workspace, record)
            elif workspace.data.is_dir():
                repo.add(str(workspace.data), relink=False)
    return True


def _is_truncated(file: Path, is_valid: Callable[[dict[str, Any]], bool]) -> bool:
    if file.exists() and MERGE_CONFLICT_MARKER in file.read_bytes():
        return False
    with suppress(HffslError):
        return not is_valid(read_yaml(file))
    return True


def _is_valid_lock(document: dict[str, Any]) -> bool:
    from dvc.schema import COMPILED_LOCKFILE_SCHEMA
    from dvc.utils.strictyaml import YAMLValidationError, validate

    with suppress(YAMLValidationError):
        return bool(validate(document, COMPILED_LOCKFILE_SCHEMA))
    return False


def _is_valid_pointer(document: dict[str, Any]) -> bool:
    match document:
        case {"outs": [{"md5": str(), "path": "data"}, *_]}:
            return True
    return False


def _read_committed_pointer(workspace: Workspace) -> dict[str, Any]:
    return YAML().load(try_git(workspace, "show", "HEAD:./data.dvc")) or {}
