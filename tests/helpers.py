"""The accuracy bar: against float64, at most twice the error of plain attention in the same dtype."""

import jax
import jax.numpy as jnp
import numpy as np

from splash_attn.backends import reference
from splash_attn.core.backend import Cotangents, Inputs, Outputs
from splash_attn.masks.pattern import Pattern
from splash_attn.scoring.scoring import Scoring

# Where plain attention happens to be exact (one key, say), a float32 sum in another order is not.
FLOAT32_NOISE = 16 * float(np.finfo(np.float32).eps)


def normal(seed, shape, dtype=jnp.float32):
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype))


def random_inputs(
    pattern: Pattern,
    *,
    batch=1,
    q_heads=2,
    kv_heads=None,
    head_dim=64,
    head_dim_v=None,
    dtype=jnp.bfloat16,
    sinks=False,
    seed=0,
    scale=None,
    **scoring,
) -> Inputs:
    keys = (batch, kv_heads or q_heads, pattern.kv_len)
    return Inputs(
        normal([seed, 0], (batch, q_heads, pattern.q_len, head_dim), dtype),
        normal([seed, 1], (*keys, head_dim), dtype),
        normal([seed, 2], (*keys, head_dim_v or head_dim), dtype),
        pattern,
        Scoring(
            head_dim**-0.5 if scale is None else scale,
            sinks=normal([seed, 3], (1, q_heads)) if sinks else None,
            **scoring,
        ),
    )


def quick_jit(function, *args):
    """`jax.jit(function)(*args)`. On a CPU, optimising a small program takes longer than running it."""
    is_small = jax.default_backend() == "cpu" and all(np.size(x) <= 2**17 for x in jax.tree.leaves(args))
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0} if is_small else None)(
        *args
    )


def assert_meets_bar(actual, plain, exact, name="result"):
    """The bar on one array. Infinities must match exactly."""
    assert actual.shape == exact.shape, f"{name}: shape {actual.shape}, expected {exact.shape}"
    assert actual.dtype == plain.dtype, f"{name}: dtype {actual.dtype}, expected {plain.dtype}"
    actual, plain, exact = (np.asarray(x).astype(np.float64) for x in (actual, plain, exact))
    finite = np.isfinite(exact)
    assert not np.isnan(exact).any() and np.isfinite(plain[finite]).all(), f"{name}: the reference failed"
    np.testing.assert_array_equal(actual[~finite], exact[~finite], err_msg=name)
    error, plain_error = (np.abs(x[finite] - exact[finite]).max(initial=0) for x in (actual, plain))
    allowed = 2 * plain_error + FLOAT32_NOISE * np.abs(exact[finite]).max(initial=1)
    assert error <= allowed, f"{name}: error {error:.3g}, against plain attention's {plain_error:.3g}"


def assert_matches(function, plain_function, *args, gradients=True):
    """The bar on every output of `function(*args)`, and on its gradient for every argument.

    `plain_function` takes the same pytrees of floats, and is run in their dtypes and in float64.
    Returns what it checked, as `{"outputs": ..., "gradients": ...}`.
    """
    shapes = jax.eval_shape(plain_function, *args)
    cotangents = _random_like(shapes) if gradients else None
    actual = _evaluate(function, args, cotangents)
    _assert_trees_meet_bar(actual, *plain_and_exact(plain_function, args, cotangents))
    return actual


def random_cotangents(inputs: Inputs, *, logsumexp=False, seed=0) -> Cotangents:
    rows = inputs.q.shape[:3]
    out = normal([seed, 4], (*rows, inputs.v.shape[-1]), inputs.q.dtype)
    return Cotangents(out, normal([seed, 5], rows) if logsumexp else None)


def assert_passes_accurate(inputs: Inputs, outputs: Outputs, cotangents=None, gradients=None):
    """The bar on what a back end's `forward` returned, and on what its `backward` did, if given."""

    def public(outputs):
        return outputs.out, outputs.logsumexp, outputs.max_logit if inputs.scoring.returns_max_logit else None

    def plain(arrays):
        return public(reference.attention(inputs.with_differentiated(arrays)))

    def as_dispatch_leaves_it(gradient, primal):
        broadcast = tuple(axis for axis in range(2) if gradient.shape[axis] != primal.shape[axis])
        return gradient.sum(broadcast, keepdims=True).astype(primal.dtype)

    actual = {"outputs": public(outputs)}
    if cotangents is not None:
        terms = jax.tree.map(as_dispatch_leaves_it, gradients.terms, inputs.differentiated.terms)
        actual["gradients"] = (gradients._replace(terms=terms),)
        zeros = jax.tree.map(jnp.zeros_like, actual["outputs"])
        cotangents = (
            cotangents.out,
            zeros[1] if cotangents.logsumexp is None else cotangents.logsumexp,
            zeros[2],
        )
    _assert_trees_meet_bar(actual, *plain_and_exact(plain, (inputs.differentiated,), cotangents))


def _random_like(shapes):
    leaves, structure = jax.tree.flatten(shapes)
    return structure.unflatten(normal([99, i], x.shape, x.dtype) for i, x in enumerate(leaves))


def _evaluate(function, args, cotangents):
    def run(args, cotangents):
        if cotangents is None:
            return {"outputs": function(*args)}
        outputs, pull_back = jax.vjp(function, *args)
        return {"outputs": outputs, "gradients": pull_back(cotangents)}

    return jax.device_get(quick_jit(run, args, cotangents))


def plain_and_exact(function, args, cotangents):
    plain = _evaluate(function, args, cotangents)
    with jax.enable_x64(True):
        wide = jax.tree.map(lambda x: np.asarray(x).astype(np.float64), (args, cotangents))
        return plain, _evaluate(function, *wide)


def _assert_trees_meet_bar(actual, plain, exact):
    def check(path, *arrays):
        assert_meets_bar(*arrays, name=jax.tree_util.keystr(path))

    jax.tree.map_with_path(check, actual, plain, exact)
