import pytest

from hffsl.errors import mask_secrets


@pytest.mark.parametrize(
    "template",
    [
        "postgresql://me:{}@host/db",
        "postgresql://me@corp:{}@host/db",
        "MLflow at postgresql://host:5432/db?password={}: refused",
        "postgresql://host/db?sslmode=require&PassWord={}&user=me",
        "postgresql://host/db?pass%77ord={}",
        "(https://host/?api-key={})",
        "url: '/path?X-Amz-Signature={}&part=1'",
        "https://host/login?next=%2F%3Faccess_token%3D{}",
        "mssql:///?odbc_connect=UID%3Dme%3BPWD%3D{}",
        "host=db password={} user=me",
    ],
)
@pytest.mark.parametrize("secret", ["x", "p@ss/w&rd", "a%40b"])
def test_mask_secrets_masks_secret_in_url(template, secret):
    assert mask_secrets(template.format(secret)) == template.format("***")


@pytest.mark.parametrize(
    ("name", "value", "printed"),
    [
        ("AWS_SECRET_ACCESS_KEY", "abc/def+ghi", "abc/def+ghi"),
        ("AWS_SECRET_ACCESS_KEY", "abc/def+ghi", "abc%2Fdef%2Bghi"),
        ("MLFLOW_TRACKING_PASSWORD", "two words", "two+words"),
        ("PREFECT_API_AUTH_STRING", "admin:hunter2", "hunter2"),
        ("MLFLOW_TRACKING_URI", "postgresql://me:hunter%402@host/db", "hunter@2"),
        ("MLFLOW_TRACKING_URI", "postgresql://me:first@second@host/db", "second"),
        ("MLFLOW_TRACKING_URI", "postgresql://host/db?password=two words&user=me", "two words"),
    ],
)
def test_mask_secrets_masks_secret_of_environment(name, value, printed, monkeypatch):
    monkeypatch.setenv(name, value)
    assert mask_secrets(f"rejected '{printed}'") == "rejected '***'"


@pytest.mark.parametrize(
    "text",
    [
        "postgresql://me@host:5432/db?sslmode=require",
        "http://host:5000/models/shop@champion",
        "dvc exp run --temp -S key=value",
        "/home/me/shop has 1 class",
    ],
)
def test_mask_secrets_keeps_text_without_secret(text, monkeypatch):
    for name, value in {"PWD": "/home/me", "PGPASSWORD": "postgres", "USE_TOKEN": "1"}.items():
        monkeypatch.setenv(name, value)
    assert mask_secrets(text) == text
