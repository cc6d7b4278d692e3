"""`hffsl serve` and `mlflow models serve`, as real servers on loopback. Ordered scenario."""

import base64
import re
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest
from PIL import Image
from playwright.sync_api import expect

import hffsl
from hffsl.tracking.local_store import get_tracking_uri
from tests.support.commands import invoke_cli, start_process, wait_until
from tests.support.http import connect_client, read_response, start_upload
from tests.support.images import encode_image, make_drawing
from tests.support.ports import find_free_ports, is_listening
from tests.support.workspaces import copy_workspace, query_store

VALID_FILE = ("valid.png", encode_image(make_drawing("novel-04", 99)))
INVALID_FILE = ("=invalid.jpg", b"no image")
ONE_MEGAPIXEL = encode_image(Image.new("1", (1000, 1000)))
TWO_MEGAPIXELS = encode_image(Image.new("1", (2000, 1000)))
FORM_HEADERS = {"Content-Type": "multipart/form-data; boundary=x"}


@pytest.fixture(scope="module")
def shop(trained_template, tmp_path_factory):
    return copy_workspace(trained_template, tmp_path_factory.mktemp("serve") / "shop")


@contextmanager
def start_server(workspace, *options, **environment):
    command = ("hffsl", "serve", "--port", "0", *options)
    log_file = workspace.root / f"serve-{len(options)}.log"
    with (
        log_file.open("w") as log,
        start_process(workspace.root, *command, stdout=log, **environment) as process,
    ):
        url = wait_until(lambda: re.search(r"http://127\.0\.0\.1:\d+", log_file.read_text()))[0]
        with connect_client(url) as client:
            yield client, process


@pytest.fixture(scope="module")
def client(shop):
    with start_server(shop, "--max-megabytes", "1", "--max-megapixels", "1") as (client, _):
        yield client


def post_files(client, *files, **options):
    return client.post("/predict", files=[("files", file) for file in files], **options)


def get_health(client):
    return client.get("/health").json()


def generate_oversized_body():
    yield b'--x\r\nContent-Disposition: form-data; name="files"; filename="a"\r\n\r\n'
    yield from [bytes(100_000)] * 11


def test_each_file_gets_prediction_or_error(client, shop):
    files = (VALID_FILE, INVALID_FILE, ("猫.png", TWO_MEGAPIXELS))
    body = post_files(client, *files, params={"top": 2}).raise_for_status().json()
    assert (body["model"], body["version"]) == ("hffsl", "2")
    row, *errors = body["predictions"]
    [expected] = hffsl.load(shop.candidate).predict(VALID_FILE[1])
    assert list(row) == ["file", "label", "score", "known", "top"]
    assert (row["file"], row["label"], len(row["top"])) == ("valid.png", "novel-04", 2)
    assert row["score"] == pytest.approx(expected.score, abs=1e-4)
    assert errors == [
        {"file": "=invalid.jpg", "error": "not a readable image"},
        {"file": "猫.png", "error": "over the limit of 1 megapixels"},
    ]


def test_rows_of_multi_batch_request_keep_their_order(client):
    labels = [f"novel-{index % 12:02}" for index in range(600)]
    files = {label: (label, encode_image(make_drawing(label, 0))) for label in set(labels)}
    rows = post_files(client, *map(files.get, labels)).json()["predictions"]
    assert [row["label"] for row in rows] == [row["file"] for row in rows] == labels


@pytest.mark.parametrize(
    ("files", "expected_status", "expected_cause"),
    [
        ([INVALID_FILE], 422, "=invalid.jpg: not a readable image"),
        ([("a.png", b"")], 422, "a.png: empty file"),
        ([("a.png", VALID_FILE[1][:120])], 422, "a.png: corrupt image"),
        ([("a.png", TWO_MEGAPIXELS)], 413, "a.png: over the limit of 1 megapixel"),
        ([("a.png", ONE_MEGAPIXEL)] * 11, 413, "11 total megapixels"),
        ([("a.png", bytes(2_000_000))], 413, "limit of 1 MB"),
        ([VALID_FILE] * 1001, 400, "Too many files"),
    ],
)
def test_invalid_files_get_4xx_with_cause(files, expected_status, expected_cause, client):
    response = post_files(client, *files)
    assert response.status_code == expected_status
    assert expected_cause in response.text


@pytest.mark.parametrize(
    ("options", "expected_status", "expected_cause"),
    [
        ({"files": {"files": VALID_FILE}, "params": {"top": 0}}, 422, "top: "),
        ({"files": {"file": VALID_FILE}}, 422, "the field `files`"),
        ({"content": VALID_FILE[1]}, 422, "multipart form"),
        ({"data": {"files": "params.yaml"}}, 422, "multipart form"),
        ({"content": b"\xff" * 99, "headers": FORM_HEADERS}, 400, "multipart"),
        ({"content": generate_oversized_body(), "headers": FORM_HEADERS}, 413, "Too Large"),
        (
            {"files": {"files": VALID_FILE}, "headers": {"Host": "other.example"}},
            400,
            "HFFSL_TOKEN",
        ),
    ],
)
def test_malformed_request_gets_4xx_with_cause(options, expected_status, expected_cause, client):
    response = client.post("/predict", **options)
    assert response.status_code == expected_status
    assert expected_cause in response.text


def test_openapi_describes_predict(client):
    operation = client.get("/openapi.json").json()["paths"]["/predict"]["post"]
    assert "multipart/form-data" in operation["requestBody"]["content"]


def submit_docs_form(page, *files):
    payloads = [{"name": name, "mimeType": "image/png", "buffer": data} for name, data in files]
    page.get_by_label("Images").set_input_files(payloads)
    page.get_by_role("button", name="Classify").click()


def test_docs_page_classifies_images_and_requests_only_its_origin(client, browser):
    page, urls, errors = browser.new_page(), [], []
    origin = str(client.base_url.join("/"))

    def record_request(route):
        urls.append(route.request.url)
        route.continue_() if route.request.url.startswith(origin) else route.abort()

    page.route("**/*", record_request)
    page.on("console", lambda message: errors.append(message.text))
    page.on("pageerror", errors.append)
    page.goto(f"{origin}docs")
    assert [url for url in urls if not url.startswith(origin)] == []

    submit_docs_form(page, VALID_FILE, ("<b>x.png", b"no image"))
    expect(page.get_by_role("row", name="valid.png").get_by_role("cell").nth(1)).to_have_text(
        "novel-04"
    )
    expect(page.get_by_role("row", name="<b>x.png")).to_contain_text("not a readable image")
    expect(page.get_by_role("heading", name="POST /predict")).to_be_visible()
    paths = {url.removeprefix(origin) for url in urls}
    assert (paths, errors) == ({"docs", "openapi.json", "health", "predict?top=5"}, [])


def test_no_request_fails_during_rollback_and_promotion(client, shop):
    file = ("late.png", encode_image(make_drawing("late", 99)))
    versions, stop = [], threading.Event()

    def post_until_stopped():
        while not stop.wait(0.05):
            body = post_files(client, file).raise_for_status().json()
            assert (body["predictions"][0]["label"] == "late") == (body["version"] == "2")
            versions.append(body["version"])

    with ThreadPoolExecutor() as pool:
        futures = [pool.submit(post_until_stopped) for _ in range(4)]
        try:
            invoke_cli(shop.root, "rollback")
            wait_until(lambda: versions[-1:] == ["1"], timeout=60)
            invoke_cli(shop.root, "promote", "2")
            wait_until(lambda: versions[-1:] == ["2"], timeout=60)
        finally:
            stop.set()
    assert [future.exception() for future in futures] == [None] * 4


def test_unloadable_champion_leaves_previous_one_serving(client, shop):
    [(run_id,)] = query_store(shop, "select run_id from model_versions where version = 1")
    file = shop.root / "mlruns" / run_id / "artifacts/model/classes.safetensors"
    shutil.move(file, shop.root / "moved")
    invoke_cli(shop.root, "promote", "1")
    wait_until(lambda: get_health(client)["status"] == "stale", timeout=60)
    assert post_files(client, VALID_FILE).json()["version"] == "2"

    shutil.move(shop.root / "moved", file)
    wait_until(lambda: get_health(client)["status"] == "ok", timeout=60)
    assert post_files(client, VALID_FILE).json()["version"] == "1"


def test_server_follows_database_restored_from_backup(client, shop):
    database, backup = shop.root / "mlflow.db", shop.root / "backup.db"
    invoke_cli(shop.root, "promote", "2")
    shutil.copy(database, backup)
    wait_until(lambda: get_health(client)["version"] == "2", timeout=60)
    invoke_cli(shop.root, "promote", "1")
    wait_until(lambda: get_health(client)["version"] == "1", timeout=60)
    backup.replace(database)
    wait_until(lambda: get_health(client)["version"] == "2", timeout=60)


def test_non_loopback_host_requires_token(shop):
    arguments = ("serve", "--host", "0.0.0.0", "--model", "none")  # noqa: S104 (rejected)
    assert "set HFFSL_TOKEN" in invoke_cli(shop.root, *arguments, succeeds=False).stderr


@pytest.fixture(scope="module")
def token_server(shop):
    with start_server(shop, "--model", "artifacts/candidate", HFFSL_TOKEN="sesame") as server:  # noqa: S106
        yield server


def test_token_is_required_for_predict_but_not_for_health(token_server):
    client, _ = token_server
    for header in ("", "Bearer", "Bearer sesam", "Basic sesame", "Bearer é".encode()):
        response = post_files(client, VALID_FILE, headers={"Authorization": header})
        assert response.status_code == 401
    body = post_files(client, VALID_FILE, headers={"Authorization": "Bearer sesame"}).json()
    assert (body["model"], body["version"]) == ("artifacts/candidate", None)
    assert client.get("/health").is_success


def test_docs_page_sends_token(token_server, browser):
    page = browser.new_page()
    page.goto(str(token_server[0].base_url.join("/docs")))
    submit_docs_form(page, VALID_FILE)
    expect(page.get_by_role("status")).to_contain_text("Status 401: the header")
    page.get_by_label("Token").fill("sesame")
    submit_docs_form(page, VALID_FILE)
    expect(page.get_by_role("row", name="valid.png")).to_contain_text("novel-04")


def test_sigterm_stops_server_with_stalled_upload(token_server):
    client, process = token_server
    with start_upload(client.base_url.port, Authorization="Bearer sesame") as connection:
        process.send_signal(signal.SIGTERM)
        assert read_response(connection) == (503, {"detail": "the server is shutting down"})
        assert process.wait(timeout=60) == -signal.SIGTERM


def test_registered_version_works_under_mlflow_models_serve(shop):
    [port] = find_free_ports(1)
    options = ("--model-uri", "models:/hffsl/2", "--env-manager", "local", "--port", str(port))
    files = (VALID_FILE, INVALID_FILE)
    records = [{"image": base64.b64encode(content).decode()} for _, content in files]
    environment = {"MLFLOW_TRACKING_URI": get_tracking_uri(shop)}
    with start_process(shop.root, "mlflow", "models", "serve", *options, **environment) as server:
        wait_until(lambda: is_listening(port) or server.poll() is not None)
        body = {"dataframe_records": records, "params": {"top": 1}}
        url = f"http://127.0.0.1:{port}/invocations"
        response = httpx.post(url, json=body, timeout=60, trust_env=False)
    row, error_row = response.raise_for_status().json()["predictions"]
    assert (row["label"], len(row["top"])) == ("novel-04", 1)
    assert error_row["error"] == "not a readable image"
