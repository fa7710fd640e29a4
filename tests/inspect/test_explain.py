"""`explain` sees each call as one chip runs it, through every transformation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import splash_attn
from splash_attn import BlockSizes, dot_product_attention, explain
from splash_attn.inspect import known_mask

X = jax.ShapeDtypeStruct((4, 512, 4, 64), jnp.bfloat16)
IDS = np.tile(np.arange(512, dtype=np.int32) // 128, (4, 1))
AUTO = (jax.sharding.AxisType.Auto,) * 2


def attend(x, **options):
    return dot_product_attention(x, x, x, **{"is_causal": True} | options)


def gradient(function):
    return jax.grad(lambda x, *rest: function(x, *rest).astype(jnp.float32).sum())


def model(x, ids):
    @jax.checkpoint
    def block(x, _):
        local = attend(attend(x, local_window_size=(63, 0)), local_window_size=(63, 0))
        return attend(local, segment_ids=ids, block_sizes=BlockSizes(256, 256)), None

    return jax.lax.scan(block, x, length=3)[0]


def test_each_distinct_call_has_a_row_with_its_count():
    local, packed = rows = explain(jax.jit(gradient(model)), X, IDS, chip="v6e")
    assert (local.mask, local.count, local.backward_passes, local.source) == ("window 64", 6, 6, "default")
    assert (packed.mask, packed.count, packed.source) == ("causal, segments", 3, "argument")
    assert (packed.backend, packed.chip, packed.block_sizes.block_q) == ("tpu", "v6e", 256)
    assert local.forward_passes == 12 and packed.live_share == pytest.approx(64.5 / 512)
    assert "q[4,512,4,64]" in str(rows) and repr(local.block_sizes) in str(rows) and "12.6%" in str(rows)


def test_the_sizes_are_those_that_the_kernels_get():
    (row,) = explain(lambda x: attend(x, interpret=True), X)
    given = functools.partial(attend, interpret=True, block_sizes=row.block_sizes)

    def kernel(function):
        (call,) = (eqn.params["call"] for eqn in jax.make_jaxpr(function)(X).eqns if "call" in eqn.params)
        return str(call)

    assert kernel(given) == kernel(functools.partial(attend, interpret=True))


@pytest.mark.filterwarnings("ignore:.*meant for a TPU")
@pytest.mark.skipif(jax.__version_info__ < (0, 11, 1), reason="the Hopper kernels need JAX 0.11.1")
def test_a_mask_without_values_gives_a_bound_and_says_so():
    _, row = rows = explain(model, X, jax.ShapeDtypeStruct(IDS.shape, IDS.dtype), chip="h100")
    assert row.backend == "gpu" and row.live_share == pytest.approx(0.5, abs=0.01) and "<=50" in str(rows)
    assert "before the traced masks" in row.draw()


def test_it_draws_the_live_tiles_of_a_mask_that_the_program_computes():
    def program(x, tokens, name):
        ids = jnp.cumsum(tokens == 0, axis=1)
        return attend(x, segment_ids=ids, block_sizes=BlockSizes(128, 128)), name

    (row,) = explain(program, X, np.tile(np.arange(512) % 384, (4, 1)), name="static", chip="v5e")
    assert row.draw().splitlines()[:4] == ["+...", "#+..", "##+.", "...+"]
    assert row.draw(width=2).splitlines()[:2] == ["+.", "++"]


def test_vmap_folds_into_the_batch_at_both_entry_points():
    kernel = splash_attn.make_splash_mha_single_device(
        splash_attn.MultiHeadMask([splash_attn.CausalMask((512, 512))] * 4)
    )

    def program(x):
        heads_first = x.swapaxes(1, 2)
        return jax.vmap(kernel)(heads_first, heads_first, heads_first), jax.vmap(attend)(jnp.stack([x, x]))

    assert [(row.batch, row.mask) for row in explain(program, X, chip="v6e")] == [
        (4, "causal"),
        (8, "causal"),
    ]


@pytest.mark.skipif(jax.__version_info__ < (0, 11, 1), reason="the Hopper kernels need JAX 0.11.1")
def test_a_fallback_gives_its_reason():
    (row,) = rows = explain(
        lambda x: attend(x), jax.ShapeDtypeStruct((1, 128, 1, 1024), jnp.bfloat16), chip="h100"
    )
    assert row.backend == "xla" and "1024" in row.fallback_reason and row.fallback_reason in str(rows)
    assert explain(attend, X)[0].backend == "xla" and str(explain(jnp.sin, X)) == "No attention call."
    with pytest.raises(ValueError, match="chip 'v9' is unknown"):
        explain(attend, X, chip="v9")


@pytest.mark.parametrize("way", ["shard_map", "explicit", "automatic", "in_shardings"])
def test_shapes_are_one_chips(way):
    mesh = jax.make_mesh((2, 2), ("data", "model"), None if way == "explicit" else AUTO)
    specs = jax.P("data", None, "model"), jax.P("data")
    shardings = tuple(jax.NamedSharding(mesh, spec) for spec in specs)
    x, ids = X.update(sharding=shardings[0]), jax.device_put(IDS, shardings[1])

    def function(x, ids):
        return attend(x, segment_ids=ids)

    if way == "shard_map":
        function = jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=specs[0])
    step = gradient(function)
    if way == "in_shardings":
        step, x, ids = jax.jit(step, in_shardings=shardings), X, IDS
    with jax.set_mesh(mesh if way == "explicit" else None):
        (row,) = explain(step, x, ids, chip="v6e")
    assert (row.batch, row.q_heads, row.count, row.backward_passes) == (2, 2, 1, 1)
    assert row.sharding == ("data=2 model=2" if way in ("shard_map", "explicit") else "batch/2 heads/2")
    assert row.live_share == pytest.approx(64.5 / 512)


@pytest.mark.parametrize("differentiated", [False, True])
def test_a_ring_shows_its_diagonal_and_its_full_blocks(differentiated):
    mesh = jax.make_mesh((4,), ("seq",), AUTO[:1])

    def ring(x):
        return splash_attn.context_parallel_attention(x, x, x, axis_name="seq", is_causal=True)

    with jax.set_mesh(mesh):
        rows = explain(gradient(ring) if differentiated else ring, X, chip="v6e")
    assert [(row.mask, row.q_len, row.count) for row in rows] == [("causal", 128, 1), ("full", 128, 3)]


def test_a_step_with_its_own_compiler_options():
    options = {"xla_backend_optimization_level": 0}
    step = jax.jit(lambda x, ids, gain: gain * attend(x, segment_ids=ids), compiler_options=options)
    (row,) = explain(step, X, IDS, 2.0, chip="v6e")
    assert row.live_share == pytest.approx(64.5 / 512)
    assert explain(functools.partial(step, gain=2.0), X, IDS, chip="v6e")[0] == row


@pytest.mark.parametrize("scanned", [False, True])
def test_layers_whose_traced_masks_differ_all_count(scanned):
    def layers(x, windows):
        def layer(x, window):
            return attend(x, local_window_size=(window, 0)), None

        if scanned:
            return jax.lax.scan(jax.checkpoint(layer), x, windows)[0]
        return functools.reduce(lambda x, window: layer(x, window)[0], windows, x)

    (row,) = rows = explain(gradient(layers), X, np.array([511, 0, 0, 0]), chip="v6e")
    assert row.count == 4 and row.live_share == pytest.approx((256.5 + 3) / 4 / 512)
    assert "0.195% live in 75% and 50.1% live in 25% of the calls" in str(rows)


def test_a_mask_that_every_layer_builds_is_worked_out_once_for_each_batch(monkeypatch):
    def layers(x, ids):
        for _ in range(6):
            x = attend(x, mask=ids[:, None, :, None] == ids[:, None, None, :])
        return x, None

    real, seen = known_mask.rough_share, []
    monkeypatch.setattr(known_mask, "rough_share", lambda pattern: seen.append(1) or real(pattern))
    with jax.numpy_rank_promotion("raise"):
        (row,) = explain(functools.partial(jax.lax.scan, layers), X, np.stack([IDS, IDS // 2, IDS]))
    assert (row.count, len(seen)) == (18, 2)


def by_scan(step, x, start, reverse=False):
    def body(carry, stride):
        x, position, lagging = carry
        return (step(x, lagging), position + stride, position + stride), None

    strides = jnp.array([0, 0, 0, 0, 64, 0, 256, 0])
    return jax.lax.scan(body, (x, start, start), strides, reverse=reverse)[0][:2]


def by_while(step, x, start):
    return jax.lax.while_loop(lambda c: c[1] < start + 256, lambda c: (step(*c), c[1] + 1), (x, start))


def after_a_loop(step, x, start):
    return step(*by_while(lambda x, _: x @ jnp.eye(64, dtype=x.dtype), x, start))


def nested(step, x, start):
    return by_scan(lambda x, at: jax.lax.fori_loop(0, 2, lambda _, x: step(x, at), x), x, start)


def in_a_branch(step, x, start):
    return by_scan(lambda x, at: jax.lax.cond(at > 0, step, lambda x, _: x, x, at), x, start)


STRIDED = [0, 0, 0, 0, 0, 64, 64, 320]


@pytest.mark.parametrize(
    ("loop", "positions"),
    [
        (by_scan, STRIDED),
        (functools.partial(by_scan, reverse=True), [0, 0, 256, 256, 320, 320, 320, 320]),
        (by_while, range(256)),
        (after_a_loop, [256]),
        (nested, 2 * STRIDED),
        (in_a_branch, [64, 64, 320]),
    ],
)
def test_a_mask_follows_what_a_loop_carries(loop, positions):
    def decode(x, cache, start):
        return loop(
            lambda x, at: dot_product_attention(x, cache, cache, is_causal=True, query_offset=at), x, start
        )

    (row,) = explain(decode, X.update(shape=(4, 1, 4, 64)), X, np.int32(0), chip="v6e")
    assert row.count == len(positions)
    assert row.live_share == pytest.approx((np.mean(positions) + 1) / 512, rel=0.1)


@pytest.mark.parametrize("goes_on", [lambda x, at: x.sum() > 0, lambda x, at: at == at])
def test_a_loop_of_unknown_length_leaves_what_it_carries_unknown(goes_on):
    def decode(x):
        return jax.lax.while_loop(
            lambda c: goes_on(*c), lambda c: (attend(c[0], query_offset=c[1]), c[1] + 1), (x, 0)
        )

    (row,) = rows = explain(decode, X, chip="v6e")
    assert row.count == 1 and "<=100%" in str(rows)


def test_one_layer_with_no_values_makes_the_share_a_bound():
    def layers(x, known, unknown):
        return attend(attend(x, segment_ids=known), segment_ids=unknown)

    assert "<=50" in str(explain(layers, X, IDS, jax.ShapeDtypeStruct(IDS.shape, IDS.dtype)))


def test_each_mask_mod_has_its_own_row():
    def layers(x):
        strided = attend(x, mask_mod=lambda b, h, q, kv: (q + kv) % 4 == 0)
        return attend(strided, mask_mod=lambda b, h, q, kv: (q // 256 == 0) | (kv % 2 == 0))

    assert [round(row.live_share, 2) for row in explain(layers, X, chip="v6e")] == [0.13, 0.31]


@pytest.mark.parametrize("types", [None, AUTO[:1]])
@pytest.mark.parametrize("lengths", [[256, 8, 8, 0], [0, 8, 256, 8]])
def test_the_mask_is_that_of_the_chip_with_the_most_work(types, lengths):
    def step(x, lengths):
        return attend(x, is_causal=False, key_value_seq_lengths=lengths)

    split = jax.NamedSharding(mesh := jax.make_mesh((4,), ("data",), types), jax.P("data"))
    with jax.set_mesh(mesh):
        (row,) = explain(step, X.update(sharding=split), jax.device_put(np.array(lengths), split), chip="v6e")
    assert (row.batch, row.live_share) == (1, 0.5)


@pytest.mark.parametrize("options", [None, {"xla_backend_optimization_level": 0}])
def test_it_leaves_a_sharded_step_as_it_was_and_is_not_misled_by_its_runs(options):
    mesh = jax.make_mesh((2,), ("data",), AUTO[:1])
    x = jax.device_put(jnp.ones((2, 8, 1, 8)), jax.NamedSharding(mesh, jax.P("data")))
    step = jax.jit(lambda x: attend(x), compiler_options=options)
    for _ in range(2):
        assert explain(step, x)[0].batch == 1
        np.testing.assert_allclose(step(x), 1, rtol=1e-6)


@pytest.mark.parametrize(
    ("mask_mod", "share"),
    [
        (lambda b, h, q, kv: (q - kv) % 8 == 0, 1 / 8),
        (lambda b, h, q, kv: ((q + kv) % 4 == h) & (kv <= q), 1 / 8),
        (lambda b, h, q, kv: (q - kv).astype(jnp.uint32) < 64, 1 / 64),
    ],
)
def test_the_live_share_counts_pairs_inside_partial_tiles(mask_mod, share):
    x = jax.ShapeDtypeStruct((1, 4096, 2, 64), jnp.bfloat16)
    (row,) = explain(lambda x: splash_attn.dot_product_attention(x, x, x, mask_mod=mask_mod), x, chip="v6e")
    assert row.live_share == pytest.approx(share, rel=0.02)
