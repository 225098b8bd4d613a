"""Tokenized data on disk: the cache of a user's files, and mixes."""
