"""What the examples and export lists of version 0.1 showed, from modules that have since moved."""

import pickle

import jax.numpy as jnp

import splash_attn
from splash_attn import reference, sharding
from splash_attn.backend import Inputs
from splash_attn.masks import to_pattern
from tests import helpers
from tests.plain import plain_attention


def test_the_reference_as_its_demo_called_it():
    pattern = to_pattern(splash_attn.CausalMask((8, 8)))

    def theirs(q, sinks, bias):
        out, logsumexp = reference.attention(
            Inputs(*[q.swapaxes(1, 2)] * 3, pattern, sinks[None]), 0.5, 3, bias
        )
        return out.swapaxes(1, 2), logsumexp.mT

    def plain(q, sinks, bias):
        return plain_attention(q, q, q, jnp.tri(8, dtype=bool), sinks, scale=0.5, cap=3, bias=bias)[:2]

    arrays = (helpers.normal(0, shape) for shape in ((1, 8, 2, 4), (2,), (8, 8)))
    helpers.assert_matches(theirs, plain, *arrays, gradients=False)


def test_the_names_in_sharding():
    for name in ("balance_sequence", "context_parallel_attention", "restore_sequence"):
        assert getattr(sharding, name) is getattr(splash_attn, name)


def test_pickled_block_sizes():
    sizes = splash_attn.BlockSizes(256, 512)
    stored = pickle.dumps(sizes, protocol=0).replace(b"splash_attn.core.", b"splash_attn.")
    assert pickle.loads(stored) == sizes
