"""Scheduling, timeouts, shutdown and errors of the HTTP server, which runs in a thread."""

import gc
import signal
import socket
import threading
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import Mock

import httpx
import pytest
import torch
from PIL import Image

from hffsl.curation.inbox import Inbox
from hffsl.imaging.decode import Preprocessing
from hffsl.inference.backends.network import NetworkBackend
from hffsl.models.torch_network import TorchNetwork
from hffsl.serving.app import Settings, create_app
from hffsl.serving.batcher import Batcher
from hffsl.serving.middleware import Limits
from hffsl.serving.model_watcher import ServedModel
from hffsl.serving.monitoring import Monitor
from hffsl.serving.scheduler import THREADS_BY_MAX_MEGAPIXELS
from hffsl.serving.server import Server
from tests.support.commands import wait_until
from tests.support.http import read_response, start_upload
from tests.support.images import encode_image
from tests.support.models import CLASS_IMAGES, CLASS_NAMES, make_classifier

SMALL_IMAGE = encode_image(CLASS_IMAGES[0])
LARGE_IMAGE = encode_image(Image.new("1", (7900, 7900)))
PHOTO_SIZED_IMAGE = encode_image(Image.new("1", (4000, 3000)))


@pytest.fixture
def server(tmp_path):
    watcher = SimpleNamespace(
        current=ServedModel(make_classifier(), "model", None), reload_error=None
    )
    settings = Settings(Limits(64, 64), None, "127.0.0.1")
    server = Server(create_app(watcher, settings, Monitor(watcher, Inbox(tmp_path))))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server.port = listener.getsockname()[1]
        server.thread = threading.Thread(target=server.run, args=[[listener]])
        server.thread.start()
        wait_until(lambda: server.started, interval=0.01)
        yield server
        server.should_exit = True
        server.thread.join()


@pytest.fixture
def client(server):
    url = f"http://127.0.0.1:{server.port}"
    with httpx.Client(base_url=url, timeout=20, trust_env=False) as client:
        yield client


@pytest.fixture
def large_decodes(server, monkeypatch):  # noqa: ARG001 (released before the server stops)
    """Block each decoding of `LARGE_IMAGE` until `release` is set."""
    state = SimpleNamespace(release=threading.Event(), started=threading.Event(), threads=Counter())
    decode = Preprocessing.decode

    def decode_after_release(preprocessing, source, name):
        if source == LARGE_IMAGE:
            state.threads[threading.current_thread()] += 1
            state.started.set()
            state.release.wait(30)
        return decode(preprocessing, SMALL_IMAGE, name)

    monkeypatch.setattr(Preprocessing, "decode", decode_after_release)
    yield state
    state.release.set()


def post_images(client, *contents):
    return client.post("/predict", files=[("files", ("a.png", content)) for content in contents])


def test_smaller_requests_complete_while_large_images_decode(client, large_decodes):
    with ThreadPoolExecutor(12) as pool:
        futures = [pool.submit(post_images, client, *[LARGE_IMAGE] * 4) for _ in range(12)]
        assert large_decodes.started.wait(20)
        for content in (SMALL_IMAGE, PHOTO_SIZED_IMAGE):
            assert post_images(client, content).json()["predictions"][0]["label"] == CLASS_NAMES[0]
        assert not any(future.done() for future in futures)
        large_decodes.release.set()
    assert [len(future.result().json()["predictions"]) for future in futures] == [4] * 12
    # Each thread holds one full-size image at a time.
    assert len(large_decodes.threads) <= THREADS_BY_MAX_MEGAPIXELS[float("inf")]
    assert large_decodes.threads.total() == 48


def test_decoding_error_does_not_retain_full_size_image(monkeypatch):
    references = []

    def record_and_fail(image):
        references.append(weakref.ref(image))
        raise OSError("truncated")

    monkeypatch.setattr("hffsl.imaging.decode.normalize_image", record_and_fail)
    error = Preprocessing(32, color=False, fit="pad").try_decode(SMALL_IMAGE)
    gc.collect()
    assert (error.cause, references[0]()) == ("corrupt image (truncated)", None)


def test_stalled_upload_times_out(server, monkeypatch):
    monkeypatch.setattr("hffsl.serving.server.UPLOAD_IDLE_TIMEOUT_SECONDS", 0.05)
    with start_upload(server.port) as connection:
        status, body = read_response(connection)
    assert (status, body) == (408, {"detail": "no request body data arrived for 0.05 seconds"})


@pytest.mark.parametrize(("shutdown_timeout", "expected_status"), [(60, 200), (0, 503)])
def test_shutdown_aborts_upload_and_awaits_prediction_until_timeout(
    shutdown_timeout, expected_status, server, client, large_decodes
):
    server.config.timeout_graceful_shutdown = shutdown_timeout
    with ThreadPoolExecutor() as pool, start_upload(server.port) as connection:
        future = pool.submit(post_images, client, LARGE_IMAGE)
        assert large_decodes.started.wait(20)
        server.handle_exit(signal.SIGINT, None)
        assert read_response(connection)[0] == 503
        if shutdown_timeout:
            large_decodes.release.set()
        assert future.result().status_code == expected_status
        server.thread.join(20)
        assert not server.thread.is_alive()


def allocate_oversized_tensor(*_arguments):
    torch.empty(2**60, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("target", "failure", "status", "cause"),
    [
        ((Preprocessing, "decode"), MemoryError(), 503, "out of memory (MemoryError)"),
        (("starlette.datastructures.UploadFile.write",), MemoryError(), 503, "out of memory"),
        (
            (TorchNetwork, "forward"),
            torch.OutOfMemoryError("CUDA out of memory."),
            503,
            "CUDA out of",
        ),
        (
            (TorchNetwork, "forward"),
            allocate_oversized_tensor,
            503,
            "out of memory (RuntimeError: ",
        ),
        ((TorchNetwork, "forward"), ValueError("bad shape"), 500, "ValueError: bad shape"),
    ],
)
def test_server_error_gets_json_cause_and_next_request_succeeds(
    target, failure, status, cause, client, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(*target, Mock(side_effect=failure))
        response = post_images(client, SMALL_IMAGE)
    assert response.status_code == status
    assert cause in response.json()["detail"]
    assert post_images(client, SMALL_IMAGE).is_success


def test_concurrent_requests_share_batch_and_keep_their_own_results(client, monkeypatch):
    batch_sizes, release, rank = [], threading.Event(), NetworkBackend.rank
    predict, requests = Batcher.predict, []

    def rank_after_release(backend, pixels, k):
        batch_sizes.append(len(pixels))
        release.wait(20)
        return rank(backend, pixels, k)

    def count_request(batcher, *arguments):
        requests.append(arguments)
        return predict(batcher, *arguments)

    def post_image(index):
        files = [("files", encode_image(CLASS_IMAGES[index % 4])), ("files", b"not an image")]
        return client.post(f"/predict?top={1 + index % 3}", files=files).json()["predictions"]

    monkeypatch.setattr(NetworkBackend, "rank", rank_after_release)
    monkeypatch.setattr(Batcher, "predict", count_request)
    with ThreadPoolExecutor(8) as pool:
        responses = pool.map(post_image, range(8))
        wait_until(lambda: len(requests) == 8, timeout=20, interval=0.01)
        release.set()
    for index, (row, error_row) in enumerate(responses):
        assert (row["label"], len(row["top"])) == (CLASS_NAMES[index % 4], 1 + index % 3)
        assert "error" in error_row
    assert sum(batch_sizes) == 8
    assert len(batch_sizes) <= 2
