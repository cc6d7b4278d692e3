"""The children of `hffsl run`, `hffsl up` and `hffsl ui`: access, output and lifetime.

Ordered scenario. The pipeline is one stage that prints a password and then blocks.
"""

import os
import termios
from contextlib import suppress

import httpx
import pytest

from hffsl.pipeline.spec import WORKSPACE_FORMAT
from tests.support.commands import get_listening_addresses, start_process
from tests.support.running_command import RunningCommand, get_origin, start_command
from tests.support.workspaces import copy_workspace

pytestmark = pytest.mark.servers

PIPELINE = f"""
stages:
  preflight:
    cmd: sh block.sh
    meta:
      workspace_format: {WORKSPACE_FORMAT}
"""
STAGE_SCRIPT = """
test -t 2 && echo "terminal size: $(stty size <&2)"
printf '\\rpostgresql://team:hunter2@db/mlflow 50%%' >&2
sleep 600
"""


class TerminalCommand(RunningCommand):
    def __init__(self, process, terminal_fd):
        super().__init__(process, None)
        self._terminal_fd, self._output = terminal_fd, b""
        os.set_blocking(terminal_fd, False)

    def read_log(self):
        with suppress(OSError):
            self._output += os.read(self._terminal_fd, 2**16)
        return self._output.decode(errors="replace")


@pytest.fixture(scope="module")
def shop(dvc_template, tmp_path_factory):
    shop = copy_workspace(dvc_template, tmp_path_factory.mktemp("children") / "my shop")
    shop.pipeline_file.write_text(PIPELINE)
    (shop.root / "block.sh").write_text(STAGE_SCRIPT)
    return shop


@pytest.fixture(scope="module")
def run_process(shop):
    """`hffsl run` on a terminal, with its stage running."""
    terminal_fd, child_fd = os.openpty()
    termios.tcsetwinsize(child_fd, (30, 123))
    with start_process(shop.root, "hffsl", "run", stdout=child_fd) as process:
        command = TerminalCommand(process, terminal_fd)
        command.wait_until(lambda: "50%" in command.read_log())
        yield command
    os.close(terminal_fd)
    os.close(child_fd)


@pytest.fixture(scope="module")
def up_process(shop, run_process):  # noqa: ARG001 (starts while `hffsl run` is running)
    with start_command(shop.root, shop.root.parent / "up.log", "hffsl", "up") as command:
        yield command


def test_run_masks_password_in_stage_output(run_process):
    assert "\rpostgresql://team:***@db/mlflow 50%" in run_process.read_log()


def test_run_gives_stage_a_terminal_for_progress_bars(run_process):
    assert "terminal size: 30 123\r\n" in run_process.read_log()


def test_temporary_server_requires_token(run_process, shop):
    [address] = get_listening_addresses(run_process.get_descendants())
    assert address.ip == "127.0.0.1"
    url = f"http://127.0.0.1:{address.port}/api/flow_runs/count"
    assert httpx.post(url, trust_env=False).status_code == 401
    token = (shop.prefect_home / "token").read_text()
    assert httpx.post(url, auth=("", token), trust_env=False).json() == 1


def test_up_waits_for_run(up_process):
    up_process.wait_until(up_process.read_log)
    assert up_process.read_log() == "Waiting for `hffsl run` to finish\n"


def test_sigkill_of_run_ends_server_dvc_and_stage(run_process):
    assert "sleep" in [process.name() for process in run_process.get_descendants()]
    run_process.assert_sigkill_ends_descendants()


def test_sigkill_of_up_ends_servers_and_workers(up_process):
    up_process.wait_for_urls()
    assert len(up_process.get_descendants()) >= 4
    up_process.assert_sigkill_ends_descendants()


def test_ui_requires_token_and_ends_after_sigkill(shop, tmp_path):
    with start_command(shop.root, tmp_path / "log", "hffsl", "ui") as ui:
        [login_url] = ui.wait_for_urls()
        url = f"{get_origin(login_url)}/api/2.0/mlflow/registered-models/search"
        with httpx.Client(trust_env=False, timeout=60) as client:
            assert client.get(url).status_code == 401
            client.get(login_url)
            assert len(client.get(url).json()["registered_models"]) == 1
        ui.assert_sigkill_ends_descendants()
