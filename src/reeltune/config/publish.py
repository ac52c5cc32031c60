"""Where runs and models are recorded."""

from reeltune.config.section import Section, setting


class PublishSettings(Section):
    experiment: str = setting("reeltune", "The MLflow experiment.", min_length=1)
    model_name: str = setting("reeltune", "The registered model.", pattern=r"^[^/:%]+$")
