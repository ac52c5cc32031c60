"""One MLflow run per training fingerprint."""

import json
import time
from collections.abc import Iterable, Mapping
from pathlib import Path

from mlflow.entities import Metric, Param

from reeltune.tracking.client import experiment_id, open_client
from reeltune.training.model_record import ModelRecord
from reeltune.workspace.git import git
from reeltune.workspace.layout import Workspace

FINGERPRINT_TAG = "reeltune.fingerprint"
BATCH_LIMIT = 1000


class Run:
    """Every method may be called again with the same arguments and then adds nothing."""

    def __init__(self, ws: Workspace, record: ModelRecord) -> None:
        self.client = open_client(ws)
        experiment = experiment_id(self.client, ws)
        found = self.client.search_runs([experiment], f"tags.`{FINGERPRINT_TAG}` = '{record.fingerprint}'")
        if found:
            run = found[0]
        else:
            tags = {FINGERPRINT_TAG: record.fingerprint}
            if commit := git(ws.root, "rev-parse", "HEAD", check=False):
                tags["mlflow.source.git.commit"] = commit
            name = f"{Path(record.base.settings.name).name}-{record.train.mode}-{record.fingerprint[:6]}"
            run = self.client.create_run(experiment, tags=tags, run_name=name)
        self.id = str(run.info.run_id)
        self.artifact_uri = str(run.info.artifact_uri)
        self._logged = {
            (name, point.step): point.value
            for name in run.data.metrics
            for point in sorted(self.client.get_metric_history(self.id, name), key=lambda p: p.timestamp)
        }
        known = ws.settings.flat() | {"data_digest": record.data_digest}
        params = [Param(k, v if isinstance(v, str) else json.dumps(v)) for k, v in known.items()]
        self.client.log_batch(self.id, params=[p for p in params if p.key not in run.data.params])

    def log_history(self, rows: Iterable[Mapping[str, float]]) -> None:
        """Each row holds a `step` and the metrics measured at it."""
        now = int(time.time() * 1000)
        points = {(name, int(row["step"])): row[name] for row in rows for name in row if name != "step"}
        new = [
            Metric(name, value, now, step)
            for (name, step), value in points.items()
            if self._logged.get((name, step)) != value
        ]
        for start in range(0, len(new), BATCH_LIMIT):
            self.client.log_batch(self.id, metrics=new[start : start + BATCH_LIMIT])
        self._logged |= points

    def log_folder(self, folder: Path, name: str) -> None:
        self.client.log_artifacts(self.id, str(folder), name)

    def finish(self, status: str = "FINISHED") -> None:
        self.client.set_terminated(self.id, status)
