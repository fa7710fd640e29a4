"""Hopper's own instructions: WGMMA, TMA with its barriers, and counters between blocks."""
