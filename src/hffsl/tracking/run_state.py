"""What the stages of one `dvc repro` share about its MLflow run. This does not import MLflow."""

import json
import time
from typing import NamedTuple, Self

from hffsl.utils.files import write_atomic
from hffsl.workspace.paths import Workspace


def get_time_ms() -> int:
    """Return the time as MLflow stores it."""
    return int(1000 * time.time())


class RunState(NamedTuple):
    start_time: int
    """When the pipeline started."""
    run_id: str = ""
    """Empty until a stage opens the run."""

    @classmethod
    def read(cls, workspace: Workspace) -> Self:
        """A stage that runs alone, without preflight, starts the pipeline now."""
        try:
            return cls(*json.loads(workspace.run_state_file.read_bytes()))
        except (FileNotFoundError, ValueError):
            return cls(get_time_ms())

    def write(self, workspace: Workspace) -> None:
        write_atomic(workspace.run_state_file, json.dumps(self))
