"""The statistics of dropout's draws, and what they depend on."""

import jax
import numpy as np
import pytest

from splash_attn import BlockSizes
from splash_attn.pair_functions.tracing import Coordinates
from splash_attn.scoring.dropout import Dropout
from tests.api import support
from tests.api.programs import kept_pairs


def draws(shape, rate, seed=0):
    @jax.jit
    def kept(key):
        where = Coordinates(*shape)
        dropout = Dropout.of(rate, key, *where.indices())
        return dropout.keeps(dropout.query_seeds.values[..., None], dropout.key_seeds.values[..., None, :])

    return np.asarray(kept(jax.random.key(seed)))


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.5, 0.9])
def test_the_rate(rate):
    kept = draws((2, 4, 512, 512), rate)
    assert abs(kept.mean() - (1 - rate)) < 4 * np.sqrt(rate * (1 - rate) / kept.size)


@pytest.mark.parametrize("axis", range(4), ids=["rows", "heads", "queries", "keys"])
def test_no_two_slices_are_more_correlated_than_chance(axis):
    slices = np.moveaxis(draws((8, 8, 256, 256), 0.3), axis, 0)
    slices = slices.reshape(len(slices), -1)
    deviations = np.corrcoef(slices)[np.triu_indices(len(slices), 1)] * np.sqrt(slices.shape[1])
    # Of 32,640 standard normals, the largest passes 5.5 once in 800 tries.
    assert np.abs(deviations).max() < 5.5 and 0.6 < deviations.std() < 1.4


def test_the_corners_of_a_rectangle_are_independent():
    """A hash that only adds or xors a row's and a key's seeds fails this."""
    signs = draws((1, 1, 2048, 2048), 0.5)[0, 0] * 2.0 - 1
    products = signs[::2, ::2] * signs[1::2, ::2] * signs[::2, 1::2] * signs[1::2, 1::2]
    assert abs(products.mean()) < 4 / np.sqrt(products.size)


def test_keys_give_unrelated_draws():
    first, second = (draws((1, 2, 512, 512), 0.5, seed).ravel() for seed in (0, 1))
    assert abs(np.corrcoef(first, second)[0, 1]) < 4 / np.sqrt(first.size)


def test_a_pair_keeps_its_draw_in_a_call_of_another_shape():
    np.testing.assert_array_equal(
        kept_pairs((2, 3, 40, 64), 0.3)[:1, :2, 30:35, :48], kept_pairs((1, 2, 5, 48), 0.3, 30)
    )


@pytest.mark.parametrize(
    ("backend", "sizes"),
    [
        ("tpu", None),
        pytest.param("tpu", BlockSizes(128, 128, heads_per_step=1), marks=pytest.mark.slow),
        pytest.param("gpu", None, marks=pytest.mark.gpu),
        pytest.param("gpu", BlockSizes(64, 64), marks=pytest.mark.gpu),
    ],
)
def test_every_back_end_drops_the_same_pairs(backend, sizes):
    shape, how = (2, 2, 200, 192), support.Route(backend).options
    np.testing.assert_array_equal(kept_pairs(shape, 0.3, **how, block_sizes=sizes), kept_pairs(shape, 0.3))
