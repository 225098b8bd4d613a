"""Gradients and optimizer steps, on one rank or many."""
