import os
import time
from types import SimpleNamespace

from hffsl.workspace import data_snapshot
from hffsl.workspace.data_snapshot import take_data_snapshot, wait_until_data_stable
from hffsl.workspace.paths import Workspace


def test_wait_until_data_stable_waits_for_copy_that_preserves_mtime(tmp_path, monkeypatch):
    workspace = Workspace(tmp_path)
    workspace.data.mkdir()
    partial_file, archive = workspace.data / ".archive.zip.part", workspace.data / "archive.zip"

    def copy_in_chunks():
        for byte_count in range(1, 16):
            partial_file.write_bytes(bytes(byte_count))
            for path in (partial_file, workspace.data):
                os.utime(path, (0, 0))
            yield
        partial_file.rename(archive)

    # Each sleep returns immediately and advances the copy by one chunk.
    copy_steps = copy_in_chunks()
    next(copy_steps)
    clock = SimpleNamespace(time=time.time, sleep=lambda _seconds: next(copy_steps, None))
    monkeypatch.setattr(data_snapshot, "time", clock)

    snapshot = wait_until_data_stable(workspace, 3600, log=lambda _message: None)
    assert archive.exists()
    assert snapshot == take_data_snapshot(workspace)
