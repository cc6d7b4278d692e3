"""Queries to a Prefect server that a test has started."""

from tests.support.commands import wait_until
from tests.support.http import connect_client

USER = "team"


class PrefectApi:
    def __init__(self, api_url, password=None):
        self._client = connect_client(api_url, auth=(USER, password) if password else None)

    def post(self, path, **body):
        def send_request():
            response = self._client.post(path, json=body)
            return response.status_code != 503 and response

        # Like Prefect's client, retry while the server's SQLite database is locked.
        return wait_until(send_request, timeout=60).raise_for_status().json()

    def query(self, kind, **filters):
        return self.post(f"{kind}/filter", **filters)

    def get_flow_runs(self, flow, state_name=None):
        """Return the started runs of `flow`, oldest first."""
        runs = self.query("flow_runs", flows={"name": {"any_": [flow]}})
        runs = [run for run in runs if run["state_type"] != "SCHEDULED"]
        matching = [run for run in runs if state_name in (None, run["state_name"])]
        return sorted(matching, key=lambda run: run["start_time"] or run["expected_start_time"])

    def start_flow_run(self, flow, **parameters):
        [deployment] = self.query("deployments", flows={"name": {"any_": [flow]}})
        self.post(f"deployments/{deployment['id']}/create_flow_run", parameters=parameters)

    def create_deployment(self, name, pool):
        """Return the API path that creates a run of a new deployment on `pool`."""
        flow_id = self.post("flows/", name=name)["id"]
        deployment = self.post("deployments/", name=name, flow_id=flow_id, work_pool_name=pool)
        return f"deployments/{deployment['id']}/create_flow_run"
