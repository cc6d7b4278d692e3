"""Process-wide settings, which entry points apply, and the environment of child processes."""

import ctypes
import os
import platform
import sys
import sysconfig
import warnings

LOOPBACK = "127.0.0.1"
API_URL_VARIABLE = "PREFECT_API_URL"
# Set for the stages of a run on a temporary Prefect server, which has no workers.
DISABLE_POOLS_VARIABLE = "HFFSL_WITHOUT_POOLS"
ENVIRONMENT_DEFAULTS = {
    # Disable telemetry.
    "DO_NOT_TRACK": "1",
    "DVC_NO_ANALYTICS": "1",
    "GX_ANALYTICS_ENABLED": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "ORT_DISABLE_TELEMETRY": "1",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
    # MLflow's job runner costs the UI 2 GB and 20 seconds, and nothing here uses it.
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    # With the default of 7, MLflow takes minutes to report that a server is down.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
    # The printed link to each run would show a password in MLFLOW_TRACKING_URI.
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_LOGGING_LEVEL": "WARNING",
    # Each stage prints its own summary, and a temporary server has no UI for Prefect to link to.
    "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "WARNING",
}
# M_TRIM_THRESHOLD, and M_MMAP_THRESHOLD at its largest.
MALLOC_OPTIONS = {-1: 2**29, -3: 2**25}


def apply_environment_defaults() -> None:
    """Set the variables that the user has not set. The libraries read them when imported."""
    for name, value in ENVIRONMENT_DEFAULTS.items():
        os.environ.setdefault(name, value)
    # Pillow warns from 89 megapixels on, and the decoder enforces its own limit.
    warnings.filterwarnings("ignore", "Image size .* could be decompression bomb")
    # In float16, the gradient scaler skips the optimizer's first steps.
    warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler.step\(\)` before")


def configure_allocator() -> None:
    """Make glibc retain freed memory, which avoids page faults in every training step.

    This affects the entire process, so only hffsl's own commands call it.
    """
    if platform.libc_ver()[0] == "glibc":
        for option, size in MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, size)


def build_tool_command(tool: str, *arguments: str) -> list[str]:
    """Return the command that runs the module `tool` with this interpreter."""
    return [sys.executable, "-m", tool, *arguments]


def build_tool_environment(**extra: str) -> dict[str, str]:
    """Return the environment plus `extra`, with this installation's scripts first on the PATH."""
    path = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    return {**os.environ, "PATH": path, **extra}
