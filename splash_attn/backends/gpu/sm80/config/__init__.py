"""Tile sizes, and what they take of registers and shared memory."""
