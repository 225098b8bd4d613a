"""The proof, before the first step, that the run fits in memory."""
