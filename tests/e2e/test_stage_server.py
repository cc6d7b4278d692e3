"""The stage server under the real DVC, with a copy of hffsl whose split stage is a probe."""

import os
import shutil
import signal
import stat
from pathlib import Path

import psutil
import pytest

from hffsl.utils.hashing import PACKAGE_DIRECTORY
from tests.support.commands import filter_live_processes, start_process, wait_until

# It replaces the module that runs a stage, and prints who does so.
PROBE = """
import os, pathlib, time

def run_or_dispatch_stage(name, workspace):
    print("probe original", os.environ["DVC_STAGE"], os.getpid(), os.getppid(), flush=True)
    try:
        while pathlib.Path("block").exists():
            time.sleep(0.02)
    except KeyboardInterrupt:
        time.sleep(0.3)  # A second interrupt would arrive meanwhile.
        print("interrupted once", flush=True)
        raise
    return "done"
"""


@pytest.fixture
def start_dvc(dvc_workspace, tmp_path_factory):
    """Return a function that starts `dvc repro` on stages with the given commands."""
    package = shutil.copytree(PACKAGE_DIRECTORY, dvc_workspace.root / "code/hffsl")
    (package / "cli/workers.py").write_text(PROBE)
    server = package / "cli/stage_server.py"  # Without the libraries, it starts quickly.
    preload = "MODULES_BY_STAGE = {}\nPREFECT_MODULES = "
    server.write_text(server.read_text().replace("PREFECT_MODULES = ", preload))
    environment = {"PYTHONPATH": str(package.parent), "TMPDIR": str(tmp_path_factory.mktemp("t"))}

    def start(*commands):
        stages = "".join(f"  stage{i}:\n    cmd: {command}\n" for i, command in enumerate(commands))
        dvc_workspace.pipeline_file.write_text(f"stages:\n{stages}")
        return start_process(dvc_workspace.root, "dvc", "repro", **environment)

    start.socket_root = Path(environment["TMPDIR"])
    return start


def read_probe(process):
    """Return the code version, the stage, the process ID and its parent's from the next probe."""
    version, stage, *pids = next(x for x in process.stdout if x.startswith("probe")).split()[1:]
    return version, stage, *map(int, pids)


def test_stages_share_server_that_reloads_edited_code_and_ends_with_dvc(start_dvc):
    stage, edit = "hffsl stage split", "sed -i s/original/edited/ code/hffsl/cli/workers.py"
    with start_dvc(stage, stage, edit, stage, "nice hffsl stage imprint") as dvc:
        probes = [read_probe(dvc) for _ in range(4)]
        assert dvc.wait() == 0
    versions, stages, pids, parent_pids = zip(*probes, strict=True)
    assert versions == ("original", "original", "edited", "edited")
    assert stages == ("stage0", "stage1", "stage3", "stage4")
    assert len(set(pids)) == 4
    assert parent_pids[0] == parent_pids[1] == parent_pids[2] != parent_pids[3]
    wait_until(lambda: not list(start_dvc.socket_root.glob("hffsl-*")), timeout=20)


@pytest.mark.parametrize("target", ["dvc", "client", "server", "stage", "interrupt"])
def test_no_process_outlives_run(target, start_dvc):
    Path("block").touch()
    with start_dvc("hffsl stage split") as dvc:
        stage, server = map(psutil.Process, read_probe(dvc)[2:])
        [directory] = start_dvc.socket_root.glob("hffsl-*")
        assert stat.S_IMODE(directory.stat().st_mode) == 0o700
        pids = {"dvc": dvc.pid, "client": server.ppid(), "server": server.pid, "stage": stage.pid}
        if target == "interrupt":
            os.killpg(dvc.pid, signal.SIGINT)  # As a terminal does.
        else:
            os.kill(pids[target], signal.SIGKILL)
        wait_until(lambda: not filter_live_processes([stage, server]), timeout=20, interval=0.05)
        assert dvc.wait(20) != 0
        assert ("interrupted once" in dvc.stdout.read()) == (target == "interrupt")


def test_stage_sends_nothing_to_socket_in_directory_that_others_can_write(start_dvc):
    with start_dvc("hffsl stage split", "chmod 777 $TMPDIR/hffsl-*", "hffsl stage split") as dvc:
        assert read_probe(dvc)[3] != read_probe(dvc)[3]
        assert dvc.wait() == 0
