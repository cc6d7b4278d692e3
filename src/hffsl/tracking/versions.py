"""A person's choice of the champion. MLflow is imported only when one is made."""

from hffsl.tracking.status import refresh_status_cache
from hffsl.workspace.paths import Workspace


def change_champion(workspace: Workspace, number: int | None) -> str:
    """Promote version `number`, or roll back for None. Return the decision's message."""
    from hffsl.tracking import promotion
    from hffsl.tracking.registry import open_registry

    with workspace.get_lock("registry"), open_registry(workspace) as registry:
        message = (
            promotion.roll_back(registry)
            if number is None
            else promotion.promote_manually(registry, number)
        )
    refresh_status_cache(workspace)
    return message
