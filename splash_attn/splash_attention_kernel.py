"""The kernel makers and references, under the module name that JAX's splash package gives them."""

from splash_attn.compat.jax_splash.calls import DEFAULT_MASK_VALUE, SplashCustomReturnType
from splash_attn.compat.jax_splash.kernel import (
    SplashAttentionKernel,
    make_splash_mha,
    make_splash_mha_single_device,
    make_splash_mqa,
    make_splash_mqa_single_device,
)
from splash_attn.compat.jax_splash.reference import (
    attention_reference,
    attention_reference_custom,
    make_attention_reference,
    make_masked_mha_reference,
    make_masked_mqa_reference,
)
from splash_attn.core.block_sizes import BlockSizes, QKVLayout
from splash_attn.masks.pattern import SegmentIds
