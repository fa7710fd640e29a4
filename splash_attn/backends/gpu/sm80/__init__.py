"""Kernels for compute capability 8.0 and later, on `mma.sync` and `cp.async`: `KernelBackend`'s functions."""

from splash_attn.backends.gpu.passes import Passes
from splash_attn.backends.gpu.sizes import Sizes
from splash_attn.backends.gpu.sm80 import fwd
from splash_attn.backends.gpu.sm80.bwd import dkv, dq
from splash_attn.backends.gpu.sm80.config import default_sizes
from splash_attn.backends.gpu.sm80.config.plan import AmperePlan

_PASSES = Passes(AmperePlan, fwd.forward, dq.dq, dkv.dkv, dkv.fused)
_SIZES = Sizes(
    "the Ampere kernels",
    AmperePlan,
    max_head_dim=256,
    stages=(1, 2, 3),
    candidates=default_sizes.candidates,
    fuses=default_sizes.fuses,
)

forward, backward = _PASSES.forward, _PASSES.backward
forward_and_tangent, unsupported_tangent = _PASSES.forward_and_tangent, _PASSES.unsupported_tangent
unsupported, resolve_block_sizes = _SIZES.unsupported, _SIZES.resolve_block_sizes
search_space, why_invalid = _SIZES.search_space, _SIZES.why_invalid
relative_cost = default_sizes.relative_cost
