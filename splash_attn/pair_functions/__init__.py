"""Functions of a (query, key) pair, such as `score_mod` and `mask_mod`, in the form that kernels run."""
