"""What the ring benchmark shows, and the training example."""

import json

import pytest

from benchmarks import ring


def test_balanced_shards_have_the_same_live_tiles():
    balanced, in_order = (ring.live_tiles(4, flag, tokens=1 << 15) for flag in (True, False))
    assert sum(balanced) == sum(in_order) == 32 * 33 // 2
    assert min(balanced) > 0.95 * max(balanced) and min(in_order) < 0.2 * max(in_order)


@pytest.mark.libtpu
def test_a_million_causal_tokens_compile_for_sixteen_v5p_chips():
    traced = ring.trace_step(16, strategy="ring", balanced=True)
    compiled = traced.lower().compile()
    shard = ring.TOKENS // 16 * ring.HEAD_DIM * 2
    assert ring.hbm_bytes(compiled) < 24 * ring.Q_HEADS * shard
    # Keys and values make 15 hops in each pass, and their float32 gradients 16.
    assert ring.bytes_sent(traced.jaxpr, 16) == (2 * 15 + 2 * 16) * 2 * ring.KV_HEADS * shard
    overlapped, transfers = ring.overlapped_transfers(compiled.as_text())
    assert overlapped == transfers - 1 > 0  # The gradients' last hop has no kernel left to hide behind.


@pytest.mark.slow
@pytest.mark.parametrize("mesh", ["data=2,model=2", "data=2,seq=2,model=2"])
def test_the_example_trains_on_a_mesh_as_jax_attention_does(mesh, tmp_path):
    train = pytest.importorskip("examples.train")
    sizes = ["--steps", "10", "--seq", "32", "--layers", "1", "--head-dim", "16", "--learning-rate", "0.01"]
    assert train.main([*sizes, "--mesh", mesh, "--compare", "--out", str(tmp_path / "curves.json")]) == 0
    losses = json.loads((tmp_path / "curves.json").read_text())["losses"]["splash_attn"]
    assert losses[-1] < 0.8 * losses[0]
