import os

from hffsl.orchestration.masked_output import open_masked_output
from tests.support.commands import wait_until


def test_masked_output_masks_password_split_across_writes(tmp_path):
    log_file = tmp_path / "log"
    with log_file.open("wb") as log, open_masked_output(log.fileno()) as write_fd:
        os.write(write_fd, b"not UTF-8: \xff\nhttp://team:hun")
        wait_until(log_file.read_bytes, interval=0.01)
        os.write(write_fd, b"ter2@host")
    assert log_file.read_bytes() == b"not UTF-8: \xff\nhttp://team:***@host"
