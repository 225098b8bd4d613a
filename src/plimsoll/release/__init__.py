"""What follows training: generating text, evaluating, exporting and publishing a model."""
