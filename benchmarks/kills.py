"""`kill -9` of `dvc repro` at a random time in each stage in turn, while files arrive in data/.

Before each kill a base class is added, so that every stage has work. Novel classes arrive during
the killed run and during the run that recovers from it. After the kill, the champion must load.
After the recovery, every file that was written must be intact, the candidate must be registered
once, no MLflow run may be left running, and the pretrained weights must equal those of an
uninterrupted run.

Usage: python benchmarks/kills.py NEW_DIRECTORY [--kills 30]
"""

import os
import random
import re
import signal
import sqlite3
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, chdir, closing, contextmanager, suppress
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory

import typer
from measure import measure_command, update_params
from synthetic import generate_class_files

import hffsl
from hffsl.config.io import read_params
from hffsl.pipeline.artifacts import open_dataset
from hffsl.pipeline.spec import STAGES
from hffsl.training.pretrain import pretrain
from hffsl.utils.environment import build_tool_environment
from hffsl.utils.hashing import hash_directory
from hffsl.workspace.paths import Workspace

CLASS_COUNT, IMAGES_PER_CLASS = 40, 8
SMALL_PARAMS = {"pretrain.epochs": 30, "pretrain.width": 8, "finetune.epochs": 10}
ALL_STAGES = ("preflight", *STAGES)
STAGE_START = re.compile(r"Running stage '(\w+)'")
# Between the two halves of an arriving file, and between files.
WRITE_DELAY_SECONDS = 0.5


class DataWriter:
    """Writes classes into data/, and records the content of every file."""

    def __init__(self, workspace: Workspace) -> None:
        self._data_directory, self._next_label = workspace.data, 0
        self.files: dict[Path, bytes] = {}

    def write_class(self, role: str, delay: float = 0, stop: threading.Event | None = None) -> None:
        """Write a new class of `role`, with `delay` seconds between writes until `stop` is set."""
        label, self._next_label = self._next_label, self._next_label + 1
        stop = stop or threading.Event()
        for name, content in generate_class_files([label], IMAGES_PER_CLASS):
            file = self._data_directory / role / name
            file.parent.mkdir(parents=True, exist_ok=True)
            with file.open("wb", buffering=0) as stream:
                for half in (content[: len(content) // 2], content[len(content) // 2 :]):
                    stream.write(half)
                    stop.wait(delay)
            self.files[file] = content

    @contextmanager
    def write_in_background(self) -> Iterator[None]:
        """Write novel classes in a thread until the block ends."""
        stop = threading.Event()

        def write_classes() -> None:
            while not stop.is_set():
                self.write_class("novel", WRITE_DELAY_SECONDS, stop)

        thread = threading.Thread(target=write_classes)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()

    def count_lost_files(self) -> int:
        """Return the number of written files that are missing or modified."""
        return sum(not f.exists() or f.read_bytes() != c for f, c in self.files.items())


@contextmanager
def start_repro(directory: Path) -> Iterator[tuple[subprocess.Popen[str], Iterator[str]]]:
    """Yield `dvc repro` and its stages' names, as each starts. Kill its process group on exit."""
    with subprocess.Popen(
        ["dvc", "repro"],  # noqa: S607
        cwd=directory,
        env=build_tool_environment(PYTHONUNBUFFERED="1"),
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
        start_new_session=True,
    ) as dvc:
        yield dvc, (match[1] for match in map(STAGE_START.match, dvc.stdout) if match)
        with suppress(ProcessLookupError):
            os.killpg(dvc.pid, signal.SIGKILL)


def measure_stage_seconds(directory: Path) -> dict[str, float]:
    """Run `dvc repro` in `directory`, and return the duration of each stage."""
    with start_repro(directory) as (_, stages):
        starts = {stage: time.perf_counter() for stage in stages}
    ends = [*starts.values(), time.perf_counter()][1:]
    return {stage: end - start for (stage, start), end in zip(starts.items(), ends, strict=True)}


def kill_repro(directory: Path, writer: DataWriter, stage: str, delay: float) -> None:
    """Kill `dvc repro` `delay` seconds into `stage`, while `writer` adds files.

    Writing starts with the preceding stage: any earlier, `promote` would reject the run.
    """
    preceding_stage = ALL_STAGES[max(0, ALL_STAGES.index(stage) - 1)]
    with ExitStack() as stack, start_repro(directory) as (_, stages):
        next(name for name in stages if name == preceding_stage)
        stack.enter_context(writer.write_in_background())
        if stage != preceding_stage:
            next(name for name in stages if name == stage)
        time.sleep(delay)


def recover_workspace(directory: Path, writer: DataWriter) -> list[str]:
    """Run `hffsl status`, which repairs a truncated DVC file, and `dvc repro`. Return errors."""
    measure_command(directory, "hffsl", "status")
    with start_repro(directory) as (dvc, stages):
        next((name for name in stages if name not in ALL_STAGES[:2]), None)
        with writer.write_in_background():
            list(stages)
            return ["`dvc repro` failed"] if dvc.wait() else []


def find_errors(workspace: Workspace, writer: DataWriter) -> list[str]:
    """Return a message for each check that the recovered `workspace` fails."""
    with closing(sqlite3.connect(workspace.root / "mlflow.db")) as store:
        query = "select count(*) from model_version_tags where key = 'model_digest' and value = ?"
        [(version_count,)] = store.execute(query, [hash_directory(workspace.candidate)])
        [(running_count,)] = store.execute("select count(*) from runs where status = 'RUNNING'")
    with TemporaryDirectory() as temporary_directory:
        reference = Path(temporary_directory, "pretrained")
        pretrain(open_dataset(workspace), read_params(workspace.params_file)).model.save(reference)
        is_identical = hash_directory(reference) == hash_directory(workspace.pretrained)
    lost_count = writer.count_lost_files()
    checks = {
        f"{lost_count} files are lost or changed": not lost_count,
        f"the candidate has {version_count} versions": version_count == 1,
        "a run is left running": not running_count,
        "the weights differ from an uninterrupted run's": is_identical,
    }
    return [error for error, has_passed in checks.items() if not has_passed]


def main(directory: Path, kills: int = 30, seed: int = 0) -> None:
    workspace, generator = Workspace(directory.resolve()), random.Random(seed)  # noqa: S311
    writer = DataWriter(workspace)
    for role in ("novel", "base") * (CLASS_COUNT // 2):
        writer.write_class(role)
    measure_command(directory, "hffsl", "init", ".")
    update_params(directory, SMALL_PARAMS | {"workers.checkpoint_seconds": 0})
    stage_seconds, failure_count = measure_stage_seconds(directory), 0
    for _, stage in zip(range(kills), cycle(ALL_STAGES), strict=False):
        writer.write_class("base")
        delay = generator.uniform(0, stage_seconds[stage])
        kill_repro(directory, writer, stage, delay)
        with chdir(directory):
            hffsl.load()
        errors = recover_workspace(directory, writer) or find_errors(workspace, writer)
        failure_count += bool(errors)
        typer.echo(f"{delay:4.1f} s into {stage}: {'; '.join(errors) or 'recovered'}")
    typer.echo(f"{kills - failure_count} of {kills} kills recovered")
    typer.echo(f"{writer.count_lost_files()} of {len(writer.files):,} files lost or changed")
    raise typer.Exit(bool(failure_count))


if __name__ == "__main__":
    typer.run(main)
