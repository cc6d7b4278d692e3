"""Real shared services on loopback: PostgreSQL, S3, MLflow, Prefect and two workers."""

import json
import os
import secrets
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import boto3
import psycopg

from hffsl.orchestration.services.group import Services
from hffsl.utils.environment import LOOPBACK, build_tool_command
from tests.support.ports import find_free_ports, is_listening
from tests.support.prefect_api import USER, PrefectApi

POOLS = ("cpu", "gpu")
# PostgreSQL does not run as root.
DATABASE_USER = "nobody" if os.geteuid() == 0 else None


@contextmanager
def start_postgresql(port, password):
    """Yield `USER:PASSWORD@HOST:PORT` of a server with the databases `mlflow` and `prefect`."""

    def run_as_database_user(*command):
        subprocess.run(command, cwd=directory, user=DATABASE_USER, check=True)

    with TemporaryDirectory() as directory:
        shutil.chown(directory, DATABASE_USER or os.geteuid())
        Path(directory, "password").write_text(password)
        run_as_database_user(
            "initdb", "-D", "db", "-U", "team", "--auth=scram-sha-256", "--pwfile=password", "-N"
        )
        options = f"-h {LOOPBACK} -p {port} -k {directory} -F"
        run_as_database_user("pg_ctl", "start", "-D", "db", "-l", "log", "-o", options)
        try:
            address = f"team:{password}@{LOOPBACK}:{port}"
            with psycopg.connect(f"postgresql://{address}/postgres", autocommit=True) as connection:
                for name in ("mlflow", "prefect"):
                    connection.execute(f"create database {name}")
            yield address
        finally:
            run_as_database_user("pg_ctl", "stop", "-D", "db", "-m", "immediate")


class RemoteServices:
    """`environment` is the only configuration that a user or a worker receives."""

    def __init__(self, directory, stack):
        self.directory, self.log_directory = directory, directory / "logs"
        self._services = Services(directory, self.log_directory)
        database_port, *ports = find_free_ports(11)
        self._mlflow_port, self._prefect_port, self._s3_port, *self._internal_s3_ports = ports
        self.password, self.prefect_password, self.s3_key = map(secrets.token_hex, [8] * 3)
        self._database = stack.enter_context(start_postgresql(database_port, self.password))
        stack.callback(self._services.close)
        self.environment = {
            "AWS_ACCESS_KEY_ID": "team",
            "AWS_SECRET_ACCESS_KEY": self.s3_key,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ENDPOINT_URL": f"http://{LOOPBACK}:{self._s3_port}",
            # Credentials as for an authenticating proxy. The server ignores them.
            "MLFLOW_TRACKING_URI": f"http://team:{self.password}@{LOOPBACK}:{self._mlflow_port}",
            "PREFECT_API_URL": f"http://{LOOPBACK}:{self._prefect_port}/api",
            "PREFECT_API_AUTH_STRING": f"{USER}:{self.prefect_password}",
        }
        self.prefect = PrefectApi(self.environment["PREFECT_API_URL"], self.prefect_password)
        self._start_s3()
        self._start_servers()
        self._create_buckets()
        for pool in POOLS:
            self.start_worker(pool)
        self._services.wait_until_ready(
            "gpu-worker", lambda: len(self.prefect.query("work_pools")) == len(POOLS)
        )

    def start_worker(self, pool):
        command = ["hffsl", "worker", pool]
        self._start_service(
            f"{pool}-worker", command, PREFECT_WORKER_QUERY_SECONDS="1", WORKER_OF=pool
        )

    def list_keys(self, bucket):
        return [item["Key"] for item in self._s3.list_objects_v2(Bucket=bucket).get("Contents", [])]

    def _start_service(self, name, command, **extra_environment):
        self._services.start(name, command, self.environment | extra_environment)

    def _start_s3(self):
        credentials = [{"accessKey": "team", "secretKey": self.s3_key}]
        identity = {"name": "team", "credentials": credentials, "actions": ["Admin"]}
        (self.directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
        names = [f"{component}.port" for component in ("master", "volume", "filer")]
        names += [f"{name}.grpc" for name in (*names, "s3.port")]
        options = [
            *(f"-{name}={port}" for name, port in zip(names, self._internal_s3_ports, strict=True)),
            *(f"-dir={self.directory}", f"-ip={LOOPBACK}"),
            *("-s3", f"-s3.port={self._s3_port}", "-s3.port.iceberg=0", "-s3.config=s3.json"),
            *("-master.volumeSizeLimitMB=16", "-volume.max=40", "-volume.minFreeSpace=1MiB"),
            *("-master.telemetry=false", "-volume.preStopSeconds=0"),
        ]
        self._start_service("s3", ["weed", "server", *options])

    def _start_servers(self):
        host = ("--host", LOOPBACK, "--port")
        self._start_service(
            "mlflow",
            build_tool_command("mlflow", "server", *host, str(self._mlflow_port), "--workers", "1"),
            MLFLOW_BACKEND_STORE_URI=f"postgresql://{self._database}/mlflow",
            MLFLOW_ARTIFACTS_DESTINATION="s3://mlflow",
        )
        self._start_service(
            "prefect",
            build_tool_command(
                "prefect", "server", "start", *host, str(self._prefect_port), "--no-ui"
            ),
            PREFECT_SERVER_DATABASE_CONNECTION_URL=f"postgresql+asyncpg://{self._database}/prefect",
            PREFECT_SERVER_API_AUTH_STRING=self.environment["PREFECT_API_AUTH_STRING"],
        )
        ports = {"s3": self._s3_port, "mlflow": self._mlflow_port, "prefect": self._prefect_port}
        for name, port in ports.items():
            self._services.wait_until_ready(name, lambda port=port: is_listening(port))

    def _create_buckets(self):
        self._s3 = boto3.client(
            "s3",
            "us-east-1",
            endpoint_url=self.environment["AWS_ENDPOINT_URL"],
            aws_access_key_id="team",
            aws_secret_access_key=self.s3_key,
        )
        for bucket in ("mlflow", "dvc"):
            self._s3.create_bucket(Bucket=bucket)
