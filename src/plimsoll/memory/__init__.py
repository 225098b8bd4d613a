"""How much memory there is, how much is used, and what running out looks like."""
