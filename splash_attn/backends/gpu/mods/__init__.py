"""Bias, score and mask functions and dropout in the GPU kernels. `scorer.py` is what each kernel calls."""
