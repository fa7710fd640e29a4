"""One way to call either entry point on any back end, and plain attention to compare it with."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import splash_attn
from tests import helpers
from tests.plain import plain_attention


@dataclasses.dataclass(frozen=True)
class Route:
    """Arrays are `[batch, seq, heads, dim]` and q is already scaled, whichever the entry point."""

    backend: str
    entry: str = "dot_product"

    @property
    def options(self):
        return {"implementation": self.backend, "interpret": self.backend == "tpu"}

    def kernel(self, mask, **options):
        return splash_attn.make_splash_mha_single_device(mask, **self.options, **options)

    def __call__(self, q, k, v, mask=None, segment_ids=None, sinks=None, *, cap=None, **options):
        """Returns the output and the logsumexp."""
        if self.entry == "dot_product":
            options |= {"segment_ids": segment_ids, "sinks": sinks, "logits_soft_cap": cap, **self.options}
            return splash_attn.dot_product_attention(
                q, k, v, mask=mask, scale=1, return_residual=True, **options
            )
        mask = splash_attn.FullMask((q.shape[1], k.shape[1])) if mask is None else mask
        if len(mask.shape) == 2:
            mask = splash_attn.MultiHeadMask([mask]) if isinstance(mask, splash_attn.Mask) else mask[None]
        kernel = self.kernel(mask, save_residuals=True, attn_logits_soft_cap=cap, **options)
        batched = jax.vmap(kernel, in_axes=(1, 1, 1, 0, None))
        out, (logsumexp,) = batched(*(jnp.moveaxis(x, 2, 0) for x in (q, k, v)), segment_ids, sinks)
        return out.swapaxes(1, 2), logsumexp.swapaxes(1, 2)


def _routes(*routes, slow=()):
    def marks(route):
        return [pytest.mark.gpu] if route.backend == "gpu" else [pytest.mark.slow] * (route in slow)

    cases = [pytest.param(route, id=f"{route.backend}-{route.entry}", marks=marks(route)) for route in routes]
    return pytest.mark.parametrize("route", cases)


_DOT_PRODUCT = [Route(backend) for backend in ("xla", "tpu", "gpu")]
_SPLASH = [Route(backend, "splash") for backend in ("xla", "tpu", "gpu")]

on_each_route = _routes(*_DOT_PRODUCT, *_SPLASH)
# An entry point does not know its back end, and each computation compiles for seconds, so the two are paired.
_PAIRED = Route("xla"), Route("tpu", "splash"), Route("gpu"), Route("gpu", "splash")
computing_on_each_route = _routes(*_PAIRED)
on_each_backend = _routes(*_DOT_PRODUCT)
slowly_on_each_route = _routes(*_PAIRED, slow=_PAIRED)


def qkv(q_len, kv_len=None, *, batch=1, heads=2, kv_heads=None, dim=64, dim_v=None, dtype=jnp.bfloat16):
    keys = (batch, kv_len or q_len, kv_heads or heads)
    q = helpers.normal(0, (batch, q_len, heads, dim)) * dim**-0.5
    return (
        q.astype(dtype),
        helpers.normal(1, (*keys, dim), dtype),
        helpers.normal(2, (*keys, dim_v or dim), dtype),
    )


def plain(q, k, v, allowed=True, sinks=None, *, cap=None, bias=None):
    """As `Route.__call__`, under booleans that broadcast to `[batch, heads, q_len, kv_len]`."""
    return plain_attention(q, k, v, allowed, sinks, scale=1.0, cap=cap, bias=bias)[:2]


def assert_accurate(attend, arrays, allowed=True):
    """The accuracy bar on `attend(q, k, v)`'s output, logsumexp and gradients."""
    helpers.assert_matches(attend, lambda *arrays: plain(*arrays, allowed), *arrays)


def band(q_len, kv_len=None, *, low=-np.inf, high=np.inf):
    distance = np.arange(kv_len or q_len) - np.arange(q_len)[:, None]
    return (low <= distance) & (distance <= high)


def same_segment(q_ids, kv_ids):
    return np.asarray(q_ids)[:, None, :, None] == np.asarray(kv_ids)[:, None, None, :]


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from equations(inner)
