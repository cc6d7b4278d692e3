"""The jobs of features.py that have a speed target. They use only commands, so any release runs."""

import http.client
import re
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import httpx
import numpy as np
from measure import CHECKOUT, measure_command, run_service, start_server, update_params
from photos import SHOTS, find_images, sample_support
from scale import create_scale_workspace
from synthetic import generate_class_files, render_drawing, write_directory, write_zip

IMAGES_PER_CLASS = 6
NEW_CLASS_COUNT = 10
NEW_PHOTO_CLASS_COUNT = 5
PHOTO_QUERY_COUNT = 500
CLIENT_COUNT = 8
LOAD_SECONDS = 8
SETTLE_SECONDS = 15
OVERRIDES = {
    "pretrain.max_steps": 100,
    "finetune.max_steps": 20,
    "study.budget": {"pretrain": {"max_steps": 5}, "finetune": {"max_steps": 2}},
    "schedule.settle_seconds": 0,
}

type Timings = Iterator[tuple[str, float]]
"""The name and the cost of each job: its seconds, unless the name has another unit."""


def create_workspace(directory: Path, class_count: int, preset: str = "glyphs") -> None:
    """Create a workspace of `class_count` synthetic classes in `directory`."""
    base_count = class_count // 5
    for role, labels in (("base", range(base_count)), ("novel", range(base_count, class_count))):
        files = generate_class_files(labels, IMAGES_PER_CLASS)
        write_zip(directory / "data" / role / f"{role}.zip", files)
    measure_command(directory, "hffsl", "init", ".", "--preset", preset)
    update_params(directory, OVERRIDES)


def time_command(directory: Path, command: str, suffix: str = "") -> tuple[str, float]:
    """Return the name, which ends with `suffix`, and the seconds of `command` in `directory`."""
    return f"`{command}`{suffix}", measure_command(directory, *command.split()).seconds


def time_arrivals(directory: Path, class_count: int) -> Timings:
    """Time training, arrivals, status and serving, in a new workspace in `directory`."""

    def add_classes(batch_index: int) -> None:
        first_label = class_count + batch_index * NEW_CLASS_COUNT
        labels = range(first_label, first_label + NEW_CLASS_COUNT)
        write_directory(directory / "data/novel", generate_class_files(labels, IMAGES_PER_CLASS))

    create_workspace(directory, class_count)
    yield time_command(directory, "dvc repro", ", cold")
    add_classes(0)
    yield time_command(directory, "hffsl status", ", with new classes waiting")
    yield time_command(directory, "dvc repro", f", after {NEW_CLASS_COUNT} new classes")
    yield time_command(directory, "hffsl status")
    add_classes(1)
    yield time_command(directory, "hffsl run", f", after {NEW_CLASS_COUNT} more")
    update_params(
        directory, {"schedule.settle_seconds": SETTLE_SECONDS, "schedule.cron": "* * * * *"}
    )
    with start_server(directory) as url:
        yield from time_concurrent_requests(url, class_count)
        with run_service(directory, "hffsl", "up") as up:
            next(line for line in up.stdout if "unchanged" in line)  # Its first run has ended.
            version = httpx.get(f"{url}/health").json()["version"]
            add_classes(2)
            settled_at = time.perf_counter() + SETTLE_SECONDS
            while httpx.get(f"{url}/health").json()["version"] == version:
                time.sleep(0.5)
            yield "`hffsl up`, from settled to served", time.perf_counter() - settled_at


def time_concurrent_requests(url: str, class_count: int) -> Timings:
    """Post one drawing per request from CLIENT_COUNT clients, which share the server's cores."""
    requests = [
        httpx.Request("POST", url, files={"files": render_drawing(label % class_count, 99)})
        for label in range(100)
    ]

    def send_requests(deadline: float) -> list[float]:
        latencies = []
        # httpx takes more CPU time for a request than the server does.
        with closing(http.client.HTTPConnection(url.removeprefix("http://"))) as connection:
            while (start_time := time.perf_counter()) < deadline:
                request = requests[len(latencies) % len(requests)]
                headers = {"Content-Type": request.headers["Content-Type"]}
                connection.request("POST", "/predict", request.read(), headers)
                if b'"label"' not in (content := connection.getresponse().read()):
                    raise SystemExit(f"the server responded with {content}")
                latencies.append(time.perf_counter() - start_time)
        return latencies

    with ThreadPoolExecutor(CLIENT_COUNT) as pool:
        for seconds in (1, LOAD_SECONDS):  # The first pass is a warm-up.
            deadlines = [time.perf_counter() + seconds] * CLIENT_COUNT
            latencies = np.concatenate([*pool.map(send_requests, deadlines)])
    yield f"HTTP, {CLIENT_COUNT} clients: 1,000 requests", 1000 * LOAD_SECONDS / len(latencies)
    yield f"HTTP, {CLIENT_COUNT} clients: p99 latency", float(np.quantile(latencies, 0.99))


def time_prediction(directory: Path, class_count: int) -> Timings:
    """Run the checkout's prediction.py on the network and the views of the preset `omniglot`."""
    create_workspace(directory, class_count, "drawings")
    update_params(
        directory, {"pretrain.max_steps": 5, "finetune.epochs": 0, "imprint.balance": False}
    )
    measure_command(directory, "dvc", "repro", "evaluate")
    write_directory(directory / "queries", generate_class_files(range(300), 10))
    command = (
        "python",
        CHECKOUT.get() / "benchmarks/prediction.py",
        "artifacts/candidate",
        "queries",
    )
    output = measure_command(directory, *command).output
    speedups = re.findall(r"^plain(?:, \d+ workers)? .* hffsl +([\d.]+)x", output, re.MULTILINE)
    yield "Prediction, as a fraction of a plain DataLoader's time", 1 / min(map(float, speedups))


def time_photos(directory: Path, class_count: int, photo_directory: Path) -> Timings:
    """Time `photos` on `class_count` classes of train/ and test/ in `photo_directory`."""
    train, test = photo_directory / "train", photo_directory / "test"
    support = [(str(file), (train / file).read_bytes()) for file in sample_support(train, seed=0)]
    new_count = SHOTS * NEW_PHOTO_CLASS_COUNT
    support = support[-SHOTS * class_count - new_count :]
    write_directory(directory / "data", support[:-new_count])
    queries = find_images(test)[-min(PHOTO_QUERY_COUNT, 7 * class_count) :]
    files = ((f"{index}.jpg", (test / file).read_bytes()) for index, file in enumerate(queries))
    write_directory(directory / "queries", files)
    measure_command(directory, "hffsl", "init", ".", "--preset", "photos")
    yield time_command(directory, "dvc repro", ", photos, cold")
    write_directory(directory / "data", support[-new_count:])
    yield time_command(directory, "dvc repro", f", after {NEW_PHOTO_CLASS_COUNT} photo classes")
    yield time_command(directory, "hffsl predict queries", f", {len(queries)} photos")
    yield time_command(directory, "hffsl predict queries/0.jpg")


def time_evaluation(directory: Path, class_count: int) -> Timings:
    """Time the evaluate stage, with one support image and one query in each class."""
    create_scale_workspace(directory, class_count, images_per_class=2)
    measure_command(directory, "dvc", "repro", "finetune")
    seconds, gigabytes, output = measure_command(directory, "hffsl", "stage", "evaluate")
    yield "evaluate stage", seconds
    yield "evaluate stage: peak GB", gigabytes
    yield "evaluate stage: imprinted top-1", float(re.search(r"imprinted ([\d.]+)", output)[1])
