"""Changes of the champion: by the promotion gate, by rollback and by manual promotion.

The tags `decision` and `reason` of a model version record the decision about it. The tags of the
registered model record the last decision, the champion history and any hold.
"""

from collections.abc import Callable
from datetime import datetime

from mlflow.entities.model_registry import ModelVersion

from hffsl.errors import HffslError
from hffsl.evaluation.gate.decision import Decision
from hffsl.tracking.outcome import DECISION_TAG, DECISION_TIME_TAG, HOLD_TAG, OUTCOME_TAG, Outcome
from hffsl.tracking.registry import CHALLENGER, CHAMPION, Registry
from hffsl.utils.text import format_code

# The candidate and the champion after the last evaluation of the gate.
GATE_STATE_TAG = "last_round"
HISTORY_TAG = "earlier_champions"
MAX_HISTORY_LENGTH = 200
OVERRIDE_HINT = "; if this is intended, run `hffsl promote {}`"

type GateResult = tuple[str, Outcome]
type GateRunner = Callable[[ModelVersion | None, list[str]], Decision]
"""Takes the champion, and the numbers of the previous champions."""


def apply_gate(registry: Registry, version: ModelVersion, run_gate: GateRunner) -> GateResult:
    """Make `version` the champion or the challenger. Return a message and the outcome."""
    champion, tags = registry.find_by_alias(CHAMPION), registry.get_tags()
    gate_state, last_state = _format_gate_state(version, champion), tags.get(GATE_STATE_TAG, "")
    if champion and champion.version == version.version:
        if "decision" not in champion.tags:  # The stage was killed before it wrote the tag.
            _record_decision(registry, version, Outcome.PROMOTED, "in an interrupted run")
        registry.set_tags({GATE_STATE_TAG: gate_state})
        message = f"{registry.format_version(version)} is the champion already"
        if registry.find_by_alias(CHALLENGER):  # The change that produced it was reverted.
            registry.clear_challenger()
            _set_last_decision(registry, f"withdrawn: no challenger is left, and {message}")
        return message, Outcome.COMPLETED
    is_same_candidate = last_state.startswith(f"candidate {version.version},")
    if champion and is_same_candidate and last_state != gate_state:
        message = f"{registry.format_version(champion)} was made champion manually, and remains so"
        return message, Outcome.COMPLETED

    decision = run_gate(champion, _get_champion_history(registry, champion) if champion else [])
    reason = decision.describe()
    if decision.passed and not (champion and HOLD_TAG in tags):
        _set_champion(registry, version, champion)
        return _record_gate_result(registry, version, Outcome.PROMOTED, reason)
    registry.set_alias(CHALLENGER, version)
    if decision.passed and champion:
        reason = f"it passes the gate, but a rollback holds version {champion.version}; {reason}"
        return _record_gate_result(registry, version, Outcome.HELD, reason)
    reason += OVERRIDE_HINT.format(version.version)
    return _record_gate_result(registry, version, Outcome.BLOCKED, reason)


def roll_back(registry: Registry) -> str:
    """Restore the previous champion, and suspend promotions. Return the decision's message."""
    champion = registry.get_champion()
    history = _get_champion_history(registry, champion)
    if not history:
        raise HffslError(f"{registry.format_version(champion)} has no previous champion")
    previous = registry.get_intact_version(history.pop())
    # The hold is written first, so that an interrupted rollback also suspends promotions.
    registry.set_tags({HOLD_TAG: "until `hffsl promote VERSION`", HISTORY_TAG: " ".join(history)})
    registry.set_alias(CHAMPION, previous)
    registry.set_alias(CHALLENGER, champion)
    reason = f"version {previous.version} is the champion until `hffsl promote VERSION`"
    return _record_decision(registry, champion, "rolled back", reason)


def promote_manually(registry: Registry, number: int) -> str:
    """Make version `number` the champion regardless of the gate, and end any hold.

    The gate does not revert this until there is a new candidate. Return the decision's message.
    """
    version = registry.get_intact_version(str(number))
    _set_champion(registry, version, registry.find_by_alias(CHAMPION))
    if last_state := registry.get_tags().get(GATE_STATE_TAG):
        registry.set_tags({GATE_STATE_TAG: f"{last_state.partition(',')[0]}, overruled"})
    reason = "manually"
    if version.tags.get("decision") == Outcome.BLOCKED:
        finding = version.tags["reason"].removesuffix(OVERRIDE_HINT.format(number))
        reason += f", though the gate found: {finding}"
    return _record_decision(registry, version, Outcome.PROMOTED, reason)


def _set_champion(registry: Registry, version: ModelVersion, champion: ModelVersion | None) -> None:
    """Replace `champion` with `version`, and remove the challenger and any hold."""
    if champion and champion.version != version.version:
        history = [*_get_champion_history(registry, champion), str(champion.version)]
        registry.set_tags({HISTORY_TAG: " ".join(history[-MAX_HISTORY_LENGTH:])})
    registry.set_alias(CHAMPION, version)
    registry.clear_challenger()
    if HOLD_TAG in registry.get_tags():
        registry.client.delete_registered_model_tag(registry.name, HOLD_TAG)


def _get_champion_history(registry: Registry, champion: ModelVersion) -> list[str]:
    """Return the version numbers of the previous champions except `champion`, oldest first."""
    numbers = registry.get_tags().get(HISTORY_TAG, "").split()
    return [number for number in numbers if number != str(champion.version)]


def _record_gate_result(
    registry: Registry, version: ModelVersion, outcome: Outcome, reason: str
) -> GateResult:
    champion = registry.find_by_alias(CHAMPION)
    registry.set_tags({GATE_STATE_TAG: _format_gate_state(version, champion)})
    return _record_decision(registry, version, outcome, reason), outcome


def _record_decision(registry: Registry, version: ModelVersion, decision: str, reason: str) -> str:
    """Tag `version` and the model with `decision`, which is an `Outcome` or "rolled back"."""
    alias = CHAMPION if decision == Outcome.PROMOTED else CHALLENGER
    message = f"{decision}: {registry.format_version(version)} is the {alias} ({reason})"
    registry.set_version_tags(version, {"decision": decision, "reason": reason})
    registry.describe_decision(version, decision, format_code(reason))
    _set_last_decision(registry, message, decision if isinstance(decision, Outcome) else None)
    return message


def _set_last_decision(registry: Registry, message: str, outcome: Outcome | None = None) -> None:
    if registry.get_tags().get(DECISION_TAG) != message:
        timestamp = f"{datetime.now().astimezone():%Y-%m-%d %H:%M}"
        # The outcome is written first, because readers detect a new decision by its message.
        registry.set_tags({OUTCOME_TAG: outcome or Outcome.COMPLETED})
        registry.set_tags({DECISION_TAG: message, DECISION_TIME_TAG: timestamp})


def _format_gate_state(version: ModelVersion, champion: ModelVersion | None) -> str:
    """Return the value by which a later run detects that the champion was changed manually."""
    return f"candidate {version.version}, champion {champion and champion.version}"
