"""What can be said of a run before it trains: the dry run, its memory on any GPU, and a preview of its data."""
