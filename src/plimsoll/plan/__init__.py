"""Pure arithmetic about a run. The names here are public, and importing them does not load torch."""

from plimsoll.plan.arithmetic import cost_usd, gpu_days, ideal_days, n_steps, train_flops

__all__ = ["cost_usd", "gpu_days", "ideal_days", "n_steps", "train_flops"]
