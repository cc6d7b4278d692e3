import logging

from hffsl.tracking.remote import mask_secrets_in_logs


def test_mask_library_logs_masks_mlflow_message_and_traceback(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("mlflow"), "handlers", [caplog.handler])
    monkeypatch.setattr(caplog.handler, "filters", [])
    mask_secrets_in_logs()
    uri = "postgresql://host/db?password=hunter2"
    logging.getLogger("mlflow.store").error("no %s", uri, exc_info=ValueError(uri))
    assert caplog.text.count("?password=***") == 2
    assert "hunter2" not in caplog.text
