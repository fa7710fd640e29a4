"""What the Hopper kernels tell XLA of their cost. The TPU's are in `tpu/test_structure.py`."""

import re

import jax
import jax.numpy as jnp
import pytest

import splash_attn


@pytest.mark.skipif(jax.__version_info__ < (0, 12, 1), reason="Mosaic GPU takes no cost estimate")
@pytest.mark.filterwarnings("ignore:.*names no chip")
def test_a_window_costs_its_live_tiles():
    def attend(q):
        sizes = splash_attn.BlockSizes(128, 128)
        return splash_attn.dot_product_attention(q, q, q, local_window_size=(128, 0), block_sizes=sizes)

    traced = jax.jit(attend).trace(jax.ShapeDtypeStruct((2, 2048, 3, 64), jnp.bfloat16))
    (flops,) = re.findall(r"flops\\22: *(\d+)", traced.lower(lowering_platforms=("cuda",)).as_text())
    assert int(flops) == 2 * 3 * (2 * 16 - 1) * 128**2 * 4 * 64
