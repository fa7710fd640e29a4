"""What to try next, where trials are stored, and which one wins."""
