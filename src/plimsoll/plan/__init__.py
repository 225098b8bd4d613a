"""Pure arithmetic about a run."""
