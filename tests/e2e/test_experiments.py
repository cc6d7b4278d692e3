"""`dvc exp run` during a copy into data/, and hffsl's effect on other DVC projects."""

import itertools
import sys
import threading
from contextlib import contextmanager

from tests.support.commands import run_command, start_process
from tests.support.images import make_drawing, write_class

# An experiment needs a git identity for its commit.
GIT_IDENTITY = {
    f"GIT_{role}_{key}": value
    for role in ("AUTHOR", "COMMITTER")
    for key, value in (("NAME", "test"), ("EMAIL", "test@localhost"))
}


@contextmanager
def repeat_in_thread(action):
    """Call `action(index)` every 20 ms until the block ends."""
    stop = threading.Event()

    def repeat():
        for index in itertools.takewhile(lambda _: not stop.wait(0.02), itertools.count()):
            action(index)

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def test_in_place_experiment_on_changing_data_is_rejected(dvc_workspace):
    command = ("dvc", "exp", "run", "preflight")
    with repeat_in_thread(lambda _: (dvc_workspace.data / "novel/novel-00/0.png").touch()):
        output = run_command(dvc_workspace.root, *command, succeeds=False, **GIT_IDENTITY)
    assert "repeat the copy into data/, and use `dvc exp run --temp`" in output


def test_in_place_experiment_runs_right_after_copy_has_ended(dvc_workspace):
    write_class(dvc_workspace.data, "added")
    output = run_command(dvc_workspace.root, "dvc", "exp", "run", "preflight", **GIT_IDENTITY)
    assert "params.yaml is valid" in output


def test_temp_experiment_deletes_no_concurrently_added_file(dvc_workspace):
    command, files = ("dvc", "exp", "run", "--temp", "preflight"), []

    def add_image(index):
        files.append(dvc_workspace.data / f"novel/novel-00/new-{index}.png")
        make_drawing("novel-00", 100 + index).save(files[-1])

    with (
        repeat_in_thread(add_image),
        start_process(dvc_workspace.root, *command, **GIT_IDENTITY) as dvc,
    ):
        assert "Reproducing experiment" in dvc.communicate()[0]
    assert files
    assert [file for file in files if not file.exists()] == []


def test_other_dvc_project_keeps_its_environment_and_file_modes(tmp_path):
    (tmp_path / "dvc.yaml").write_text("stages:\n  show:\n    cmd: env\n")
    (tmp_path / "dvc.lock").write_text("schema: '2.0'\n")
    (tmp_path / "dvc.lock").chmod(0o600)
    (tmp_path / ".dvc").mkdir()
    (tmp_path / ".dvc/config").write_text("[core]\n    no_scm = true\n    check_update = false\n")
    command = ("env", "-u", "MLFLOW_LOGGING_LEVEL", sys.executable, "-m", "dvc", "repro")
    assert "MLFLOW_LOGGING_LEVEL" not in run_command(tmp_path, *command)
    assert "show" in (tmp_path / "dvc.lock").read_text()
    assert (tmp_path / "dvc.lock").stat().st_mode & 0o777 == 0o600
