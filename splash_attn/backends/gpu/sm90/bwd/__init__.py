"""The backward kernels: dq and dkv, or the fused one."""
