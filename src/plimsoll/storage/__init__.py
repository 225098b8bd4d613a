"""Atomic files and versioned records: what everything that Plimsoll stores is made of."""
