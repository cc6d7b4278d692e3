"""The outcome of a stage or of a retraining run, and the tags that record it."""

from enum import StrEnum

# Tags of the registered model.
HOLD_TAG = "hold"
DECISION_TAG = "last_decision"
OUTCOME_TAG = "last_outcome"
DECISION_TIME_TAG = "decided_at"


class Outcome(StrEnum):
    """Determines the Prefect state of a flow run, independently of the run's message."""

    COMPLETED = "completed"
    IDLE = "idle"
    """A scheduled run did not start the pipeline."""
    PROMOTED = "promoted"
    """The candidate became the champion."""
    BLOCKED = "blocked"
    """The candidate failed the promotion gate."""
    HELD = "held"
    """The candidate passed the gate, but a rollback suspends promotions."""
