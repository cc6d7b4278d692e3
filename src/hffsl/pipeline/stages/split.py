"""Assigns class roles, and splits the images into support set and queries."""

import pandas as pd

from hffsl.config.schema import Params
from hffsl.data.file_types import TEST_ROLE
from hffsl.data.split import count_classes, select_pretraining_samples, split_images
from hffsl.pipeline.artifacts import write_table
from hffsl.pipeline.spec import StageResult
from hffsl.workspace.paths import Workspace


def run(workspace: Workspace, params: Params) -> StageResult:
    samples = split_images(pd.read_parquet(workspace.dataset_index), params.split, params.seed)
    base, val = select_pretraining_samples(samples, params.pretrain.choose_epoch)
    write_table(samples, workspace.split)
    write_table(base, workspace.base_support)
    write_table(val, workspace.val_samples)
    roles = ", ".join(f"{count:,} {role}" for role, count in count_classes(samples).items())
    queries = samples.loc[samples["role"] != TEST_ROLE, "query"]
    return StageResult(f"{roles} classes; {(~queries).sum():,} support, {queries.sum():,} queries")
