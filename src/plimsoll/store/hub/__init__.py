"""Verified storage on the Hugging Face Hub."""
