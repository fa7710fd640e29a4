"""The instructions of compute capability 8.0: matrix products by warps, and copies by threads."""
