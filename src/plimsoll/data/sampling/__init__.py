"""From samples to steps, and from a step to each rank's micro-batches."""
