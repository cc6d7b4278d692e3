"""Eight clients on `hffsl serve`, with some invalid uploads, a rollback and a promotion.

Usage, in a workspace that has had two champions: python benchmarks/serving.py IMAGE_DIRECTORY
"""

import itertools
import random
import subprocess
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import httpx
import numpy as np
import typer
from measure import start_server

from hffsl.imaging.decode import SUFFIXES
from hffsl.utils.environment import build_tool_command

CLIENT_COUNT = 8
INVALID_FRACTION = 0.05


class RequestRecord(NamedTuple):
    start_time: float
    seconds: float
    is_invalid: bool
    status: int | str
    version: str | None


def main(image_directory: Path, seconds: int = 60, files_per_request: int = 1) -> None:
    files = (file for file in sorted(image_directory.rglob("*")) if file.suffix in SUFFIXES)
    images = [file.read_bytes() for file in itertools.islice(files, 1000)]
    with start_server(Path()) as url:
        champion_version = httpx.get(f"{url}/health").json()["version"]
        run_client = partial(send_requests, url, images, files_per_request, time.time() + seconds)
        with ThreadPoolExecutor(CLIENT_COUNT) as pool:
            client_records = pool.map(run_client, range(CLIENT_COUNT))
            for arguments in (["rollback"], ["promote", champion_version]):
                time.sleep(seconds / 4)
                subprocess.run(build_tool_command("hffsl", *arguments), check=True)
            records = sorted(itertools.chain(*client_records))

    valid = [record for record in records if not record.is_invalid]
    invalid = [record for record in records if record.is_invalid]
    p50, p99, maximum = 1000 * np.quantile([record.seconds for record in valid], [0.5, 0.99, 1])
    versions = [version for version, _ in itertools.groupby(record.version for record in valid)]
    typer.echo(f"valid uploads: {dict(Counter(record.status for record in valid))}")
    typer.echo(f"invalid uploads: {dict(Counter(record.status for record in invalid))}")
    typer.echo(f"versions served: {versions}")
    typer.echo(f"{len(valid) * files_per_request / seconds:.1f} images/s")
    typer.echo(f"p50 {p50:.0f} ms, p99 {p99:.0f} ms, max {maximum:.0f} ms")


def send_requests(
    url: str, images: list[bytes], files_per_request: int, deadline: float, seed: int
) -> list[RequestRecord]:
    """Post random `images` to `url`, one request at a time, until the Unix time `deadline`."""
    generator, records = random.Random(seed), []  # noqa: S311
    with httpx.Client(base_url=url, timeout=60) as client:
        while (start_time := time.time()) < deadline:
            contents = generator.choices(images, k=files_per_request)
            if is_invalid := generator.random() < INVALID_FRACTION:
                contents = [generator.choice([b"", b"no image", contents[0][:80]])]
            try:
                response = client.post("/predict", files=[("files", c) for c in contents])
                status = response.status_code
                version = response.json()["version"] if response.is_success else None
            except httpx.TransportError:
                status, version = "transport error", None
            seconds = time.time() - start_time
            records.append(RequestRecord(start_time, seconds, is_invalid, status, version))
    return records


if __name__ == "__main__":
    typer.run(main)
