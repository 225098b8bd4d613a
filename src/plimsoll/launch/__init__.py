"""torchrun, its workers, and the restarts and signals between them."""
