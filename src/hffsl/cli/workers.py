"""The commands that use the Prefect server at PREFECT_API_URL: `stage`, `worker` and `deploy`."""

import os
import signal
from contextlib import suppress
from functools import partial
from pathlib import Path

from hffsl.config.io import read_params
from hffsl.errors import HffslError
from hffsl.pipeline.locks import acquire_stage_lock
from hffsl.pipeline.runner import run_stage
from hffsl.pipeline.spec import STAGES
from hffsl.utils.environment import API_URL_VARIABLE, DISABLE_POOLS_VARIABLE
from hffsl.workspace.paths import Workspace


def run_or_dispatch_stage(name: str, workspace: Workspace) -> str:
    """Run the stage `name` of `workspace`, and return its result message.

    Without a Prefect server it runs as a function. With one it runs as a flow: on its work pool if
    it has one, and otherwise in this process.
    """
    if not (os.environ.get(API_URL_VARIABLE) and name in STAGES):
        with acquire_stage_lock(workspace, name):
            return run_stage(name, workspace).message

    from hffsl.orchestration.services.embedded_prefect import reload_client_settings

    reload_client_settings(workspace)
    from hffsl.flows.deployments import deploy_stage
    from hffsl.flows.stages import STAGE_FLOWS
    from hffsl.orchestration.dispatch import dispatch_stage
    from hffsl.orchestration.states import run_flow

    params = read_params(workspace.params_file)
    if (pool := STAGES[name].get_work_pool(params)) and DISABLE_POOLS_VARIABLE not in os.environ:
        deploy = partial(deploy_stage, name, pool, workspace, params)
        return dispatch_stage(name, pool, workspace, params, deploy)
    return run_flow(STAGE_FLOWS[name], workspace)


def run_worker(pool: str) -> int:
    """Run a Prefect worker for `pool` with secrets masked in its output; return its exit status."""
    from hffsl.orchestration.masked_output import start_masked_process
    from hffsl.orchestration.services.group import get_worker_command, handle_stop_signals

    _check_api_url()
    with start_masked_process(get_worker_command(pool), Path.cwd(), {}, new_session=True) as worker:

        def forward_signal(signal_number: int, _frame: object) -> None:
            # As from a terminal, Ctrl-C also reaches the flow runs.
            send_signal = os.killpg if signal_number == signal.SIGINT else os.kill
            with suppress(ProcessLookupError):
                send_signal(worker.pid, signal_number)

        handle_stop_signals(forward_signal)
        exit_code = worker.wait()
    return exit_code if exit_code >= 0 else 128 - exit_code


def deploy_schedule(workspace: Workspace) -> str:
    """Deploy the flows and the schedule of `workspace`, and return a confirmation message."""
    _check_api_url()
    params = read_params(workspace.params_file)
    from hffsl.flows.deployments import deploy_flows
    from hffsl.orchestration.states import wrap_prefect_errors

    with wrap_prefect_errors():
        deploy_flows(workspace, params)
    return f"retrain/{params.promote.model_name} runs now, and then on {params.schedule.cron}"


def _check_api_url() -> None:
    if not os.environ.get(API_URL_VARIABLE):
        raise HffslError(f"set {API_URL_VARIABLE} to a Prefect server, or use `hffsl up`")
