"""The real DVC in the test process, with each `hffsl stage` command run in that process too."""

import os
import re
import shlex
from contextlib import chdir
from dataclasses import dataclass, field
from unittest.mock import patch

from dvc.exceptions import ReproductionError
from dvc.repo import Repo
from dvc.stage.exceptions import StageCmdFailedError

from hffsl.config.io import write_params
from hffsl.pipeline.scaffold import create_workspace
from hffsl.workspace.paths import Workspace
from tests.support.commands import invoke_cli
from tests.support.images import write_dataset
from tests.support.workspaces import make_params

MODEL_NAME = "my-shop"


@dataclass
class ReproResult:
    summaries: dict[str, str] = field(default_factory=dict)
    """The standard output of each stage that completed."""
    warnings: list[str] = field(default_factory=list)
    error: str = ""
    """The failed stage's error message."""

    @property
    def stages(self):
        """The stages that completed, except `preflight` and `promote`, which always run."""
        return [stage for stage in self.summaries if stage not in ("preflight", "promote")]


def configure_workspace(workspace, **sections):
    """Write `make_params(**sections)`, with the model name `MODEL_NAME`."""
    write_params(make_params(promote={"model_name": MODEL_NAME}, **sections), workspace.params_file)


def init_workspace(root):
    """Create a git and DVC workspace with the small dataset and params, as `hffsl init` does."""
    write_dataset(root / "data")
    create_workspace(root, "glyphs", None)
    configure_workspace(Workspace(root))
    return Workspace(root)


def reproduce(workspace, *targets, succeeds=True, after_stage=lambda _: None, as_experiment=False):
    """Do what `dvc repro` or `dvc exp run` does, without each stage's seconds of imports."""
    result = ReproResult()

    def run_stage_command(_executable, command, *, cwd, env, **_options):
        _, *arguments = shlex.split(command)
        with patch.dict(os.environ, env):
            exit_code, stdout, stderr = invoke_cli(cwd, *arguments, succeeds=None)
        result.warnings += re.findall(r"^warning: (.*)", stderr, flags=re.MULTILINE)
        if exit_code:
            result.error = stderr.rpartition("error: ")[2].strip()
            raise StageCmdFailedError(command, exit_code)
        result.summaries[arguments[-1]] = stdout
        after_stage(arguments[-1])

    with chdir(workspace.root), patch("dvc.stage.run._run", run_stage_command), Repo() as repo:
        try:
            (repo.experiments.run if as_experiment else repo.reproduce)(list(targets))
        except ReproductionError as error:
            result.error = result.error or str(error.__cause__ or error)
    assert (not result.error) == succeeds, result
    return result
