"""MLflow's UI for a tracking store that has no server."""

from contextlib import AbstractContextManager

from reeltune.processes import LOOPBACK, Server, serving
from reeltune.tracking.client import ARTIFACTS, connect, experiment_id, tracking_uri
from reeltune.workspace.layout import Workspace


def local_server(ws: Workspace, port: int) -> AbstractContextManager[Server]:
    with connect(ws):  # makes the database, under its lock
        pass
    variables = {
        "MLFLOW_BACKEND_STORE_URI": tracking_uri(ws),  # not an argument, which every user here could read
        "MLFLOW_ARTIFACTS_DESTINATION": (ws.home / ARTIFACTS).as_uri(),
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",  # this and the next serve language models only
        "MLFLOW_ENABLE_AI_GATEWAY": "false",
    }
    arguments = ["mlflow", "server", "--host", LOOPBACK, "--port", str(port), "--workers", "1"]
    health = f"http://{LOOPBACK}:{port}/health"
    return serving("MLflow", arguments, health, ws.state / "logs/mlflow-server.log", variables)


def experiment_page(ws: Workspace) -> str:
    with connect(ws) as client:
        return f"/#/experiments/{experiment_id(client, ws)}/runs?workflowType=machine_learning"
