"""Registered model versions and the `champion` alias."""

from reeltune.tracking.runs import Run

CHAMPION = "champion"


def register(run: Run, name: str, val_loss: float | None) -> str:
    """Register the run's model once, promote it if its loss is the lowest yet, and say what happened."""
    client = run.client
    versions = [v for v in client.search_model_versions(f"run_id = '{run.id}'") if v.name == name]
    if not versions and not any(model.name == name for model in client.search_registered_models()):
        client.create_registered_model(name)
    version = (
        versions[0] if versions else client.create_model_version(name, f"{run.artifact_uri}/model", run.id)
    )
    best = None
    if CHAMPION in client.get_registered_model(name).aliases:
        champion = client.get_model_version_by_alias(name, CHAMPION)
        best = client.get_run(champion.run_id).data.metrics.get("val_loss")
    if val_loss is not None and (best is None or val_loss <= best):
        client.set_registered_model_alias(name, CHAMPION, version.version)
        return f"{name} version {version.version} is the champion"
    return f"{name} version {version.version} is registered, not promoted"
