"""Small calls that between them reach every branch of the GPU kernels."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from splash_attn.backends import padding
from splash_attn.backends.gpu import sm80, sm90
from splash_attn.core.backend import Problem, Settings
from splash_attn.core.block_sizes import BlockSizes
from splash_attn.masks.lowering import to_pattern
from splash_attn.masks.pattern import Band, Blocks, KeyIntervals, Lengths, Pattern, SegmentIds
from tests import helpers

OPEN, CAUSAL = Band(), Band(high=0)


class Form(NamedTuple):
    """The kernels of a chip, with one of their two backward passes. Any later card can run an earlier's."""

    chip: str
    fused: bool

    def __str__(self):
        return f"{self.chip}-{'fused' if self.fused else 'split'}"


def kernels_of(chip):
    return sm90 if chip == "h100" else sm80


HOPPER = SPLIT, FUSED = Form("h100", False), Form("h100", True)
AMPERE = AMPERE_SPLIT, AMPERE_FUSED = Form("l4", False), Form("a100", True)
every_form = pytest.mark.parametrize("form", HOPPER + AMPERE, ids=str)


@dataclasses.dataclass
class Case:
    pattern: Callable[[], Pattern]
    shape: dict = dataclasses.field(default_factory=dict)
    sizes: BlockSizes | None = None
    """For Hopper."""
    soft_cap: float | None = None
    scale: float | None = None
    tilt: float = 0
    """How much the products of every other query grow from one key to the next. The rest fall as much."""

    def inputs(self):
        inputs = helpers.random_inputs(self.pattern(), **self.shape, scale=self.scale, soft_cap=self.soft_cap)
        if not self.tilt:
            return inputs
        q, k = np.array(inputs.q), np.array(inputs.k)
        q[..., 0], k[..., 0] = (-1) ** np.arange(q.shape[2]), self.tilt * np.arange(k.shape[2])
        return inputs._replace(q=jnp.asarray(q), k=jnp.asarray(k))

    def settings(self, inputs, form, interpret=False):
        problem, kernels = Problem.of(inputs), kernels_of(form.chip)
        if kernels is sm80 and (
            problem.dtype == "float32" or max(problem.head_dim, problem.head_dim_v) > 256
        ):
            pytest.skip("only Hopper's kernels take this")
        sizes = self.sizes if form in HOPPER else None
        if sizes is None:  # As a tuned entry, whose stages no kernel can take, this only picks the form.
            choice = BlockSizes(64, 64, pipeline_stages=99, use_fused_bwd_kernel=form.fused)
            return Settings(
                kernels.resolve_block_sizes(None, choice, problem, form.chip), form.chip, interpret
            )
        sizes = dataclasses.replace(sizes, use_fused_bwd_kernel=form.fused)
        return Settings(kernels.resolve_block_sizes(sizes, None, problem, form.chip), form.chip, interpret)

    def check(self, form, interpret=False):
        inputs = self.inputs()
        settings = self.settings(inputs, form, interpret)
        cotangents = helpers.random_cotangents(inputs, logsumexp=True)
        run = jax.jit(both_passes, static_argnums=2)
        outputs, gradients = run(*with_nan_padding(inputs, cotangents), settings)
        helpers.assert_passes_accurate(inputs, outputs, padding.blank_rows(inputs, cotangents), gradients)


def both_passes(inputs, cotangents, settings):
    kernels = kernels_of(settings.chip)
    outputs = kernels.forward(inputs, settings)
    return outputs, kernels.backward(inputs, outputs, cotangents, settings)


def with_nan_padding(inputs, cotangents):
    def poison(array, lengths):
        if lengths is None:
            return array
        is_padding = np.arange(array.shape[2]) >= np.asarray(lengths)[..., None]
        poisoned = np.where(np.expand_dims(is_padding, tuple(range(3, array.ndim))), np.nan, array)
        return poisoned.astype(array.dtype)

    q, kv = inputs.pattern.lengths or Lengths()
    inputs = inputs._replace(q=poison(inputs.q, q), k=poison(inputs.k, kv), v=poison(inputs.v, kv))
    return inputs, jax.tree.map(lambda array: poison(array, q), cotangents)


def band(q_len, kv_len=None, band=OPEN):
    return lambda: Pattern(q_len, kv_len or q_len, band)


def documents(length, batch=2):
    """Unsorted ids that differ by batch row, with some queries whose id no key has."""
    rng = np.random.default_rng(length)
    ids = np.stack([rng.permutation(9)[np.sort(rng.integers(0, 3 + row, length))] for row in range(batch)])
    ids = jnp.asarray(ids[:, None], jnp.int32)
    return Pattern(length, length, CAUSAL, segments=SegmentIds(ids.at[..., 5:70].set(-7), ids))


def padded(pattern, q=None, kv=None):
    lengths = Lengths(*(x and jnp.array(x, jnp.int32)[:, None] for x in (q, kv)))
    return lambda: dataclasses.replace(pattern(), lengths=lengths)


def intervals(q_len, kv_len):
    stop = jnp.broadcast_to(jnp.array([kv_len // 3, 0], jnp.int32)[:, None, None], (2, 1, q_len))
    return Pattern(q_len, kv_len, intervals=KeyIntervals(jnp.full_like(stop, 3), stop))


def scattered(heads, q_len, kv_len):
    """Empty, partial and full blocks in no order."""
    rng = np.random.default_rng(heads)
    density = rng.choice([0, 0.5, 1], (heads, -(-q_len // 128), -(-kv_len // 128)))
    return rng.random((heads, q_len, kv_len)) < np.kron(density, np.ones((128, 128)))[:, :q_len, :kv_len]


def sizes(forward, dkv, dq, **others):
    return BlockSizes(*forward, None, *dkv, None, *dq, **others)


GROUPED = {"q_heads": 4, "kv_heads": 2}
CASES = {
    "full": Case(band(256), {"head_dim": 128}),
    "causal-ragged": Case(band(197, band=CAUSAL), {**GROUPED, "sinks": True}),
    "one-token": Case(band(1)),
    "no-keys-at-first": Case(band(384, 300, Band(high=-200)), {"dtype": jnp.float16}),
    "window-packed-heads": Case(band(520, band=Band(-127, 0)), {"q_heads": 8, "kv_heads": 2}),
    "four-warpgroups": Case(
        band(520, band=Band(-100, 30)),
        {"q_heads": 4, "kv_heads": 1, "sinks": True},
        sizes((64, 64), (64, 64), (64, 64), heads_per_step=4, heads_per_step_bwd=2, pipeline_stages=3),
    ),
    "three-warpgroups": Case(
        band(700, band=CAUSAL), {"head_dim": 40}, sizes((192, 128), (128, 128), (192, 64))
    ),
    "three-wide-warpgroups": Case(
        band(400, band=CAUSAL), {"head_dim": 16, "head_dim_v": 208}, sizes((192, 32), (16, 192), (192, 16))
    ),
    "four-wide-warpgroups": Case(
        band(400), {"head_dim": 136, "head_dim_v": 8}, sizes((256, 16), (16, 256), (256, 16))
    ),
    "rising-max": Case(band(70, 330), {"q_heads": 1}, sizes((128, 64), (64, 128), (128, 64)), tilt=2),
    "rising-float16-max": Case(band(600, band=CAUSAL), {"dtype": jnp.float16}, tilt=0.5),
    "band-corners": Case(band(330, band=Band(-70, 9)), {"q_heads": 1}, sizes((192, 32), (32, 128), (64, 64))),
    "documents": Case(lambda: documents(333), {**GROUPED, "batch": 2, "head_dim": 96}),
    "narrow-grouped-documents": Case(lambda: documents(333), {"batch": 2, "q_heads": 4, "kv_heads": 1}),
    "wide-documents": Case(lambda: documents(333), {"batch": 2, "head_dim": 160}),
    "intervals": Case(lambda: intervals(130, 500), {"batch": 2, "head_dim": 72, "sinks": True}),
    "mask-for-each-head": Case(lambda: to_pattern(scattered(4, 300, 390)), GROUPED),
    "traced-mask": Case(lambda: Pattern(300, 392, dense=jnp.asarray(scattered(1, 300, 392))[None])),
    "traced-mask-half-words": Case(
        padded(lambda: Pattern(300, 390, CAUSAL, dense=jnp.asarray(scattered(2, 300, 390))[None]), kv=[290]),
        sizes=sizes((128, 80), (48, 128), (64, 112)),
    ),
    "one-tile-of-blocks": Case(
        lambda: Pattern(95, 83, blocks=Blocks(jnp.ones((1, 2, 1, 1), bool), (128, 128)))
    ),
    "one-tile-of-array": Case(lambda: Pattern(50, 50, dense=jnp.ones((1, 2, 50, 50), bool))),
    "output-in-pieces": Case(
        band(330, band=CAUSAL), {**GROUPED, "head_dim": 72}, sizes((128, 64), (64, 128), (192, 48))
    ),
    "latent": Case(band(330, band=CAUSAL), {"head_dim": 192, "head_dim_v": 128}),
    "wide-values": Case(band(200), {"head_dim": 64, "head_dim_v": 256}),
    "wide-capped": Case(band(330, band=Band(-200, 0)), {**GROUPED, "head_dim": 256}, soft_cap=2.0),
    "capped": Case(band(260, band=CAUSAL), {"head_dim": 128, "dtype": jnp.float16}, soft_cap=30.0),
    "negative-scale": Case(band(130, band=CAUSAL), scale=-0.1),
    "decode": Case(band(3, 1100, Band(high=1097)), {**GROUPED, "sinks": True}),
    "split-keys": Case(lambda: intervals(70, 2100), {"batch": 2, "q_heads": 1}),
    "padded": Case(
        padded(band(300, 333), q=[300, 0, 65, 128], kv=[129, 333, 0, 256]),
        {**GROUPED, "batch": 4, "head_dim": 88, "sinks": True},
    ),
    "lengths-out-of-range": Case(
        padded(band(200, band=CAUSAL), q=[2**31 - 1, 90, -(2**31)], kv=[2**31 - 1, -(2**31), 201]),
        {"batch": 3},
    ),
    "padded-causal": Case(padded(band(400, band=CAUSAL), kv=[1, 391]), {"batch": 2, "head_dim": 256}),
    "padded-documents": Case(padded(lambda: documents(333), q=[100, 301], kv=[100, 301]), {"batch": 2}),
    "padded-decode": Case(padded(band(1, 2100), kv=[2099, 7, 0]), {"batch": 3, "q_heads": 7, "kv_heads": 1}),
    "few-keys": Case(band(1000, 77), {"head_dim": 24, "head_dim_v": 136}),
    "odd-head-dim": Case(band(150, band=CAUSAL), {"head_dim": 37, "head_dim_v": 3}),
    "odd-group": Case(band(300, band=CAUSAL), {"q_heads": 7, "kv_heads": 1}),
    "narrow-tiles": Case(band(333, band=Band(-150, 20)), GROUPED, sizes((128, 176), (48, 128), (64, 80))),
    "widest": Case(band(200, band=CAUSAL), {**GROUPED, "head_dim": 512, "sinks": True}),
    "uneven-wide": Case(padded(band(150), q=[99], kv=[131]), {"head_dim": 320, "head_dim_v": 264}),
    "wide-keys": Case(band(130), {"head_dim": 384, "head_dim_v": 64}, soft_cap=5.0),
    "float32": Case(band(330, band=CAUSAL), {**GROUPED, "dtype": jnp.float32, "sinks": True}),
    "float32-capped": Case(
        padded(band(200, 260), q=[150], kv=[201]), {"dtype": jnp.float32, "head_dim": 128}, soft_cap=3.0
    ),
    "float32-decode": Case(band(2, 1100), {**GROUPED, "dtype": jnp.float32, "head_dim": 40}),
}
LARGE_CASES = {
    "many-items": Case(band(2048, band=CAUSAL), {"batch": 2, "q_heads": 12, "kv_heads": 3, "head_dim": 128}),
    "many-documents": Case(lambda: documents(1999, 3), {"batch": 3, "q_heads": 8, "kv_heads": 4}),
    "many-wide-intervals": Case(lambda: intervals(700, 2100), {"batch": 2, "q_heads": 20, "head_dim": 128}),
    "many-wide-items": Case(band(1100, band=Band(-500, 0)), {"q_heads": 16, "head_dim": 256}, soft_cap=50.0),
    "many-latent-items": Case(band(1100, band=CAUSAL), {"q_heads": 20, "head_dim": 192, "head_dim_v": 128}),
    "many-padded-latent-items": Case(
        padded(band(700), q=[700, 0, 65, 333, 700], kv=[129, 700, 0, 640, 700]),
        {"batch": 5, "q_heads": 8, "kv_heads": 4, "head_dim": 160, "head_dim_v": 128, "dtype": jnp.float16},
    ),
    "many-wide-keys": Case(band(900, band=Band(-300, 0)), {"q_heads": 20, "head_dim": 256, "head_dim_v": 64}),
    "many-wide-masked": Case(
        lambda: Pattern(700, 900, dense=jnp.asarray(scattered(1, 700, 900))[None]),
        {"q_heads": 20, "head_dim": 128},
        scale=1.0,
    ),
    "many-padded": Case(
        padded(band(600), q=list(range(20, 600, 50)), kv=list(range(599, 0, -50))),
        {"batch": 12, "q_heads": 8},
    ),
    "prepostprocess": Case(
        band(2100, band=CAUSAL), {"batch": 3, "q_heads": 10, "kv_heads": 2, "head_dim": 72}
    ),
    "padded-prepostprocess": Case(
        padded(band(700), q=list(range(0, 720, 45)), kv=list(range(720, 0, -45))),
        {"batch": 16, "q_heads": 6, "head_dim": 64, "head_dim_v": 136, "dtype": jnp.float16},
    ),
    "prepostprocess-with-no-steps": Case(
        padded(band(1024), kv=[0, 1024, 0, 0, 700, 0, 0, 0]), {"batch": 8, "q_heads": 4, "head_dim": 128}
    ),
    "many-widest-items": Case(band(1100, band=CAUSAL), {"q_heads": 10, "kv_heads": 5, "head_dim": 512}),
    "many-float32-items": Case(band(4000), {"q_heads": 6, "dtype": jnp.float32}),
}
"""More items than multiprocessors, so that blocks compete for them."""
