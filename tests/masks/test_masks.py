"""The mask classes against JAX's, and their lowering against their own pairs."""

import copy
import pickle
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_mask as theirs

from splash_attn import splash_attention_mask as ours
from splash_attn.masks import tiles
from splash_attn.masks.lowering import to_pattern
from splash_attn.masks.pattern import Band, TileKind

SHAPE = (200, 300)


@st.composite
def recipes(draw, depth=2):
    """A function that builds the same mask from either module."""
    if depth and draw(st.booleans()):
        left, right = draw(recipes(depth - 1)), draw(recipes(depth - 1))
        name = draw(st.sampled_from(["__and__", "__or__"]))
        return lambda lib, shape: getattr(left(lib, shape), name)(right(lib, shape))
    offset, size = draw(st.integers(-150, 150)), draw(st.integers(1, 90))
    window = draw(st.tuples(*[st.none() | st.integers(-3, 40)] * 2))

    def reordered(lib, shape):
        mask = lib.LocalMask(shape, window, offset)
        mask.q_sequence = np.random.default_rng(size).permutation(mask.q_sequence)
        return mask

    makers = [
        lambda lib, shape: lib.LocalMask(shape, window, offset),
        lambda lib, shape: lib.CausalMask(shape, offset),
        lambda lib, shape: lib.ChunkedCausalMask(shape, size),
        lambda lib, shape: lib.FullMask(shape),
        lambda lib, shape: lib.NumpyMask(lib.make_random_mask(shape, size / 90, size)),
        lambda lib, shape: lib.NumpyMask(lib.make_causal_mask(shape, offset)),
        lambda lib, shape: lib.NumpyMask(lib.make_chunk_attention_mask(shape, size)),
        lambda lib, shape: lib.NumpyMask(lib.make_local_attention_mask(shape, window, offset=offset)),
        reordered,
    ]
    return draw(st.sampled_from(makers))


def pairs_of(pattern):
    """The first head's pairs, from whichever form the pattern took."""
    if pattern.needs_stored_tiles:
        return pattern.fixed[0][:, :]
    intervals = pattern.key_intervals() or pattern.band.key_intervals(
        np.arange(pattern.q_len), pattern.kv_len
    )
    start, stop = (bound.reshape(-1, pattern.q_len, 1)[0] for bound in intervals)
    return (start <= np.arange(pattern.kv_len)) & (np.arange(pattern.kv_len) < stop)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(recipes(), st.tuples(*[st.integers(1, 260)] * 2), st.tuples(*[st.sampled_from([16, 64, 96, 128])] * 2))
def test_masks_match_jax_and_lower_to_their_own_pairs(recipe, shape, blocks):
    mask, expected = recipe(ours, shape), recipe(theirs, shape)[:, :]
    part = (slice(shape[0] // 3, shape[0]), slice(shape[1] // 2, shape[1]))
    np.testing.assert_array_equal(mask[:, :], expected)
    np.testing.assert_array_equal(mask[part], expected[part])
    assert mask == recipe(ours, shape) and hash(mask) == hash(recipe(ours, shape))

    pattern = to_pattern(mask)
    np.testing.assert_array_equal(pairs_of(pattern), expected)
    np.testing.assert_array_equal(pairs_of(to_pattern(recipe(theirs, shape))), expected)
    for fixed in pattern.fixed:
        np.testing.assert_array_equal(fixed[part], expected[part])
    runs_a_row = (np.diff(expected.astype(int), prepend=0) == 1).sum(1)
    assert pattern.needs_stored_tiles == (runs_a_row.max() > 1)

    kinds, exact = tiles.tile_kinds(pattern, *blocks)[0, 0], tiles.dense_tile_kinds(expected, *blocks)
    assert np.all((kinds == exact) | (kinds == TileKind.PARTIAL))


@pytest.mark.parametrize(
    ("mask", "band"),
    [
        (ours.FullMask(SHAPE), Band()),
        (ours.CausalMask(SHAPE, 5), Band(high=5)),
        (theirs.MultiHeadMask([theirs.CausalMask(SHAPE)] * 3), Band(high=0)),
        (ours.CausalMask(SHAPE) & ours.LocalMask(SHAPE, (9, 9), 0), Band(-9, 0)),
        (ours.LocalMask(SHAPE, (9, 0), 0) | ours.LocalMask(SHAPE, (-1, 4), 0), Band(-9, 4)),
        (ours.LocalMask(SHAPE, (sys.maxsize, 0), 0), Band(high=0)),
        (ours.MultiHeadMask([ours.CausalMask(SHAPE), ours.LocalMask(SHAPE, (None, 0), 0)]), Band(high=0)),
        (np.stack([ours.make_causal_mask(SHAPE)] * 2), Band(high=0)),
        (ours.ComputableMask(SHAPE, lambda q, kv: abs(q - kv) < 4), Band(-3, 3)),
    ],
)
def test_whatever_is_a_band_becomes_one(mask, band):
    pattern = to_pattern(mask)
    assert pattern.is_band and pattern.band == band


def test_unions_of_built_in_masks_never_visit_pairs():
    shape = (2**19, 2**19)
    mask = ours.LocalMask(shape, (511, 0), 0) | ours.LocalMask(shape, (511, 0), -4096)
    kinds = tiles.tile_kinds(to_pattern(mask), 512, 512)[0, 0]
    assert np.flatnonzero(kinds[100]).tolist() == [91, 92, 99, 100]


def test_stored_masks_keep_their_empty_and_full_tiles():
    blocks = np.random.default_rng(0).random((4, 6)) < 0.5
    mask = ours.NumpyMask(np.kron(blocks, np.ones((128, 128), bool)))
    np.testing.assert_array_equal(mask._freeze().tile_kinds(128, 128), blocks * TileKind.FULL)


class Strided(ours.CausalMask):
    def __init__(self, shape, stride):
        super().__init__(shape)
        self.stride = stride

    def __getitem__(self, idx):
        return super().__getitem__(idx) & (np.arange(self.shape[1])[idx[1]] % self.stride == 0)


class Reversed(ours.CausalMask):
    def __init__(self, shape):
        super().__init__(shape)
        self.mask_function = lambda q, kv: q <= kv


class Inverted(ours.FullMask):
    def __getitem__(self, idx):
        return ~super().__getitem__(idx)


@pytest.mark.parametrize("mask", [Strided(SHAPE, 2), Reversed(SHAPE), Inverted(SHAPE)])
def test_overrides_are_honoured(mask):
    for built in (mask, mask & ours.FullMask(SHAPE)):
        np.testing.assert_array_equal(pairs_of(to_pattern(built)), mask[:, :])


def test_inherited_equality_cannot_confuse_two_masks():
    assert len(set(to_pattern(ours.MultiHeadMask([Strided(SHAPE, 2), Strided(SHAPE, 3)])).fixed)) == 2


def test_a_mask_follows_what_its_function_reads():
    documents = np.arange(64) // 16
    mask, causal = (
        ours.ComputableMask((64, 64), lambda q, kv: documents[q] == documents[kv]),
        ours.CausalMask((64, 64)),
    )
    for length in (16, 10, 7):
        documents[:], causal.offset = np.arange(64) // length, length % 3
        for built in (mask, mask & causal):
            np.testing.assert_array_equal(pairs_of(to_pattern(built)), built[:, :])


def test_heads_that_share_a_function_read_it_once():
    calls = []
    strided = ours.ComputableMask((64, 64), lambda q, kv: calls.append(1) or (q - kv) % 3 == 0)
    to_pattern(ours.MultiHeadMask([strided & ours.CausalMask((64, 64)) for _ in range(4)]))
    assert len(calls) == 1


class EqualByShape(ours.Mask):
    shape = SHAPE

    def __eq__(self, other):
        return self.shape == other.shape


@pytest.mark.parametrize(
    ("base", "arguments"),
    [
        (ours.FullMask, [SHAPE]),
        (ours.CausalMask, [SHAPE]),
        (ours.NumpyMask, [np.ones(SHAPE, bool)]),
        (ours.LogicalOr, [ours.FullMask(SHAPE)] * 2),
        (theirs.FullMask, [SHAPE]),
        (theirs.CausalMask, [SHAPE]),
        (EqualByShape, []),
    ],
)
def test_each_head_keeps_its_own_mask_whatever_equality_it_inherits(base, arguments):
    class Window(base):
        def __init__(self, side):
            super().__init__(*arguments)
            self.side = side

        def __getitem__(self, idx):
            return ours.LocalMask(SHAPE, (self.side, 0), 0)[idx]

    narrow, wide, full = Window(2), Window(20), ours.FullMask(SHAPE)
    for heads in ([narrow, wide], [full & narrow, full & wide]):
        lowered = [head[:, :] for head in to_pattern(ours.MultiHeadMask(heads)).fixed]
        np.testing.assert_array_equal(lowered, [narrow[:, :], wide[:, :]])
    if base.__module__.startswith("splash_attn"):  # As static arguments of `jit`, they need a trace each.
        assert ours.MultiHeadMask([narrow]) != ours.MultiHeadMask([wide])


def test_positions_may_be_timestamps():
    day, mask = 86_400_000, ours.LocalMask((64, 64), (30 * 86_400_000, 0), 0)
    mask.q_sequence = mask.kv_sequence = 1_700_000_000_000 + day * np.arange(64)
    assert to_pattern(mask).band == Band(-30, 0)
    assert to_pattern(ours.CausalMask(SHAPE, sys.maxsize)).band == Band()


def test_an_interval_may_end_between_keys():
    class Half(ours.IntervalMask):
        def interval(self, queries):
            return queries / 2, queries + 0.5

    np.testing.assert_array_equal(pairs_of(to_pattern(Half(SHAPE))), Half(SHAPE)[:, :])


class Prefix(ours.IntervalMask):
    def __init__(self, shape, prefix):
        super().__init__(shape)
        self.prefix = prefix

    def interval(self, queries):
        return 0, np.maximum(queries + 1, self.prefix)


def test_an_interval_mask_needs_only_its_intervals():
    expected = ours.make_causal_mask(SHAPE) | (np.arange(SHAPE[1]) < 16)
    np.testing.assert_array_equal(Prefix(SHAPE, 16)[:, :], expected)
    np.testing.assert_array_equal(pairs_of(to_pattern(Prefix(SHAPE, 16))), expected)
    assert Prefix(SHAPE, 16) == Prefix(SHAPE, 16) != Prefix(SHAPE, 17)
    assert Prefix((2**20, 2**20), 16)._freeze().key_intervals().stop[[0, -1]].tolist() == [16, 2**20]


@pytest.mark.parametrize("mask", [ours.CausalMask(SHAPE), ours._ComputableMask(SHAPE, np.greater_equal)])
def test_reordered_keys(mask):
    in_order, mask = mask, copy.copy(mask)
    to_pattern(mask)  # What is remembered of it must not outlive the change.
    mask.kv_sequence = np.random.default_rng(0).permutation(SHAPE[1])
    assert mask != in_order
    np.testing.assert_array_equal(pairs_of(to_pattern(mask)), in_order[:, :][:, mask.kv_sequence])
    mask.kv_sequence.sort()
    assert to_pattern(mask).band == Band(high=0)


@pytest.mark.parametrize("part", [np.s_[:], np.s_[3:], np.s_[:4], np.s_[2:9:1]])
def test_fill_slice_is_jaxs(part):
    assert ours._fill_slice(part, 9) == theirs._fill_slice(part, 9)


def test_a_copy_is_independent():
    mask = ours.CausalMask(SHAPE)
    assert pickle.loads(pickle.dumps(mask)) == mask
    shifted = copy.copy(mask)
    shifted.offset = 2
    assert shifted != mask and shifted[:1, :].sum() == 3 and to_pattern(shifted).band == Band(high=2)


def test_heads_slice_and_combine_as_in_jax():
    def build(lib):
        first = lib.MultiHeadMask([lib.CausalMask(SHAPE), lib.FullMask(SHAPE)])
        return first & lib.MultiHeadMask([lib.LocalMask(SHAPE, (3, 3), 0), lib.ChunkedCausalMask(SHAPE, 7)])

    for index in (np.s_[:, :, :], np.s_[1, 3:9, :], np.s_[1:, :5, 2:]):
        np.testing.assert_array_equal(build(ours)[index], build(theirs)[index])
    lowered = [head[:, :] for head in to_pattern(build(ours)).fixed]
    np.testing.assert_array_equal(lowered, build(theirs)[:, :, :])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ours.CausalMask(128), "shape must be"),
        (lambda: ours.CausalMask((0, 8)), "q_len"),
        (lambda: ours.CausalMask(SHAPE, 0.5), "offset"),
        (lambda: ours.LocalMask(SHAPE, 4, 0), "window_size"),
        (lambda: ours.ChunkedCausalMask(SHAPE, 0), "chunk_size"),
        (lambda: ours.NumpyMask(np.ones(SHAPE)), "float64"),
        (lambda: ours.MultiHeadMask([]), "one mask for each head"),
        (lambda: ours.MultiHeadMask([ours.FullMask(SHAPE), ours.FullMask((8, 8))]), r"\(8, 8\)"),
        (lambda: ours.FullMask(SHAPE) & ours.FullMask((8, 8)), r"\(8, 8\)"),
        (lambda: ours.FullMask(SHAPE) | np.ones(SHAPE, bool), "NumpyMask"),
        (lambda: ours.FullMask(SHAPE) and ours.FullMask(SHAPE), "with & and |"),
        (lambda: ours.FullMask(SHAPE)[0], "two slices"),
    ],
)
def test_mistakes_are_named(build, message):
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
        build()
