"""Arrays that a jitted function closes over are constants, which XLA would take minutes to fold."""

import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import splash_attn

PAIRS, LONG = (1, 4, 1837, 1837), 1 << 19
SLOW = pytest.mark.slow


def random(shape):
    return np.random.default_rng(0).random(shape, np.float32)


def documents():
    return jnp.arange(LONG) // 1000


CALLS = {
    "mask": lambda: (PAIRS[2], {"mask": jnp.asarray(random(PAIRS) < 0.5)}),
    "bias": lambda: (PAIRS[2], {"bias": jnp.asarray(random(PAIRS))}),
    "segment ids": lambda: (LONG, {"segment_ids": documents()[None]}),
    "intervals": lambda: (LONG, {"mask": splash_attn.KeyIntervals(1000 * documents(), LONG)}),
    "blocks": lambda: (
        LONG // 4,
        {"mask": splash_attn.BlockMask(jnp.int32(1000 * random((4, 1024, 16))), (128, 128))},
    ),
}


@pytest.mark.parametrize("backend", ["xla", pytest.param("tpu", marks=SLOW)])
@pytest.mark.parametrize("name", [pytest.param(name, marks=() if name == "mask" else SLOW) for name in CALLS])
def test_compiling_takes_seconds(name, backend, capfd):
    length, options = CALLS[name]()
    options |= {"local_window_size": (200, 0), "implementation": backend, "interpret": backend == "tpu"}
    attend = jax.jit(lambda q: splash_attn.dot_product_attention(q, q, q, **options))
    lowered = attend.lower(jax.ShapeDtypeStruct((1, length, 4, 8), jnp.bfloat16))
    started = time.process_time()
    lowered.compile()
    assert time.process_time() - started < 20
    assert "Constant folding" not in capfd.readouterr().err
