"""Training, scoring and exporting a model, whatever its family."""
