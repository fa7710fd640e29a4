"""Attention on a mesh: split by batch and heads, or along the sequence by a ring or an all-gather."""
