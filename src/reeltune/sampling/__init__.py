"""Making videos from a trained model."""
