"""Links a stage's flow run to the `retrain` run whose `dvc repro` has started the stage."""

import os
from uuid import UUID, uuid4

from prefect import Task
from prefect.client.orchestration import SyncPrefectClient
from prefect.states import Pending

PARENT_RUN_VARIABLE = "HFFSL_PARENT_FLOW_RUN"


def create_parent_task_run(client: SyncPrefectClient, flow_name: str) -> UUID | None:
    """Return the `parent_task_run_id` for a run of `flow_name`, or None outside `retrain`.

    Prefect represents a subflow by a task run of its parent, which follows the subflow's state.
    """
    if not (parent_id := os.environ.get(PARENT_RUN_VARIABLE)):
        return None
    task = Task(lambda: None, name=flow_name)
    return client.create_task_run(task, UUID(parent_id), uuid4().hex, state=Pending()).id
