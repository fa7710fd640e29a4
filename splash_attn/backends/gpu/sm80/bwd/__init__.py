"""The backward pass: split into a dq and a dkv kernel, or fused into the second."""
