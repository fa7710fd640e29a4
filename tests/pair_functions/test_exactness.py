"""A function gives what JAX computes for it, pair by pair, however it is rewritten on the way to a kernel."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import splash_attn
from splash_attn.backends import reference
from splash_attn.masks import tiles
from splash_attn.masks.mask_mod import with_mask_mod
from splash_attn.masks.pattern import Pattern, TileKind
from splash_attn.pair_functions.evaluation import apply_to_tile
from splash_attn.pair_functions.program import Program
from splash_attn.pair_functions.terms import TermKind, on_pairs
from splash_attn.pair_functions.tracing import Coordinates
from splash_attn.scoring.score_mod import score_function
from tests import helpers
from tests.api.support import Route
from tests.pair_functions.random_functions import Writer, compiled
from tests.plain import over_pairs

pytestmark = pytest.mark.filterwarnings("ignore:.*stored for every pair")
SHAPE, TILE = (2, 2, 37, 45), (8, 12)
AS_WRITTEN = {
    "xla_allow_excess_precision": False,
    "xla_disable_hlo_passes": "algsimp,fusion",
    "xla_backend_optimization_level": 0,
}
"""Otherwise XLA itself skips casts, regroups constants and fuses products with sums."""


def coordinates(offset):
    return Coordinates(*SHAPE, offset if isinstance(offset, int) else jnp.reshape(offset, (-1, 1, 1)))


def check_mask(source, offset=0):
    """Returns the pattern."""
    mask_mod = functools.partial(compiled(source), None)

    def run():
        pattern = with_mask_mod(Pattern(*SHAPE[2:]), mask_mod, coordinates(offset))
        wanted = over_pairs(mask_mod, SHAPE, query_offset=offset)
        return pattern, reference.dense_mask(pattern), tiles.tile_kinds(pattern, *TILE), wanted

    pattern, found, kinds, wanted = jax.device_get(jax.jit(run, compiler_options=AS_WRITTEN)())
    np.testing.assert_array_equal(np.broadcast_to(found, SHAPE), wanted, err_msg=source)
    exact = tiles.dense_tile_kinds(wanted, *TILE)
    assert ((kinds == exact) | (kinds == TileKind.PARTIAL.value)).all(), source
    return pattern


def check_score(source, offset=0, dtype=np.float32, scores=None, rtol=1e-6):
    """Returns whether a kernel could run it, and the kinds of its terms."""
    score_mod, functions = compiled(source), []

    def run(scores):
        functions.append(found := score_function(None, score_mod, coordinates(offset), dtype))
        values = [on_pairs(term.kind, term.values, SHAPE[2]) for term in found.terms]
        wanted = over_pairs(score_mod, SHAPE, scores, query_offset=offset)
        return apply_to_tile(found, scores, values), wanted.astype(dtype)

    scores = np.random.default_rng(0).standard_normal(SHAPE) if scores is None else scores
    found, wanted = jax.jit(run, compiler_options=AS_WRITTEN)(scores.astype(dtype))
    np.testing.assert_allclose(found, wanted, rtol=rtol, atol=1e-36, err_msg=source)
    return isinstance(functions[0].program, Program), {term.kind for term in functions[0].terms}


def check_random(seed):
    x64, is_score = seed % 3 == 2, seed % 2 == 1
    writer = Writer(seed, x64, is_score)
    offset = writer.pick(0, 0, 5, -16, 2**24 - 9, np.array([-3, 2**29], np.int32))
    with jax.enable_x64(x64):
        if is_score:
            dtype = writer.pick(np.float32, np.float64) if x64 else np.float32
            check_score(writer.real(writer.pick(2, 3)), offset, dtype)
        else:
            check_mask(writer.boolean(writer.pick(1, 2, 3)), offset)


def test_random_functions():
    for seed in range(18):
        check_random(seed)


@pytest.mark.slow
@pytest.mark.parametrize("first", range(100, 300, 100))
def test_many_random_functions(first):
    for seed in range(first, first + 100):
        check_random(seed)


@pytest.mark.parametrize(
    "source",
    [
        "q - kv <= (jnp.array(1.0) / 0).astype(int)",
        "at('huge', 0) + kv <= at('huge', q)",
        "q + (2**31 - 20) >= kv + (2**31 - 30)",
        "abs(q + at('huge', b + 2 * h) - kv) <= 9",
        "(q * kv).astype('uint32') != jnp.uint32(2**32 - 1) - 5 * q.astype('uint32')",
        "lax.div(q * kv, q - kv) == -1",
        "(q - 4) * at('special', kv // 24 + 1) <= jnp.inf",
    ],
)
def test_masks_whose_integers_wrap_or_whose_floats_overflow(source):
    check_mask(source)


def test_an_infinite_constant_is_cast_as_when_the_function_is_called():
    mask_mod = functools.partial(compiled("q - kv <= jnp.array(jnp.inf).astype(int)"), None)
    assert mask_mod(0, 0, 9, 0)
    assert helpers.quick_jit(
        lambda: reference.dense_mask(with_mask_mod(Pattern(37, 45), mask_mod, coordinates(0)))
    ).all()


@pytest.mark.parametrize(
    ("source", "part"),
    [
        ("at('stamps', kv) <= at('stamps', q)", "function"),
        ("at('seconds', kv) < at('seconds', q)", "function"),
        ("at('ids', q).astype(int) << 32 | 7 == at('ids', kv).astype(int) << 32 | 7", "segments"),
        ("kv < at('stamps', b)", "intervals"),
        ("at('stamps', q) - at('stamps', kv) < 2**34", "dense"),
    ],
)
def test_64_bit_values_in_a_mask(source, part):
    with jax.enable_x64():
        pattern = check_mask(source)
    assert [x for x in ("function", "segments", "intervals", "dense") if getattr(pattern, x) is not None] == [
        part
    ]


@pytest.mark.parametrize(
    ("source", "in_kernels", "is_stored"),
    [
        ("s + at('normal', abs(q * 0.04 - kv * 0.04).astype(int))", True, True),
        ("s.astype('float8_e4m3fn').astype('float32')", False, False),
        ("(s.astype('bfloat16') * (q * kv)).astype('float32')", True, False),
        ("(s * 10.0 ** (kv % 15 - 9)).astype('float16')", True, False),
        ("s + 1 / jnp.where(q * kv > 50, 0.0, -0.0)", True, False),
    ],
)
def test_scores_that_round(source, in_kernels, is_stored):
    runs, kinds = check_score(source, rtol=0)
    assert (runs, TermKind.PAIR in kinds) == (in_kernels, is_stored)


@pytest.mark.parametrize(
    ("source", "in_kernels"),
    [
        ("s + at('seconds', h) / 1e7 * (kv - q)", True),
        ("s + at('seconds', q) - at('seconds', kv)", False),
        ("jnp.where(at('stamps', q) >= at('stamps', kv), s, -9.0)", True),
    ],
)
def test_64_bit_values_in_a_float32_score(source, in_kernels):
    with jax.enable_x64():
        assert check_score(source)[0] == in_kernels


@pytest.mark.parametrize(("name", "rtol"), [("expm1", 5e-7), ("erf", 5e-7), ("erfc", 6e-6)])
def test_series_are_as_exact_as_float32(name, rtol):
    """Far out, `erfc` is off by the rounding of x * x, which reaches 88: so by 88 times 6e-8."""
    sizes = np.append(np.geomspace(1e-20, 1e3, np.prod(SHAPE) // 2 - 2), [0, np.inf])
    assert check_score(f"lax.{name}(s)", scores=np.stack([sizes, -sizes]).reshape(SHAPE), rtol=rtol)[0]


ON_KERNELS = {
    "bfloat16 and back": "((s + 300.3).astype('bfloat16').astype('float32') - 300) / 2",
    "float16 and back": "((s + 3000.3).astype('float16').astype('float32') - 3000) / 2",
    "float16's range": "(s * 10.0 ** (kv % 15 - 9)).astype('float16') * 10.0 ** (9 - kv % 15)",
    "wrapping positions": "s + (q + (2**31 - 70) + kv).astype('float32') / 2**30",
    "any divisor": "s + lax.div(q - 70, kv % 3 - 1 + q // 200) / 32 + lax.rem(q, kv - 2 + q // 200) / 64",
    "negative zero": "s + 1 / jnp.where(q * kv > 900, 0.0, -0.0)",
    "NaN": "jnp.maximum(at('special', q), at('special', kv)) + s",
    "exact roots": "s + 2 * (jnp.sqrt((q // 12 - kv // 12) ** 2 + (q % 12 - kv % 12) ** 2) <= 5)",
    "exact ratios": "s + 2 * (q / (kv + 1) >= 3)",
    "tanh of no score": "s + 300 * (jnp.tanh(q / 999 + kv / 999 + 2) - 0.97) + jnp.tanh(q * kv / 9e4)",
    "gelu": "s * lax.erfc(-s * 0.5**0.5) / 2",
    "erf": "3 * lax.erf(s)",
    "elu": "jnp.where(s > 0, s, jnp.expm1(s))",
}


def check_kernels(backend, score="s", mask="q >= 0"):
    """Scores are exact, and one-hot values show each pair's weight."""
    shape, options = (2, 2, 150, 160), Route(backend).options
    q, k = (jnp.round(helpers.normal(n, (2, n, 2, 64))).astype(jnp.bfloat16) for n in shape[2:])
    v = jnp.broadcast_to(jnp.eye(160, dtype=jnp.bfloat16)[:, None], (2, 160, 2, 160))
    mask_mod, wild = functools.partial(compiled(mask), None), compiled(score)

    def score_mod(*arguments):
        logit = wild(*arguments).astype(jnp.float32)
        return jnp.where(logit == logit, jnp.clip(logit, -4, 4), 1)

    def plain():
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k, preferred_element_type=jnp.float32) / 8
        return jax.nn.softmax(over_pairs(score_mod, shape, scores), where=over_pairs(mask_mod, shape))

    attend = functools.partial(splash_attn.dot_product_attention, score_mod=score_mod, mask_mod=mask_mod)
    found = jax.jit(functools.partial(attend, **options), compiler_options=_WITH_CASTS)(q, k, v)
    wanted = jax.jit(plain, compiler_options=_WITH_CASTS)()
    np.testing.assert_allclose(
        np.float32(found).swapaxes(1, 2), wanted, rtol=0.02, err_msg=f"{score}; {mask}"
    )


_WITH_CASTS = {"xla_allow_excess_precision": False}
on_both_kernels = pytest.mark.parametrize(
    "backend", [pytest.param("tpu", marks=pytest.mark.slow), pytest.param("gpu", marks=pytest.mark.gpu)]
)


@on_both_kernels
@pytest.mark.parametrize("name", ON_KERNELS)
def test_each_operation_in_the_kernels(backend, name):
    check_kernels(backend, ON_KERNELS[name])


@on_both_kernels
@pytest.mark.parametrize("seed", range(8))
def test_random_functions_in_the_kernels(backend, seed):
    """With the first of each seed's functions that leaves the kernels something to do."""
    x64, where = seed % 4 == 3, Coordinates(2, 2, 150, 160)

    def is_a_program(source):
        program = jax.eval_shape(lambda: score_function(None, compiled(source), where, jnp.float32)).program
        return isinstance(program, Program) and len(program.steps_behind(program.result)) > 5

    def is_a_function(source):
        mask_mod = functools.partial(compiled(source), None)
        return jax.eval_shape(lambda: with_mask_mod(Pattern(150, 160), mask_mod, where)).function

    scores, masks = Writer(seed, x64, True), Writer(seed, x64, False)
    with jax.enable_x64(x64):
        score = next(filter(is_a_program, iter(lambda: scores.real(2), None)))
        check_kernels(backend, score, next(filter(is_a_function, iter(lambda: masks.boolean(2), None))))
