"""Isolation from the user's environment, and the fixtures that are built once and copied."""

import os
import shutil
import signal
import sys
import zipfile

import pytest
from filelock import FileLock
from hypothesis import settings

from hffsl.pipeline.spec import STAGES
from hffsl.utils.environment import apply_environment_defaults
from hffsl.workspace.paths import Workspace
from tests.support.commands import REPOSITORY, commit_all, run_command
from tests.support.images import write_class
from tests.support.workspaces import copy_workspace, create_stage_workspace, run_stages

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")

# One thread for each pytest-xdist worker and its subprocesses. Set before torch is imported.
os.environ["OMP_NUM_THREADS"] = "1"
# Test modules import MLflow and Prefect directly, before any entry point of hffsl runs.
apply_environment_defaults()
# A shell starts a background job with SIGINT ignored, which every subprocess would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

SERVICE_VARIABLE_PREFIXES = (
    *("PREFECT_API", "PREFECT_PROFILE", "PREFECT_SERVER_DATABASE"),
    *("MLFLOW_TRACKING", "MLFLOW_REGISTRY", "GIT_", "HFFSL_"),
)


@pytest.fixture(scope="session", autouse=True)
def isolate_environment(tmp_path_factory):
    """Isolate tests from the user's servers, stores and configuration files."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(SERVICE_VARIABLE_PREFIXES):
                patch.delenv(name)
        for name in ("DVC_SITE_CACHE_DIR", "DVC_GLOBAL_CONFIG_DIR", "PREFECT_HOME"):
            patch.setenv(name, str(tmp_path_factory.mktemp(name.lower())))
        # Under load, any stage may be slow enough to open a run. test_runs.py covers that.
        patch.setattr("hffsl.tracking.live.OPEN_DELAY_SECONDS", 3600)
        patch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
        yield


@pytest.fixture(scope="session")
def build_once(tmp_path_factory):
    """Return `build(name, populate)`, which calls `populate(directory)` once per test run."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root

    def build(name, populate):
        directory, marker = root / name, root / f"{name}.built"
        with FileLock(root / f"{name}.lock"):
            if not marker.exists():
                shutil.rmtree(directory, ignore_errors=True)
                directory.mkdir()
                populate(directory)
                marker.touch()
        return directory

    return build


@pytest.fixture(scope="session")
def empty_store(build_once):
    """An mlflow.db with no runs. Copying it skips MLflow's schema migrations. Read-only."""

    def populate(directory):
        from hffsl.tracking.client import open_client

        with open_client(Workspace(directory)):
            pass

    return build_once("empty-store", populate) / "mlflow.db"


@pytest.fixture(scope="session")
def untrained_template(build_once):
    return Workspace(build_once("untrained", create_stage_workspace))


@pytest.fixture(scope="session")
def trained_template(build_once, empty_store):
    """Versions 1 and 2 were promoted, and only version 2 has the class `late`. Read-only."""

    def populate(directory):
        workspace = create_stage_workspace(directory)
        shutil.copy(empty_store, directory)
        run_stages(workspace, STAGES)
        write_class(workspace.data, "late")
        messages = run_stages(workspace, [stage for stage in STAGES if stage != "pretrain"])
        assert "version 2 is the champion" in messages["promote"]

    return Workspace(build_once("trained", populate))


@pytest.fixture(scope="session")
def dvc_template(build_once, empty_store):
    """A git and DVC workspace whose version 1 is the champion, and is committed. Read-only."""

    def populate(directory):
        from tests.support.pipelines import init_workspace, reproduce

        workspace = init_workspace(directory)
        shutil.copy(empty_store, directory)
        reproduce(workspace)
        commit_all(directory)

    return Workspace(build_once("dvc", populate))


@pytest.fixture(scope="session")
def unpacked_wheel(build_once):
    """The directory that holds the built wheel and its extracted files. Read-only."""

    def populate(directory):
        build = ("hatchling", "build", "--target", "wheel", "--directory", directory)
        run_command(REPOSITORY, sys.executable, "-m", *build)
        with zipfile.ZipFile(next(directory.glob("*.whl"))) as wheel:
            wheel.extractall(directory)

    return build_once("wheel", populate)


@pytest.fixture
def workspace(untrained_template, tmp_path):
    """24 base, 12 novel and 3 val classes of 8 images, and small params. No stage has run."""
    return copy_workspace(untrained_template, tmp_path / "workspace")


@pytest.fixture
def trained_workspace(trained_template, tmp_path, monkeypatch):
    """A copy of `trained_template`, which is also the working directory."""
    workspace = copy_workspace(trained_template, tmp_path / "a cöpy 100%")
    monkeypatch.chdir(workspace.root)
    return workspace


@pytest.fixture
def dvc_workspace(dvc_template, tmp_path, monkeypatch):
    """A copy of `dvc_template`, which is also the working directory."""
    workspace = copy_workspace(dvc_template, tmp_path / "my shop")
    monkeypatch.chdir(workspace.root)
    return workspace


@pytest.fixture
def browser():
    """A headless Chromium that Playwright drives. `.ci/run` installs it."""
    from playwright.sync_api import sync_playwright

    executable = shutil.which("chromium")
    if executable is None:
        pytest.skip("needs chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=["--disable-quic"])
