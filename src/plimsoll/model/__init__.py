"""Building a model, and computing its loss on a micro-batch."""
