"""The review app's suggested classes and page times, and the cost of the server's monitoring.

Usage, in a trained workspace:
    python benchmarks/review.py groups IMAGES    # IMAGES has classes that the champion lacks
    python benchmarks/review.py pages
    python benchmarks/review.py monitoring
"""

import re
import subprocess
import sys
import threading
import time
from collections import Counter
from pathlib import Path
from statistics import median

import httpx
import typer
from measure import run_service, time_call
from photos import find_images
from targets import time_concurrent_requests

import hffsl
from hffsl.curation.champion import Champion
from hffsl.curation.inbox import Inbox
from hffsl.utils.hashing import compute_digest
from hffsl.workspace.paths import Workspace

MIN_PURITY = 0.8
PAGE_REQUEST_COUNT = 20
ROUND_COUNT = 7
SERVE = "from hffsl.cli.app import main; main()"
# The same server, without its request IDs, its log and its metrics.
DISABLE_MONITORING = """
from hffsl.serving import app, monitoring
class PassThrough:
    def __init__(self, app, _record):
        self.app = app
    def __call__(self, scope, receive, send):
        scope["log"] = {}
        return self.app(scope, receive, send)
app.AccessLogMiddleware = PassThrough
monitoring.Monitor.record_predictions = lambda *_: {}
monitoring.Histogram.observe = lambda *_: None
"""

app = typer.Typer()


def read_url(process: subprocess.Popen) -> str:
    """Return the first URL that `process` prints, and discard its later output."""
    url = re.search(r"http://[\d.:]+(/\?token=\w+)?", process.stdout.readline())[0]
    threading.Thread(target=process.stdout.read, daemon=True).start()
    return url


@app.command("groups")
def measure_groups(image_directory: Path) -> None:
    """Send the images of unknown classes to a capturing server. The inbox keeps them."""
    workspace, classes = Workspace.find(), set(hffsl.load().classes)
    files = [x for x in find_images(image_directory) if x.parent.as_posix() not in classes]
    contents = [(image_directory / file).read_bytes() for file in files]
    with run_service(Path(), "hffsl", "serve", "--port", "0", "--capture") as server:
        url = read_url(server)
        for content in contents:
            httpx.post(f"{url}/predict", files={"files": content}, timeout=60).raise_for_status()
    labels = {compute_digest([x]): str(y.parent) for x, y in zip(contents, files, strict=True)}
    inbox = Champion.load(workspace, "").sort_inbox(Inbox(workspace.inbox).list_items())
    found = set()
    for group in inbox.groups:
        [(label, count)] = Counter(labels[item.digest] for item in group).most_common(1)
        typer.echo(f"{count} of {len(group)}: {label}")
        found |= {label} if count >= MIN_PURITY * len(group) else set()
    typer.echo(f"{inbox.item_count} of {len(files)} images captured, in {len(inbox.groups)} groups")
    typer.echo(f"{len(found)} of {len(set(labels.values()))} classes have a group that is pure")


@app.command("pages")
def time_pages() -> None:
    """Time each page from the first request, and again once the workspace has been read."""
    label = hffsl.load().classes[-1]
    paths = ["/", "/classes", "/classes?q=99", "/classes?page=100", f"/class?name={label}"]
    paths += ["/try", "/findings", "/inbox", "/versions", "/history"]
    with run_service(Path(), "hffsl", "review") as server, httpx.Client(timeout=60) as client:
        client.get(login_url := read_url(server))
        client.base_url, start_time = login_url.partition("?")[0], time.perf_counter()
        loading_times, is_loading = [], True
        while is_loading:
            seconds, response = time_call(client.get, "/")
            loading_times.append(seconds)
            is_loading = "aria-busy" in response.text
            time.sleep(0.4)
        seconds = time.perf_counter() - start_time
        typer.echo(f"loading for {seconds:.1f} s; slowest {1000 * max(loading_times):.0f} ms")
        for path in paths:
            results = [time_call(client.get, path) for _ in range(PAGE_REQUEST_COUNT)]
            times = [1000 * seconds for seconds, response in results if response.raise_for_status()]
            typer.echo(f"{path:<30} median {median(times):4.0f} ms, slowest {max(times):4.0f} ms")


@app.command("monitoring")
def time_monitoring() -> None:
    """Alternate between the two servers, with eight clients that post one drawing a request."""
    ratios, arguments = [], ("serve", "--port", "0")
    with (
        run_service(Path(), sys.executable, "-c", SERVE, *arguments) as monitored,
        run_service(Path(), sys.executable, "-c", DISABLE_MONITORING + SERVE, *arguments) as plain,
    ):
        urls = [*map(read_url, (monitored, plain))]
        for _ in range(ROUND_COUNT):
            seconds = [next(time_concurrent_requests(url, 50))[1] for url in urls]
            ratios.append(seconds[1] / seconds[0])
    losses = sorted(round(100 * (1 - ratio), 1) for ratio in ratios)
    typer.echo(f"throughput lost: median {median(losses)}%, of {losses}")


if __name__ == "__main__":
    app()
