"""Whether a candidate may become the champion. docs/retraining.md lists the gate's questions."""

from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

from hffsl.config.schema import PromoteParams
from hffsl.evaluation.gate import accuracy
from hffsl.evaluation.gate.classes import InspectorLoader, check_classes, check_distinct_images
from hffsl.evaluation.gate.results import Check, VersionResults
from hffsl.utils.text import shorten

# An MLflow tag holds 5,000 characters, and the decision adds some.
MAX_DESCRIPTION_LENGTH = 4000


class Decision(NamedTuple):
    checks: list[Check]
    metrics: dict[str, float]
    """The number of scored images in common with the champion, and each one's top-1 on them."""

    @property
    def failures(self) -> list[Check]:
        return [check for check in self.checks if not check.passed]

    @property
    def passed(self) -> bool:
        return not self.failures

    def describe(self) -> str:
        """Return the descriptions of the failed checks, or of all checks if none failed."""
        descriptions = filter(None, map(Check.describe, self.failures or self.checks))
        return shorten("; ".join(descriptions), MAX_DESCRIPTION_LENGTH)


def evaluate_first_candidate(
    candidate: VersionResults, load_inspector: InspectorLoader
) -> Decision:
    """Decide on a `candidate` without a champion. `load_inspector` loads the candidate itself."""
    checks = [Check(True, "there was no champion", {}), accuracy.check_above_chance(candidate)]
    if not accuracy.is_above_chance(candidate):  # There may be too few images to score.
        checks.append(check_distinct_images(candidate, load_inspector()))
    return Decision(checks, {})


def evaluate_gate(
    candidate: VersionResults,
    champion: VersionResults,
    earlier_champions: Mapping[str, VersionResults],
    load_inspector: InspectorLoader,
    params: PromoteParams,
) -> Decision:
    """Decide whether `candidate` may replace `champion`.

    Args:
        candidate: The results of the candidate.
        champion: The results of the champion.
        earlier_champions: Other versions whose accuracy the candidate must reach, by name.
        load_inspector: Loads the champion, which is needed only if classes have changed.
        params: The tolerances.
    """
    checks = list(check_classes(candidate, champion, cache(load_inspector)))
    pairs = accuracy.pair_results(candidate, champion)
    class_growth = max(0, len(candidate.classes) / len(champion.classes) - 1)
    checks.append(accuracy.check_new_class_errors(pairs, class_growth, params.crowding))
    regressions = list(accuracy.check_regression(pairs, "the champion", params.tolerance))
    for name, earlier in earlier_champions.items():
        if all(check.passed for check in regressions):
            earlier_pairs = accuracy.pair_results(candidate, earlier)
            earlier_checks = accuracy.check_regression(earlier_pairs, name, params.tolerance)
            regressions += [check for check in earlier_checks if not check.passed]
    metrics: dict[str, float] = {"images": len(pairs)}
    if len(pairs):
        metrics["top1"] = round(100 * float(pairs["correct"].mean()), 2)
        metrics["champion_top1"] = round(100 * float(pairs["correct_reference"].mean()), 2)
    return Decision(checks + regressions, metrics)
