"""What each way of writing a score function becomes, and that its value and slopes survive the rewriting."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from splash_attn.pair_functions.evaluation import apply_to_tile
from splash_attn.pair_functions.program import GeneralProgram
from splash_attn.pair_functions.terms import on_pairs
from splash_attn.pair_functions.tracing import Coordinates
from splash_attn.scoring.score_mod import score_function
from tests import helpers
from tests.plain import over_pairs

pytestmark = pytest.mark.filterwarnings("ignore:.*stored for every pair")
SHAPE = (2, 3, 5, 7)


def place(w, token):
    return w[0, :, :2][token % 4]


CASES = {
    "identity": (lambda w, s, b, h, q, kv: s, ""),
    "constant": (lambda w, s, b, h, q, kv: 0.5, ""),
    "alibi": (lambda w, s, b, h, q, kv: s + 2 ** (-8 * (h + 1) / 3) * (kv - q), "scalar key query"),
    "lookup by distance": (lambda w, s, b, h, q, kv: s + w[0, h, jnp.clip(kv - q, -3, 3) + 3], "distance"),
    "distance from two tests": (
        lambda w, s, b, h, q, kv: s + w[b, 0, jnp.where(q > kv, q - kv, kv - q)],
        "distance",
    ),
    "float distance": (lambda w, s, b, h, q, kv: s - jnp.log1p(jnp.abs(q * 0.5 - kv * 0.5)), "distance"),
    "power of distance": (lambda w, s, b, h, q, kv: s - (jnp.abs(q - kv) + 1.0) ** w[0, h, 0], "distance"),
    "ratio": (lambda w, s, b, h, q, kv: s + jnp.log(jnp.exp(w[b, h, q]) / jnp.exp(w[b, h, kv])), "query key"),
    "coordinates": (
        lambda w, s, b, h, q, kv: s - ((place(w, q) - place(w, kv)) ** 2).sum(),
        "query key query key",
    ),
    "bias": (lambda w, s, b, h, q, kv: s + (2 * w[h, q, kv] - w[h, kv, q]), "pair"),
    "bias and a factor by row": (lambda w, s, b, h, q, kv: s + w[0, q, kv] * w[b, 0, 0], "pair scalar"),
    "activations": (
        lambda w, s, b, h, q, kv: jax.nn.gelu(s) + jax.nn.relu(s) ** 2 + jax.nn.silu(s) * jnp.exp2(s),
        "",
    ),
    "clipped": (
        lambda w, s, b, h, q, kv: jnp.clip(s, -1, w[0, h, 0] ** 2) * jnp.sign(s) / (2 + s**-2),
        "scalar",
    ),
    "integer arithmetic": (lambda w, s, b, h, q, kv: s * ((q - 2 * kv) // (h + 2) % 3 + (q ^ kv)), None),
    "narrow ids": (
        lambda w, s, b, h, q, kv: s * (q.astype(jnp.uint8) // 2 == kv.astype(jnp.uint8) // 2),
        "query key",
    ),
    "wrapping ids": (lambda w, s, b, h, q, kv: s + (q.astype(jnp.uint8) - kv.astype(jnp.uint8)), "pair"),
    "sine of the score": (lambda w, s, b, h, q, kv: jnp.sin(s * w[b, h, kv]), GeneralProgram),
    "branch": (
        lambda w, s, b, h, q, kv: jax.lax.cond(h > 0, lambda: s * w[h, q, kv], lambda: -s),
        GeneralProgram,
    ),
}


@pytest.mark.parametrize("x64", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", CASES)
def test_terms_value_and_gradients(name, x64):
    function, expected = CASES[name]

    def ours(scores, w):
        found = score_function(None, lambda *x: function(w, *x), Coordinates(*SHAPE), jnp.float32)
        assert isinstance(found.program, GeneralProgram) == (expected is GeneralProgram)
        if isinstance(expected, str):
            assert sorted(term.kind for term in found.terms) == sorted(expected.split())
        return apply_to_tile(
            found, scores, [on_pairs(term.kind, term.values, SHAPE[2]) for term in found.terms]
        )

    def plain(scores, w):
        return over_pairs(lambda *x: jnp.float32(function(w, *x)), SHAPE, scores)

    def both(*arrays):
        return [
            jax.value_and_grad(lambda *x, f=f: jnp.cos(f(*x)).sum(), (0, 1))(*arrays) for f in (ours, plain)
        ]

    with jax.enable_x64(x64):
        found, wanted = helpers.quick_jit(both, helpers.normal(0, SHAPE), helpers.normal(1, (3, 7, 7)))
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, rtol=2e-4, atol=2e-4), found, wanted)
