"""The kernels that stand in for a model's own code."""
