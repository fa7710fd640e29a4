"""Bias, score and mask functions and dropout in the Hopper kernels. `scorer.py` is what each kernel calls."""
