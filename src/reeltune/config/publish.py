"""Where runs and models are recorded, and when a model becomes the champion."""

from reeltune.config.section import Section, setting


class PublishSettings(Section):
    experiment: str = setting("reeltune", "The MLflow experiment.", min_length=1)
    model_name: str = setting("reeltune", "The registered model.", pattern=r'^[^/:%"]+$')
    margin: float = setting(0, "Share by which val_loss must beat the champion's; 0.01 is 1%.", ge=0, lt=1)
