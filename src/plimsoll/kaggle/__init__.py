"""A run, or any other command, across Kaggle's capped sessions. Nothing here imports torch."""
