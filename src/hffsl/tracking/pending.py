"""The changes in data/ that a model version does not include yet."""

import pandas as pd

from hffsl.config.io import read_params
from hffsl.data.annotations.resolve import resolve_layout
from hffsl.data.diff import ClassChange, diff_dataset_indexes
from hffsl.data.image_cache import list_entries
from hffsl.data.index import add_ingestion_order, build_dataset_index
from hffsl.data.roles import assign_roles
from hffsl.data.split import select_served
from hffsl.evaluation.gate.results import VersionResults
from hffsl.imaging.decode import Preprocessing
from hffsl.models.serialization import read_manifest
from hffsl.tracking.local_store import RESULTS_ARTIFACT
from hffsl.tracking.summary import find_champion_path
from hffsl.workspace.paths import Workspace
from hffsl.workspace.vcs import find_versioned_sources


def load_champion_results(workspace: Workspace) -> VersionResults:
    """Return the results of the champion of `workspace`, without MLflow if they are local."""
    directory = find_champion_path(workspace)
    if directory and (file := directory.parent / RESULTS_ARTIFACT).exists():
        return VersionResults(read_manifest(directory)["classes"], pd.read_parquet(file))
    from hffsl.tracking.registry import open_registry

    with open_registry(workspace, read_only=True) as registry:
        return registry.load_results(registry.get_champion())


def find_pending_changes(workspace: Workspace, version: VersionResults | None) -> list[ClassChange]:
    """Compare the base and novel classes in data/ with those of `version`, or with none."""
    file, params = workspace.dataset_index, read_params(workspace.params_file)
    last_index = pd.read_parquet(file) if file.exists() else None
    encoding = params.validation.zip_encoding
    sources = list(find_versioned_sources(workspace, encoding)) if workspace.data.is_dir() else []
    entries = list_entries(workspace.cache, Preprocessing(**params.image.model_dump()), sources)
    index = build_dataset_index(resolve_layout(entries).images, last_index)
    index = add_ingestion_order(index, last_index)
    index = select_served(assign_roles(index, params.split, params.seed))
    if version and not version.is_complete and last_index is not None:
        reference = assign_roles(last_index, params.split, params.seed)
        return diff_dataset_indexes(select_version_images(version, reference), index)
    return diff_dataset_indexes(version and select_version_images(version, index), index)


def select_version_images(version: VersionResults, index: pd.DataFrame) -> pd.DataFrame:
    """Return the `label`, `role` and `digest` of the images of `version`.

    If its results list only the queries, a later `index` stands in for the other images.
    """
    if version.is_complete:
        return version.select_images()
    queries = version.select_images()[["digest", "label", "role", "arrival"]]
    is_earlier = ~(index["arrival"] > queries["arrival"].max())
    others = index[is_earlier & index["label"].isin(version.classes)]
    images = pd.concat([queries, others]).drop_duplicates("digest")
    missing = pd.Index(version.select_unrotated_classes()).difference(images["label"].tolist())
    return pd.concat([images, pd.DataFrame({"label": missing, "role": "novel", "digest": ""})])
