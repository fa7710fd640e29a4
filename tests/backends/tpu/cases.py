"""Random masks and sizes for the TPU kernels, and both passes through an interpreter."""

import hypothesis
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st

from splash_attn import BlockSizes, ChunkedCausalMask, NumpyMask, QKVLayout, SegmentIds
from splash_attn.backends import tpu
from splash_attn.core.backend import Problem, Settings
from splash_attn.masks.lowering import to_pattern
from splash_attn.masks.pattern import KeyIntervals, Pattern
from tests import helpers

PARTS = ("intervals", "segments", "dense", "dense by head", "chunks", "fixed array")


def run(inputs, sizes, *, interpret=True, logsumexp=True, chip="v6e", jit=helpers.quick_jit):
    resolved = tpu.resolve_block_sizes(sizes, None, Problem.of(inputs), chip)
    settings = Settings(resolved, chip, interpret)
    cotangents = helpers.random_cotangents(inputs, logsumexp=logsumexp)

    def both(inputs, cotangents):
        outputs = tpu.forward(inputs, settings)
        return outputs, tpu.backward(inputs, outputs, cotangents, settings)

    outputs, gradients = jit(both, inputs, cotangents)
    return outputs, cotangents, gradients


def random_pattern(parts, band, batch, heads, q_len, kv_len, seed=0):
    rng, fields = np.random.default_rng(seed), {}
    if "intervals" in parts:
        start = np.sort(rng.integers(0, kv_len, (batch, 1, q_len), np.int32)) // 2
        stop = start + rng.integers(0, kv_len + 1, (batch, 1, 1), np.int32)
        fields["intervals"] = KeyIntervals(jnp.asarray(start), jnp.asarray(stop))
    if "segments" in parts:
        names = np.array([7, -2, 7, 40], np.int32)
        ids = (names[np.sort(rng.integers(0, 4, (batch, 1, length)))] for length in (q_len, kv_len))
        fields["segments"] = SegmentIds(*map(jnp.asarray, ids))
    if "dense" in parts or "dense by head" in parts:
        shape = (batch, heads if "dense by head" in parts else 1, q_len, kv_len)
        fields["dense"] = jnp.asarray(patchy(rng, shape))
    if "chunks" in parts:
        fields["fixed"] = to_pattern(ChunkedCausalMask((q_len, kv_len), 200)).fixed
    elif "fixed array" in parts:
        fields["fixed"] = to_pattern(NumpyMask(patchy(rng, (q_len, kv_len)))).fixed
    return Pattern(q_len, kv_len, band, **fields)


def patchy(rng, shape):
    """Tiles of 128 that are empty, random or full."""
    density = rng.choice([0, 0.5, 1], (*shape[:-2], -(-shape[-2] // 128), -(-shape[-1] // 128)))
    return rng.random(shape) < density.repeat(128, -2).repeat(128, -1)[..., : shape[-2], : shape[-1]]


@st.composite
def block_sizes(draw):
    def block_and_tile():
        tile = draw(st.sampled_from([128, 256]))
        return tile * draw(st.integers(1, 3)), tile

    (q, q_tile), (kv, kv_tile), (q_dkv, q_dkv_tile), (kv_dkv, kv_dkv_tile) = (
        block_and_tile() for _ in range(4)
    )
    return BlockSizes(
        *(q, kv, kv_tile, q_dkv, kv_dkv, kv_dkv_tile, block_and_tile()[0], block_and_tile()[0]),
        draw(st.booleans()),
        *(draw(st.sampled_from(QKVLayout)) for _ in "qkv"),
        block_q_compute=q_tile,
        block_q_dkv_compute=q_dkv_tile,
        heads_per_step=draw(st.integers(1, 4)),
        heads_per_step_bwd=draw(st.integers(1, 4)),
    )


def for_seeded_examples(count, strategy, holds):
    settings = hypothesis.settings(
        max_examples=count,
        deadline=None,
        database=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    hypothesis.seed(count)(settings(hypothesis.given(strategy)(holds)))()
