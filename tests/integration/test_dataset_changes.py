"""The differences that retraining reports between two runs of the validate stage."""

import shutil

import pandas as pd

from hffsl.data.diff import ClassChange, diff_dataset_indexes, summarize_changes
from tests.support.images import write_class
from tests.support.workspaces import run_stages


def test_diff_reports_new_changed_renamed_moved_and_deleted_classes(workspace):
    run_stages(workspace, ["validate"])
    initial_index = pd.read_parquet(workspace.dataset_index)
    novel_directory = workspace.data / "novel"
    write_class(novel_directory, "added", image_count=3)
    write_class(novel_directory, "novel-00", image_count=9)
    (novel_directory / "novel-01").rename(novel_directory / "other")
    (novel_directory / "novel-02").rename(workspace.data / "base/novel-02")
    shutil.rmtree(novel_directory / "novel-03")
    run_stages(workspace, ["validate"])

    class_changes = diff_dataset_indexes(initial_index, pd.read_parquet(workspace.dataset_index))
    assert set(class_changes) == {
        ClassChange("added", "new", "3 images"),
        ClassChange("novel-00", "changed", "1 image added, 0 removed"),
        ClassChange("other", "renamed", "from novel-01"),
        ClassChange("novel-02", "moved", "from novel/ to base/"),
        ClassChange("novel-03", "deleted", ""),
    }
    assert "1 new class" in summarize_changes(class_changes)
    assert summarize_changes(diff_dataset_indexes(None, initial_index)) == "39 new classes"
