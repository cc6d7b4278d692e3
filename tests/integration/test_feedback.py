"""The server's inbox, metrics, access log and drift."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

from hffsl.curation.inbox import Inbox
from tests.support.http import create_client
from tests.support.images import encode_image, make_drawing, make_photo
from tests.support.workspaces import read_files

KNOWN = encode_image(make_drawing("late", 0))
UNKNOWN = [encode_image(make_photo("unknown", index).resize((32, 32))) for index in range(40)]


def post_images(client, path, contents, **options):
    return client.post(path, files=[("files", ("../a.png", x)) for x in contents], **options)


def read_inbox(workspace):
    return {item.file.read_bytes(): item.label for item in Inbox(workspace.inbox).list_items()}


def read_metrics(client):
    families = text_string_to_metric_families(client.get("/metrics").text)
    return {(x.name, *x.labels.values()): x.value for family in families for x in family.samples}


def test_feedback_is_stored_outside_data_and_predictions_are_not(trained_workspace):
    data = read_files(trained_workspace.data)
    with create_client(trained_workspace) as client:
        post_images(client, "/predict", UNKNOWN[:3])
        assert not trained_workspace.inbox.exists()
        post_images(client, "/feedback", [KNOWN], data={"label": "first"})
        response = post_images(client, "/feedback", [b"text", KNOWN], data={"label": " ../new "})
        assert [[*row] for row in response.json()["files"]] == [["file", "error"], ["file", "id"]]
        for contents, form in (([KNOWN], {}), ([KNOWN], {"label": " "}), ([b"x"], {"label": "a"})):
            assert post_images(client, "/feedback", contents, data=form).status_code == 422
        assert client.get("/classes").json()["classes"][-1] == "late"
    assert read_inbox(trained_workspace) == {KNOWN: "../new"}
    assert read_files(trained_workspace.data) == data


def test_capture_keeps_doubtful_images_and_leaves_space_for_feedback(trained_workspace):
    limit = int(2.4 * max(map(len, UNKNOWN)))
    with create_client(trained_workspace, captures=True, inbox_bytes=limit) as client:
        for content in (KNOWN, *UNKNOWN[:3]):
            assert post_images(client, "/predict", [content]).is_success
        responses = [
            post_images(client, "/feedback", [x], data={"label": "a"}) for x in UNKNOWN[3:5]
        ]
    assert [response.status_code for response in responses] == [200, 507]
    assert read_inbox(trained_workspace) == {UNKNOWN[0]: None, UNKNOWN[3]: "a"}


def test_new_routes_need_token_and_refuse_other_origins(trained_workspace):
    with create_client(trained_workspace, token="secret") as client:  # noqa: S106
        responses = [client.get("/metrics"), client.get("/classes"), client.post("/feedback")]
        assert [response.status_code for response in responses] == [401] * 3
    with create_client(trained_workspace) as client:
        options = {"data": {"label": "a"}, "headers": {"Origin": "http://localhost:1"}}
        assert post_images(client, "/feedback", [KNOWN], **options).status_code == 403
    assert read_inbox(trained_workspace) == {}


def test_metrics_and_log_count_requests_and_show_drift(trained_workspace):
    with create_client(trained_workspace) as client:
        known = [encode_image(make_drawing("late", index)) for index in range(40)]
        response = post_images(client, "/predict", known, headers={"X-Request-ID": "abc-1"})
        assert response.headers["X-Request-ID"] == "abc-1"
        assert read_metrics(client)["hffsl_drift",] == 0
        rows = post_images(client, "/predict", UNKNOWN).json()["predictions"]
        client.get("/missing", headers={"X-Request-ID": 'a"b'})
        metrics, unknown_count = (
            read_metrics(client),
            sum(not row["known"] for row in rows + response.json()["predictions"]),
        )
        assert metrics["hffsl_requests_total", "/predict", "200"] == 2
        assert metrics["hffsl_requests_total", "other", "404"] == 1
        assert metrics["hffsl_batch_size_sum",] == metrics["hffsl_prediction_score_count",] == 80
        assert metrics["hffsl_recent_unknown_ratio",] == pytest.approx(unknown_count / 80)
        assert metrics["hffsl_drift",] == 1
        assert all(name.startswith("hffsl_") for name, *_ in metrics)
        client.watcher.current = client.watcher.current._replace(version="9")
        assert ("hffsl_drift",) not in read_metrics(client)
    first, _, _, missing, *_ = client.monitor.access_log.records
    assert first.items() >= {"request_id": "abc-1", "path": "/predict", "files": 40}.items()
    assert (missing["status"], len(missing["request_id"])) == (404, 16)
