"""A long-running hffsl command, whose output goes to a file."""

import re
from contextlib import contextmanager, suppress

import httpx
import psutil

from tests.support.commands import filter_live_processes, start_process, wait_until


class RunningCommand:
    def __init__(self, process, log_file):
        self.process, self._log_file = process, log_file

    def read_log(self):
        return self._log_file.read_text()

    def wait_until(self, condition):
        def check_condition():
            assert self.process.poll() is None, self.read_log()
            return condition()

        return wait_until(check_condition, interval=0.5)

    def wait_for_urls(self):
        """Return the URLs that the command prints once its servers are ready."""
        self.wait_until(lambda: "Ctrl-C" in self.read_log())
        return [httpx.URL(url) for url in re.findall(r"http://\S+", self.read_log())]

    def get_descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def assert_sigkill_ends_descendants(self):
        descendants = self.get_descendants()
        assert descendants
        self.process.kill()
        try:
            wait_until(lambda: not filter_live_processes(descendants), timeout=60)
        finally:
            for process in descendants:
                with suppress(psutil.NoSuchProcess):
                    process.kill()


@contextmanager
def start_command(directory, log_file, *command, **environment):
    with (
        log_file.open("w") as log,
        start_process(directory, *command, stdout=log, **environment) as process,
    ):
        try:
            yield RunningCommand(process, log_file)
        finally:
            process.terminate()
            process.wait()


def get_origin(url):
    return f"http://{url.host}:{url.port}"
