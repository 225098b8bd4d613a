"""The training job: from settings to a trained model."""
