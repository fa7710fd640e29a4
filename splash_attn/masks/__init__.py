"""Which (query, key) pairs attend."""
