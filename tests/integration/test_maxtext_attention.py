"""MaxText's own `AttentionOp` on our kernels, against its plain dot-product attention."""

import contextlib
import dataclasses
import re
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import splash_attn
from tests.helpers import normal
from tests.integration.maxtext_setup import FOLDER, attention_op, config_and_mesh, interpret_kernels

pytestmark = pytest.mark.filterwarnings("error:splash_attn.*cannot run this call")

BATCH, Q_HEADS = 2, 4


@dataclasses.dataclass(frozen=True)
class Case:
    kind: str = "global"
    options: dict = dataclasses.field(default_factory=dict)
    """For `AttentionOp`."""
    settings: dict = dataclasses.field(default_factory=dict)
    """For MaxText's config."""
    mesh: dict = dataclasses.field(default_factory=dict)
    length: int = 256
    kv_heads: int = 2
    head_dims: tuple[int, int] = (64, 64)
    packed: bool = False
    sinks: bool = False
    max_logits: bool = False
    indexer: bool = False
    compress_ratio: int = 0

    @property
    def is_balanced(self):
        return self.settings.get("context_parallel_load_balance", False)


def context_parallel(strategy, balanced=True, **settings):
    return {"context_parallel_strategy": strategy, "context_parallel_load_balance": balanced, **settings}


WINDOW, CHUNKS = {"sliding_window_size": 100}, {"chunk_attn_window_size": 96}
INDEXER = {
    "use_indexer": True,
    "attention_type": "mla",
    "q_lora_rank": 32,
    "indexer_topk": 64,
    "packing": False,
}
ALL_GATHER = {"mesh": {"context": 2}, "settings": context_parallel("all_gather"), "packed": True}
BOTH_BRANCHES = {
    "causal": Case(),
    "full": Case("full"),
    "window": Case("local_sliding", WINDOW),
    "chunked": Case("chunk", CHUNKS),
    "packed": Case(packed=True),
    "sinks": Case(sinks=True),
    "soft-cap": Case(options={"attn_logits_soft_cap": 2.0}),
    "mla-head-dims": Case("mla", kv_heads=Q_HEADS, head_dims=(192, 128)),
    "fsdp": Case(mesh={"fsdp": 2}, packed=True),
    "tensor": Case(mesh={"tensor": 2}, sinks=True),
    "explicit-mesh": Case(mesh={"fsdp": 2, "tensor": 2}, settings={"shard_mode": "explicit"}, packed=True),
    "all-gather": Case(**ALL_GATHER),
    "all-gather-window": Case("local_sliding", WINDOW, **ALL_GATHER),
    "all-gather-chunked": Case("chunk", CHUNKS, **ALL_GATHER),
}
# MaxText offers these through tokamax's interface alone.
TOKAMAX_BRANCH = {
    "max-logits": Case(max_logits=True, packed=True, mesh={"tensor": 2}),
    "max-logit-estimate": Case(settings={"use_max_logit_estimate": 30}),
    "indexer": Case("mla", kv_heads=Q_HEADS, indexer=True, max_logits=True, mesh={"fsdp": 2}),
    "ring": Case(mesh={"context": 2, "fsdp": 2, "tensor": 2}, settings=context_parallel("ring"), packed=True),
    "ring-unbalanced": Case(
        length=512, mesh={"context": 4}, settings=context_parallel("ring", balanced=False)
    ),
    "ring-indexer": Case(
        "mla",
        kv_heads=Q_HEADS,
        indexer=True,
        mesh={"context": 2},
        settings=context_parallel("ring", balanced=False, **INDEXER),
    ),
    "compressed": Case("compressed", {"sliding_window_size": 40}, kv_heads=1, sinks=True, compress_ratio=32),
    "ulysses": Case(mesh={"context": 2}, settings=context_parallel("ulysses", balanced=False)),
}
RUNS = [
    *(pytest.param(case, False, id=f"jax-{name}") for name, case in BOTH_BRANCHES.items()),
    *(
        pytest.param(case, True, id=f"tokamax-{name}")
        for name, case in (BOTH_BRANCHES | TOKAMAX_BRANCH).items()
    ),
]


def additive(pairs):
    return np.where(pairs, 0, attention_op.DEFAULT_MASK_VALUE).astype(np.float32)


def operands(case):
    dim, dim_v = case.head_dims
    floats = {
        "q": normal(0, (BATCH, case.length, Q_HEADS, dim)) * dim**-0.5,
        "k": normal(1, (BATCH, case.length, case.kv_heads, dim)),
        "v": normal(2, (BATCH, case.length, case.kv_heads, dim_v)),
        "sinks": normal(3, Q_HEADS) if case.sinks else None,
    }
    positions = np.arange(case.length)
    documents = (1 + np.stack([positions // 70, positions // 190])).astype(np.int32) if case.packed else None
    # The indexer's mask is causal already.
    chosen = np.tril(np.random.default_rng(4).random((BATCH, case.length, case.length)) < 0.2) | np.eye(
        case.length, dtype=bool
    )
    return (
        floats,
        documents,
        additive(chosen) if case.indexer else None,
        normal(5, (BATCH, case.length, Q_HEADS, dim_v)),
    )


@contextlib.contextmanager
def maxtext_step(case, kernel, use_tokamax=False):
    """Yields a function from `operands(case)` to the output, the max logits and the gradients."""
    settings = {"attention": kernel, "use_tokamax_splash": use_tokamax, "max_target_length": case.length}
    config, mesh = config_and_mesh(case.mesh, **settings | case.settings)
    shards = case.mesh["context"] if case.is_balanced else None

    def reorder(order, arrays):
        return order(arrays, shards) if shards else arrays

    def attend(floats, documents, indexer_mask):
        op = attention_op.AttentionOp(
            *(config, mesh, kernel, case.length, Q_HEADS, case.kv_heads),
            attention_type=attention_op.AttentionType(case.kind),
            **case.options,
        )
        arrays = reorder(splash_attn.balance_sequence, (floats["q"], floats["k"], floats["v"], documents))
        options = {
            "sinks": floats["sinks"],
            "indexer_mask": indexer_mask,
            "record_max_logits": case.max_logits,
        }
        if ratio := case.compress_ratio:  # Each query also sees a summary of every finished group of keys.
            is_finished = np.arange(case.length // ratio) < (np.arange(case.length)[:, None] + 1) // ratio
            options |= {
                "compress_ratio": ratio,
                "compressed_kv": floats["k"][:, ::ratio],
                "compressed_mask": additive(is_finished)[None, None],
            }
        out = op(*arrays, None, "train", **options)
        return reorder(splash_attn.restore_sequence, out), op.max_logits[...] if case.max_logits else None

    def step(floats, documents, indexer_mask, d_out):
        out, pull_back, max_logits = jax.vjp(
            lambda x: attend(x, documents, indexer_mask), floats, has_aux=True
        )
        d_out = jnp.zeros_like(out) + d_out  # Sharded as the output is.
        return {"out": out, "max_logits": max_logits, "gradients": pull_back(d_out)[0]}

    with jax.set_mesh(mesh), nn.logical_axis_rules(config.logical_axis_rules):
        yield jax.jit(step, compiler_options={"xla_backend_optimization_level": 0})


@pytest.mark.parametrize(("case", "use_tokamax"), RUNS)
def test_matches_dot_product_attention(case, use_tokamax, monkeypatch):
    arrays = jax.device_get(operands(case))
    with maxtext_step(dataclasses.replace(case, mesh={}, settings={}), "dot_product") as plain:
        expected = jax.device_get(plain(*arrays))
    interpret_kernels(monkeypatch)
    with maxtext_step(case, "flash", use_tokamax) as step:
        actual = jax.device_get(step(*arrays))

    def check(path, actual, expected):
        tolerance = 1e-5 * np.abs(expected).max()
        np.testing.assert_allclose(
            actual, expected, rtol=0, atol=tolerance, err_msg=jax.tree_util.keystr(path)
        )

    jax.tree.map_with_path(check, actual, expected)


@pytest.mark.parametrize(("case", "use_tokamax"), RUNS)
def test_lowers_to_our_kernels_for_a_tpu(case, use_tokamax):
    arrays = jax.device_get(operands(case))
    with maxtext_step(case, "flash", use_tokamax) as step:
        text = step.trace(*arrays).lower(lowering_platforms=("tpu",)).as_text()
    kernels = re.findall(r'kernel_name = "(\w+)"', text)
    assert "splash_attn_forward" in kernels and len(set(kernels)) > 1
    assert all(name.startswith("splash_attn_") for name in kernels)


@pytest.mark.parametrize("case", [BOTH_BRANCHES["tensor"], TOKAMAX_BRANCH["ring"]], ids=["tensor", "ring"])
def test_our_default_sizes_can_replace_maxtexts(case):
    def sources():
        with maxtext_step(case, "flash", use_tokamax=True) as step:
            return {row.source for row in splash_attn.explain(step.__wrapped__, *arrays, chip="v6e")}

    arrays = jax.device_get(operands(case))
    assert sources() == {"argument"}
    with splash_attn.use_tuned():
        assert sources() == {"default"}


def test_a_mask_that_uses_jaxs_private_helpers():
    mask = attention_op.HCAStaticMask((256, 258))
    np.testing.assert_array_equal(mask[:4, :4], np.tri(4, dtype=bool))
    q, k = normal(0, (1, 256, 1, 32)), normal(1, (1, 258, 1, 32))
    actual = splash_attn.dot_product_attention(q, k, k, mask=mask, interpret=True)
    np.testing.assert_allclose(actual, jax.nn.dot_product_attention(q, k, k, mask=mask[:, :]), atol=1e-5)


def test_the_files_that_the_manual_names_import_only_our_kernels():
    manual = (Path(__file__).parents[2] / "docs" / "migrating.md").read_text(encoding="utf-8")
    names = re.findall(r"`maxtext/(\S+)`", manual)
    assert len(names) == 2
    for name in names:
        source = (FOLDER / f"{name}.py").read_text(encoding="utf-8")
        packages = re.findall(
            r"^\s*from (\S+) import \w*(?:splash|ring)_attention_(?:kernel|mask)", source, re.M
        )
        assert packages and {*packages} <= {"splash_attn", "splash_attn.compat.tokamax"}
