"""Recording runs and models in MLflow."""

# Through these variables a flow tells its stages which flow run they belong to.
FLOW_RUN_ID, FLOW_RUN_URL = "REELTUNE_FLOW_RUN_ID", "REELTUNE_FLOW_RUN_URL"
