"""Shows a stage's progress in the pipeline's MLflow run. MLflow is imported only if it is slow.

A short stage leaves the run to a later one, or to promote, which dates it back to the pipeline's
start. So a small dataset change imports MLflow once, and an idle pipeline logs nothing.
"""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from hffsl.config.schema import Params
from hffsl.errors import HffslError
from hffsl.tracking.run_state import RunState
from hffsl.workspace.paths import Workspace

OPEN_DELAY_SECONDS = 5
UPDATE_SECONDS = 2
STOP_TIMEOUT_SECONDS = 30


@contextmanager
def track_stage(workspace: Workspace, params: Params, stage_name: str) -> Iterator[None]:
    """Stream the stage's training curve during the block. If it raises, end any open run."""
    is_done = threading.Event()
    arguments = (workspace, params, stage_name, is_done)
    thread = threading.Thread(target=_stream_stage, args=arguments, daemon=True)
    workspace.live_curve.unlink(missing_ok=True)
    if stage_name != "promote":  # It logs the run itself, or nothing.
        thread.start()
    try:
        try:
            yield
        finally:
            is_done.set()
            if thread.is_alive():
                thread.join(STOP_TIMEOUT_SECONDS)
    except (Exception, KeyboardInterrupt) as error:
        if RunState.read(workspace).run_id:
            from hffsl.tracking.run_stream import end_failed_run

            with suppress(HffslError, OSError):
                end_failed_run(workspace, params, stage_name, error)
        raise


def _stream_stage(
    workspace: Workspace, params: Params, stage_name: str, is_done: threading.Event
) -> None:
    if is_done.wait(OPEN_DELAY_SECONDS):
        return
    from hffsl.tracking.run_stream import RunStream

    try:
        with RunStream.open(workspace, params, stage_name) as stream:
            while not is_done.is_set():
                stream.update()
                is_done.wait(UPDATE_SECONDS)
    except (HffslError, OSError) as error:  # The stage continues, and promote logs everything.
        sys.stderr.write(f"warning: this stage is not shown in MLflow until the end: {error}\n")
