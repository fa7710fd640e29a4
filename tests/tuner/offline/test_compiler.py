"""What the real compiler makes of attention: its copies, its listings and the default tables."""

import dataclasses
import importlib.util
import itertools
import json
import sys

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import topologies

import splash_attn
import tuner
from splash_attn import BlockSizes
from splash_attn.core.backend import TPU_CHIPS, Kernel
from tuner import Workload
from tuner.api import layouts, tables
from tuner.offline import compiler
from tuner.programs import copies, hlo
from tuner.programs.builders import AttentionPrograms
from tuner.programs.jobs import Job
from tuner.report import summary
from tuner.run.runners import OfflineRunner
from tuner.support.chips import TPUS
from tuner.workload import producers

SMALL = Workload(batch=2, seq=384, q_heads=2, kv_heads=1, head_dim=128)


@pytest.fixture(scope="module")
def runner():
    with OfflineRunner("v5e", jobs=1) as runner:
        yield runner


@pytest.fixture
def layer(tmp_path, monkeypatch):
    """A user's module, in a folder that workers can import from."""
    (tmp_path / "users_layer.py").write_text(
        "import splash_attn\n"
        "def attend(sizes, q, k, v):\n"
        "    mask = splash_attn.MultiHeadMask([splash_attn.CausalMask((256, 256))])\n"
        "    return splash_attn.make_splash_mha_single_device(mask, block_sizes=sizes)(q, k, v)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("users_layer").attend
    del sys.modules["users_layer"]


def activation_copies(chip, head_dim, producer, block_sizes=None):
    def attend(q, k, v):
        return splash_attn.dot_product_attention(q, k, v, is_causal=True, block_sizes=block_sizes)

    def step(arrays, rotation, d_out):
        out, pullback = jax.vjp(lambda arrays: producers.layer(producer, attend, arrays | rotation), arrays)
        return out, pullback(d_out)

    attention = Workload(batch=2, seq=640, q_heads=2, kv_heads=2, head_dim=head_dim).per_chip()
    arrays, out = producers.layer_shapes(attention)
    mesh = jax.sharding.Mesh(topologies.get_topology_desc(TPUS[chip].topology, "tpu").devices[:1], ("x",))
    args = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=jax.NamedSharding(mesh, jax.P())),
        (arrays, producers.rotation_shapes(attention), out),
    )
    module = hlo.parse(jax.jit(step).lower(*args).compile().as_text())
    assert sum(each.is_kernel for each in module.entry.values()) == 2
    found = [copy for copy in copies.find(module, {}) if not copy["fused"] and "640" in copy["to_layout"]]
    return [copy["tensor"] for copy in found if copy["tensor"] not in ("sin", "cos")]


@pytest.mark.libtpu
@pytest.mark.parametrize(
    ("chip", "head_dim", "producer"),
    [
        pytest.param(chip, *case, marks=[] if chip == "v5e" else pytest.mark.slow)
        for chip in TPU_CHIPS
        for case in itertools.product((64, 128), ("projection", "rope"))
    ],
)
def test_the_defaults_add_no_activation_sized_copy(chip, head_dim, producer):
    assert activation_copies(chip, head_dim, producer) == []


@pytest.mark.libtpu
def test_a_wrong_layout_shows_as_copies_of_its_tensors():
    assert {"q", "k"} <= set(
        activation_copies("v5e", 64, "rope", BlockSizes(128, 128, use_fused_bwd_kernel=True))
    )


@pytest.mark.libtpu
def test_a_producer_counts_towards_time_and_memory(runner):
    bare = AttentionPrograms(SMALL.per_chip(), "v5e", forward_only=True)
    alone, inside = (
        runner.run(Job(dataclasses.replace(bare, producer=producer), bare.library.defaults()))
        for producer in ("none", "qk_norm_rope")
    )
    assert inside.failure is None and inside.ms - inside.kernel_ms > alone.ms - alone.kernel_ms
    assert inside.hbm_bytes != alone.hbm_bytes


@pytest.mark.libtpu
def test_relayout_examines_a_users_function(layer):
    x = jax.ShapeDtypeStruct((1, 256, 128), jnp.bfloat16)
    costs = tuner.relayout(layer, x, x, x, chip="v5e", forward_only=True, jobs=1)
    assert len({cost.block_sizes for cost in costs}) == 8 and costs[0].ms == min(cost.ms for cost in costs)
    for cost in costs:
        record = json.loads(json.dumps(cost.to_dict()))
        flipped = [name for name in "qkv" if record[f"{name}_layout"] == "SEQ_MINOR"]
        assert (
            record["copy_bytes"] == (len(flipped) + ("v" in flipped)) * 256 * 128 * 2
        )  # The output follows v.
        assert 0 < record["kernel_ms"] <= record["ms"]
    assert "bf16[1,256,128] -> bf16[1,128,256]" in summary.of_layouts(costs)


def test_a_function_that_cannot_be_sent_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "cloudpickle", None)
    with pytest.raises(tuner.TunerError, match="pip install cloudpickle"):
        layouts._sendable(lambda sizes: None)


@pytest.mark.libtpu
def test_jaxs_kernel_replays_and_the_cost_model_is_near(runner):
    programs = AttentionPrograms(dataclasses.replace(SMALL, chunk=256).per_chip(), "v5e", "jax")
    job = Job(programs, programs.library.defaults())
    replayed, modelled = runner.run(job), runner.run(dataclasses.replace(job, use_cost_model=True))
    assert (replayed.failure, modelled.failure) == (None, None)
    assert replayed.hbm_bytes == modelled.hbm_bytes and 0.4 < modelled.ms / replayed.ms < 2.5


@pytest.mark.parametrize("pattern", ["17-{name}-{number}-{kind}.txt", "17-{number}-{name}-{kind}.txt"])
def test_listings_are_found_under_each_libtpus_file_names(pattern, tmp_path):
    for name in ("splash_attn_forward.1", "copy-done.2", "TLP", "<late-finalization>"):
        for number, kind in (("00", "schedule-analysis_final_bundles"), ("01", "final_bundles")):
            (tmp_path / pattern.format(name=name, number=number, kind=kind)).write_text(kind)
    listings = compiler._read_listings(tmp_path)
    assert listings == {"splash_attn_forward.1": "final_bundles", "copy-done.2": "final_bundles"}


@pytest.mark.libtpu
def test_the_replay_checks_its_matrix_work(runner):
    @dataclasses.dataclass(frozen=True)
    class Overstated(AttentionPrograms):
        def build(self, sizes, kernel=None):
            return AttentionPrograms.build(self, sizes, kernel)._replace(kernels=[Kernel.FUSED])

    pytest.importorskip("cloudpickle")
    programs = Overstated(SMALL.per_chip(), "v5e", "jax", forward_only=True)
    outcome = runner.run(Job(programs, programs.library.defaults()))
    assert outcome.replay_failed and "of the matrix work" in outcome.failure


@pytest.mark.parametrize("chip", TPU_CHIPS)
def test_each_table_is_whole_and_each_entry_is_what_its_workload_gets(chip):
    entries = json.loads((tables.SHIPPED / f"{chip}.json").read_text())["entries"]
    assert entries.keys() == tables.workloads_for(chip).keys()
    for name, entry in entries.items():
        library = AttentionPrograms(tables.workloads_for(chip)[name].per_chip(), chip).library
        assert library.defaults() == BlockSizes.from_dict(entry["block_sizes"]), name


@pytest.mark.libtpu
@pytest.mark.slow
@pytest.mark.parametrize("chip", TPU_CHIPS)
def test_the_defaults_compile_with_no_flags(chip):
    with OfflineRunner(chip, jobs=1) as runner:
        for name, workload in tables.workloads_for(chip).items():
            programs = AttentionPrograms(workload.per_chip(), chip)
            outcome = runner.run(Job(programs, programs.library.defaults()))
            assert (outcome.failure, outcome.compiler_options) == (None, {}), name
