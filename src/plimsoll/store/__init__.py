"""Verified storage: manifests, the pointer, and the order in which they may change."""
