"""Assign each class the role base, novel or val."""

import numpy as np
import pandas as pd

from hffsl.config.schema import RandomRolesParams, SplitParams, WordNetParams
from hffsl.data.file_types import TEST_ROLE
from hffsl.data.wordnet import get_ancestors, is_synset, is_wnid
from hffsl.errors import HffslError
from hffsl.utils.hashing import compute_digest


def assign_roles(images: pd.DataFrame, params: SplitParams, seed: int) -> pd.DataFrame:
    """Return the dataset index `images` with the `role` column that `params.roles` specifies.

    `seed` affects only random roles.
    """
    if params.roles == "folders":
        return images
    is_test = images["role"] == TEST_ROLE
    if params.roles == "wordnet":
        roles = _get_wordnet_roles(sorted(images["label"].unique()), params.wordnet)
    else:
        roles = _sample_roles(images.groupby("label")["arrival"].min(), params.random, seed)
    return images.assign(role=images["label"].map(roles).astype("str").mask(is_test, TEST_ROLE))


def _get_wordnet_roles(labels: list[str], params: WordNetParams) -> dict[str, str]:
    # Novel is first, so that a class equidistant from both roots is excluded from pretraining.
    roots = {"novel": params.novel, "base": params.base}
    for role, root in roots.items():
        if not is_synset(root):
            raise HffslError(f"split.wordnet.{role}={root} is not a WordNet 3.0 noun synset")
    if params.base == params.novel:
        raise HffslError(f"split.wordnet.base and novel are both {params.base}; they must differ")
    root_ancestors = {role: get_ancestors(root) for role, root in roots.items()}
    is_nested = params.base in root_ancestors["novel"] or params.novel in root_ancestors["base"]

    def select_role(label: str) -> str:
        distances = get_ancestors(_parse_wnid(label))
        candidates = [role for role, root in roots.items() if root in distances]
        if is_nested:
            # Select the inner root, which has more ancestors. Distance is unreliable here: a
            # second parent can make the outer root the nearer one.
            return max(candidates, key=lambda role: len(root_ancestors[role]), default="val")
        return min(candidates, key=lambda role: distances[roots[role]], default="val")

    return {label: select_role(label) for label in labels}


def _parse_wnid(label: str) -> str:
    wnid = label.rpartition("/")[2]
    if not is_wnid(wnid):
        cause = "split.roles=wordnet requires labels that end in a WordNet ID, such as n01440764"
        raise HffslError(f"class {label}: {cause}")
    if not is_synset(wnid):
        raise HffslError(f"class {label}: {wnid} is not a WordNet 3.0 noun synset")
    return wnid


def _sample_roles(
    ingestion_batches: "pd.Series[int]", params: RandomRolesParams, seed: int
) -> dict[str, str]:
    """Return a role for each label in the index of `ingestion_batches`.

    The classes of each batch take the next role quotas in hash order, so a new batch does not
    change the role of an earlier class.
    """
    quotas = _allocate_role_quotas(params, len(ingestion_batches))
    roles: dict[str, str] = {}
    for _, batch in ingestion_batches.groupby(ingestion_batches):
        labels = sorted(batch.index, key=lambda label: compute_digest([f"{seed}:role:", label]))
        # Sorted by role, so that deleting a class reassigns only the classes at role boundaries.
        batch_roles = sorted(quotas[len(roles) : len(roles) + len(labels)])
        roles.update(zip(labels, batch_roles, strict=True))
    return roles


def _allocate_role_quotas(params: RandomRolesParams, class_count: int) -> list[str]:
    """Return `class_count` roles in Sainte-Laguë order: each prefix is proportional to `params`."""
    fractions = {role: fraction for role, fraction in params.model_dump().items() if fraction}
    quotients = (np.arange(class_count) + 0.5) / np.array([*fractions.values()])[:, None]
    indices = np.argsort(quotients, axis=None, kind="stable")[:class_count]
    return [*map(str, np.repeat([*fractions], class_count)[indices])]
