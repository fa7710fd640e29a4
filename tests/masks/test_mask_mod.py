"""Which part of a pattern each condition of a `mask_mod` becomes, and how its tiles are classified."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from splash_attn.backends import reference
from splash_attn.masks import block_tiles, tiles
from splash_attn.masks.mask_mod import with_mask_mod
from splash_attn.masks.pattern import Band, Blocks, Pattern, TileKind
from splash_attn.pair_functions.tracing import Coordinates
from tests import helpers
from tests.plain import over_pairs

SHAPE = (2, 2, 90, 110)
IDS, PREFIX, BIG = np.arange(200) // 23, np.array([7, 50]), 2**31 - 1
SECONDS = 1_700_000_000 + np.arange(200) // 2
GRID = np.stack(np.divmod(np.arange(200), 8), axis=1)


def at(array, index):
    return jnp.asarray(array)[index]


def lowered(mask_mod, tile=(16, 24), query_offset=0):
    """The pattern and its tiles' kinds, once both have been held against the function itself."""

    def run():
        offset = query_offset if isinstance(query_offset, int) else jnp.reshape(query_offset, (-1, 1, 1))
        pattern = with_mask_mod(Pattern(*SHAPE[2:]), mask_mod, Coordinates(*SHAPE, offset))
        pairs = over_pairs(mask_mod, SHAPE, query_offset=query_offset)
        exact = tiles.tile_kinds(Pattern(*SHAPE[2:], dense=pairs), *tile)
        return pattern, reference.dense_mask(pattern), pairs, tiles.tile_kinds(pattern, *tile), exact

    pattern, found, pairs, kinds, exact = helpers.quick_jit(run)
    np.testing.assert_array_equal(np.broadcast_to(found, SHAPE), pairs)
    assert ((kinds == exact) | (kinds == TileKind.PARTIAL.value)).all()
    return pattern, (kinds == exact).mean()


def parts(pattern):
    names = {
        field.name for field in dataclasses.fields(pattern) if jax.tree.leaves(getattr(pattern, field.name))
    }
    return names & {"intervals", "segments", "function", "dense"}


@pytest.mark.parametrize(
    ("mask_mod", "band", "expected"),
    [
        (lambda b, h, q, kv: q >= kv, Band(high=0), set()),
        (lambda b, h, q, kv: jnp.logical_and(kv <= q, q - kv < 10), Band(-9, 0), set()),
        (lambda b, h, q, kv: ~((kv > q + 2) | (jnp.abs(q - kv) > 5)), Band(-5, 2), set()),
        (lambda b, h, q, kv: q - kv <= BIG, Band(), set()),
        (lambda b, h, q, kv: True, Band(), set()),
        (lambda b, h, q, kv: (at(IDS, q) == at(IDS, kv)) & (kv <= q), Band(high=0), {"segments"}),
        (lambda b, h, q, kv: q // 32 == kv // 32, Band(), {"segments"}),
        (lambda b, h, q, kv: (kv <= q) | (kv < at(PREFIX, b)), Band(), {"intervals"}),
        (lambda b, h, q, kv: 1_700_000_000 + kv <= at(SECONDS, q), Band(), {"intervals"}),
        (lambda b, h, q, kv: kv + at([BIG - 50, 9], h) < q, Band(), {"intervals"}),
        (lambda b, h, q, kv: q + at([-BIG, BIG - 40], b) - kv <= 7, Band(), {"intervals"}),
        (lambda b, h, q, kv: (q - kv < at([4, BIG], h)) & (q < 70), Band(), {"intervals"}),
    ],
)
def test_familiar_conditions_cost_what_the_built_in_arguments_do(mask_mod, band, expected):
    pattern, _ = lowered(mask_mod)
    assert (pattern.band, parts(pattern)) == (band, expected)


@pytest.mark.parametrize("query_offset", [5, np.array([-3, 40], np.int32)], ids=["static", "by row"])
def test_the_query_offset_moves_every_part(query_offset):
    lowered(
        lambda b, h, q, kv: (kv <= q) & (q // 64 == kv // 64) & ((q - kv) % 7 < 5) & (q * kv != 60),
        query_offset=query_offset,
    )


@pytest.mark.parametrize(
    ("mask_mod", "exact_share"),
    [
        (lambda b, h, q, kv: (jnp.abs(q - kv) <= 20) | (q < 3) | (kv < 3), 0.9),
        (lambda b, h, q, kv: (q - kv) % 64 == h, 0.95),
        (lambda b, h, q, kv: (q - kv) // 40 % 2 == 0, 0.85),
        (lambda b, h, q, kv: (jnp.abs(q // 8 - kv // 8) <= 2) & (jnp.abs(q % 8 - kv % 8) <= 3), 1),
        (lambda b, h, q, kv: (q / 10 - 3) ** 2 + (kv / 10 - 5) ** 2 < 9.005, 0.9),
        (lambda b, h, q, kv: jnp.where(q > 40, kv > 2 * q - 80, (q ^ kv) & 16 == 0), 0.5),
        (lambda b, h, q, kv: (q + 40000) * (kv * 900) > 0, 0),
        (lambda b, h, q, kv: ~(jnp.sqrt(q - kv * 0.5) > 3.01), 0),
        (lambda b, h, q, kv: (q + kv) // 50 != 1, 0),
        (lambda b, h, q, kv: jnp.all(jnp.abs(at(GRID, q) - at(GRID, kv)) <= jnp.array([2, 3])), 1),
        (lambda b, h, q, kv: (at(GRID, q) == kv // 24).any(), 0.3),
    ],
)
def test_other_conditions_are_classified_without_visiting_pairs(mask_mod, exact_share):
    pattern, share = lowered(mask_mod)
    assert parts(pattern) == {"function"} and share >= exact_share


def test_a_lookup_by_both_positions_is_stored_and_says_so():
    table = np.random.default_rng(0).random((12, 14)) < 0.5
    with pytest.warns(UserWarning, match=r"mask_mod.*bool\[1, 1, 90, 110\]"):
        pattern, _ = lowered(lambda b, h, q, kv: at(table, (q % 12, kv % 14)) & (kv <= q))
    assert (pattern.band, parts(pattern)) == (Band(high=0), {"dense"})


WANTED = np.random.default_rng(0).random((2, 200, 14)) < 0.5


@pytest.mark.parametrize(
    ("mask_mod", "query_offset", "block"),
    [
        (lambda b, h, q, kv: at(WANTED, (h, q // 16, kv // 32)) & (kv <= q), 0, (16, 32)),
        (lambda b, h, q, kv: (at(IDS, (q >> 4) * 5 + jnp.arange(6)) == kv // 16).any(), -24, (8, 16)),
        (lambda b, h, q, kv: at(WANTED, (b, q // 16, (kv + 8) // 32)), np.array([3, 40], np.int32), (1, 8)),
        (
            lambda b, h, q, kv: at(WANTED, (0, q // 6, kv // 16)) & ~at(WANTED, (h, q // 9, kv // 8)),
            0,
            (3, 8),
        ),
    ],
)
def test_a_lookup_by_blocks_takes_memory_for_blocks(mask_mod, query_offset, block):
    pattern, _ = lowered(mask_mod, query_offset=query_offset)
    assert (pattern.blocks.shape, parts(pattern)) == (block, set())


@pytest.mark.parametrize(("block", "tile"), [((32, 64), (16, 32)), ((1, 7), (16, 32)), ((20, 1), (32, 96))])
def test_block_masks_under_tiles_of_another_size(block, tile):
    allowed = np.random.default_rng(0).random((1, 2, *map(tiles.tile_count, SHAPE[2:], block))) < 0.7

    def run(allowed):
        pattern = Pattern(*SHAPE[2:], blocks=Blocks(allowed, block))
        pairs = reference.dense_mask(pattern)
        kinds = [tiles.tile_kinds(x, *tile) for x in (pattern, Pattern(*SHAPE[2:], dense=pairs))]
        return pairs, kinds, block_tiles.block_bits(pattern, *tile)

    pairs, kinds, bits = helpers.quick_jit(run, allowed)
    np.testing.assert_array_equal(*kinds)
    assert (bits is None) == (block == (32, 64))
    if bits is not None:
        keys = np.arange(SHAPE[3])
        words = np.asarray(bits.query_words)[:, :, keys // int(bits.span), :, : SHAPE[2]]
        np.testing.assert_array_equal((words & bits.key_bits.T[keys, :, None]).any(3).swapaxes(2, 3), pairs)


@pytest.mark.parametrize(("tiles_at_hand", "spans"), [(None, 2), (16, 2), (12, 3), (34, 16)])
def test_small_blocks_share_their_words_between_tiles(tiles_at_hand, spans):
    pattern = Pattern(4096, 4096, blocks=Blocks(jax.ShapeDtypeStruct((1, 1, 64, 64), bool), (64, 64)))
    words = jax.eval_shape(lambda x: block_tiles.block_bits(x, 128, 128, tiles_at_hand).query_words, pattern)
    assert words.shape == (1, 1, spans, 1, 4096)
