"""Running the stages without rendering the plots, which cost more than all other stages."""

from unittest.mock import patch

from hffsl.utils.files import write_atomic
from tests.support.workspaces import MODEL_STAGES, run_stages

PLOT_FUNCTIONS = ("plot_accuracy", "plot_cosines", "plot_confused_pairs")


def run_stages_without_plots(workspace, stages=MODEL_STAGES, **sections):
    """Call `run_stages`, with an `evaluate` stage that writes an empty file for each plot."""

    def write_empty_plot(*arguments):
        write_atomic(arguments[-1], b"")

    replacements = dict.fromkeys(PLOT_FUNCTIONS, write_empty_plot)
    with patch.multiple("hffsl.evaluation.plots", **replacements):
        return run_stages(workspace, stages, **sections)
