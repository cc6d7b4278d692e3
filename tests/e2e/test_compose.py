"""The shell command of compose.yaml's worker, with a stub for `hffsl` and a mount table fixture."""

import os

import pytest
from ruamel.yaml import YAML

from tests.support.commands import REPOSITORY, run_command


@pytest.mark.parametrize(
    ("host_tz", "localtime_target", "expected_tz"),
    [
        ("", "/usr/share/zoneinfo/America/New_York", "America/New_York"),
        ("Asia/Tokyo", "/usr/share/zoneinfo/America/New_York", "Asia/Tokyo"),
        ("", "/etc/localtime", "UTC"),
    ],
)
def test_worker_gets_time_zone_of_host(host_tz, localtime_target, expected_tz, tmp_path):
    service = YAML().load(REPOSITORY / "compose.yaml")["services"]["worker"]
    assert service["environment"]["TZ"] == "${TZ:-}"
    [volume] = [volume for volume in service["volumes"] if volume.startswith("/etc/localtime:")]
    mount = f"612 590 8:1 {localtime_target} {volume.split(':')[1]} ro,relatime - ext4 /dev/sda1 rw"
    (tmp_path / "mountinfo").write_text(f"{mount}\n")
    (tmp_path / "hffsl").write_text('#!/bin/sh\necho "$TZ $1"\n')
    (tmp_path / "hffsl").chmod(0o755)
    command = [part.replace("$$", "$").replace("/proc/self/", "") for part in service["command"]]
    path = os.pathsep.join([str(tmp_path), os.defpath])
    assert run_command(tmp_path, *command, TZ=host_tz, PATH=path) == f"{expected_tz} up\n"
