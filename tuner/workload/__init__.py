"""What to tune: the user's description of a call, and one chip's share of it."""
