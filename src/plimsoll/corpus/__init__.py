"""The corpus pipeline: building a mix from a recipe, auditing it, publishing it and verifying it."""
