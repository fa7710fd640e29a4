"""Finds the fastest `BlockSizes` within an HBM budget, on an attached device or offline for a TPU."""
