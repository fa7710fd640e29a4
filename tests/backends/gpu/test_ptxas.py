"""The kernels pass through the real ptxas with their default block sizes, and gain no spills."""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import jax
import jax.numpy as jnp
import pytest

import splash_attn
from splash_attn.core.chips import GPUS
from tests.backends.gpu import ptxas

pytestmark = pytest.mark.ptxas


class Call(NamedTuple):
    q: tuple[int, int, int, int]
    kv_heads: int
    options: dict
    """A `ShapeDtypeStruct` stands for a traced array."""
    kv_len: int | None = None
    head_dim_v: int | None = None
    backward: bool = True
    dtype: str = "bfloat16"


def ints(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.int32)


def window(keys, **options):
    return {"local_window_size": (keys - 1, 0), **options}


def symmetric_alibi(score, batch, head, q, kv):
    return score - 2.0 ** -(head + 1.0) * abs(kv - q)


CAUSAL = {"is_causal": True}
SINKS = jax.ShapeDtypeStruct((64,), jnp.float32)
CALLS = {
    "llama-causal": Call((2, 8192, 32, 128), 8, CAUSAL),
    "dit-full": Call((4, 4096, 16, 128), 16, {}),
    "dit-float16": Call((4, 4096, 16, 128), 16, {}, dtype="float16"),
    "encoder-alibi": Call((16, 1024, 16, 64), 16, {"score_mod": symmetric_alibi}),
    "window-192": Call((2, 8192, 32, 192), 4, window(128), head_dim_v=128),
    "gpt2-d64": Call((16, 2048, 16, 64), 16, CAUSAL),
    "mla-192": Call((1, 8192, 32, 192), 32, CAUSAL, head_dim_v=128),
    "gemma2-softcap": Call((2, 8192, 16, 256), 8, window(4096, logits_soft_cap=50.0)),
    "oss-window": Call((4, 8192, 64, 64), 8, window(128, sinks=SINKS)),
    "packed-docs": Call((2, 16384, 32, 128), 8, CAUSAL | {"segment_ids": ints(2, 16384)}),
    "chunked": Call((4, 4096, 16, 128), 4, {"mask": splash_attn.ChunkedCausalMask((4096, 4096), 2000)}),
    "decode": Call((64, 1, 32, 128), 8, {"key_value_seq_lengths": ints(64)}, kv_len=4096, backward=False),
}
SLOW_CALLS = {
    "gemma3-window": Call((1, 32768, 32, 128), 16, window(1024)),
    "short-causal": Call((64, 512, 16, 128), 16, CAUSAL),
    "short-full": Call((64, 256, 16, 64), 16, {}),
    "short-grouped": Call((32, 512, 32, 128), 4, CAUSAL),
    "ungrouped-window": Call((8, 4096, 16, 64), 16, window(128)),
    "siglip-72": Call((32, 729, 16, 72), 16, {}),
    "phi-96": Call((2, 4096, 32, 96), 32, CAUSAL),
    "vit-197": Call((256, 197, 12, 64), 12, {}),
    "dim-512": Call((1, 8192, 8, 512), 2, CAUSAL),
    "mqa-256": Call((2, 8192, 8, 256), 1, CAUSAL),
    "mla-offset": Call((4, 4096, 16, 192), 16, CAUSAL | {"query_offset": ints()}, head_dim_v=128),
    "mla-float16": Call((4, 4096, 16, 192), 16, CAUSAL, head_dim_v=128, dtype="float16"),
    "grouped-float16": Call((8, 2048, 16, 64), 4, {}, dtype="float16"),
    "mask-array": Call((2, 2048, 16, 128), 16, {"mask": jax.ShapeDtypeStruct((2, 1, 2048, 2048), bool)}),
    "array-160": Call((2, 2048, 8, 160), 8, {"mask": jax.ShapeDtypeStruct((2, 1, 2048, 2048), bool)}),
    "grouped-docs-64": Call((8, 2048, 12, 64), 3, CAUSAL | {"segment_ids": ints(8, 2048)}),
}

# Bytes of spill stores a thread, by call and kernel, under the ptxas of constraints.txt. The rest have none.
# The fused kernel's spare warps have 32 registers, and set a few addresses aside between chunks. With heads
# of 256, the forward kernel's epilogue holds both the output and its remainder.
KNOWN_SPILLS = {(name, "splash_fused"): 40 for name in CALLS | SLOW_CALLS}
KNOWN_SPILLS |= {(name, "splash_forward"): 84 for name in ("gemma2-softcap", "mqa-256", "dim-512")}
AMPERE_SPILLS = dict.fromkeys(GPUS, 160) | {"b200": 368}
"""Two blocks of rows in a warpgroup are faster than one, though they leave no register free."""


def program(call, implementation="gpu"):
    batch, q_len, _, head_dim = call.q
    keys = (batch, call.kv_len or q_len, call.kv_heads)
    shapes = call.q, (*keys, head_dim), (*keys, call.head_dim_v or head_dim)
    traced = {name: x for name, x in call.options.items() if isinstance(x, jax.ShapeDtypeStruct)}

    def step(qkv, traced):
        def attend(*qkv):
            return splash_attn.dot_product_attention(
                *qkv, implementation=implementation, **call.options | traced
            )

        if not call.backward:
            return attend(*qkv)
        out, pull_back = jax.vjp(attend, *qkv)
        return out, pull_back(out)

    return step, ([jax.ShapeDtypeStruct(shape, call.dtype) for shape in shapes], traced)


@pytest.mark.parametrize("name", [*CALLS, *(pytest.param(x, marks=pytest.mark.slow) for x in SLOW_CALLS)])
def test_compiles_with_no_new_spills(name, monkeypatch, capfd):
    call = (CALLS | SLOW_CALLS)[name]
    compiled, report = ptxas.compile_for("h100", *program(call), monkeypatch, capfd)
    spills = ptxas.spilled_bytes(report)
    assert len(spills) == compiled.as_text().count('custom_call_target="mosaic_gpu') > call.backward, report
    assert {kernel: size for kernel, size in spills if size > KNOWN_SPILLS.get((name, kernel), 0)} == {}
    assert "are serialized" not in report, "ptxas made each WGMMA wait for the one before"


def compile_ampere_kernels(chip, names):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("SPLASH_ATTN_CHIP", chip)
        for name in names:
            ptxas.compile_for(chip, *program(CALLS[name], "ampere"), monkeypatch, None, card=chip)


EACH_KIND = ("gpt2-d64", "gemma2-softcap", "oss-window", "packed-docs", "decode")


@pytest.mark.parametrize(
    ("chip", "names"),
    [
        ("l4", ("llama-causal",)),
        *(pytest.param(chip, EACH_KIND, marks=pytest.mark.slow) for chip in GPUS if chip != "h100"),
    ],
)
def test_the_ampere_kernels_compile_for_each_card(chip, names, capfd):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        process.submit(compile_ampere_kernels, chip, names).result()
    report = "".join(capfd.readouterr())
    assert set(re.findall(r"for 'sm_(\d+)", report)) == {"{}{}".format(*GPUS[chip].capability)}
    assert max(size for _, size in ptxas.spilled_bytes(report)) <= AMPERE_SPILLS[chip]


@pytest.mark.parametrize("backward", [False, True])
def test_a_mask_array_is_read_once_with_wide_loads(backward, monkeypatch, capfd):
    """XLA's loops have those. Its tiled transposes, which are `kInput`, take a byte at a time."""
    call = Call((8, 2048, 12, 64), 12, {"mask": jax.ShapeDtypeStruct((8, 1, 2048, 2048), bool)})
    compiled, _ = ptxas.compile_for("h100", *program(call._replace(backward=backward)), monkeypatch, capfd)
    _, entry = compiled.as_text().split("ENTRY")
    (mask,) = re.findall(r"(%\S+) = pred\[8,1,2048,2048\]\S* parameter", entry)
    (reader,) = re.findall(re.escape(mask) + r"[,)].*", entry)
    assert "kind=kLoop" in reader


def test_a_small_decode_step_takes_two_launches(monkeypatch, capfd):
    call = Call((2, 1, 32, 128), 8, {"key_value_seq_lengths": ints(2)}, kv_len=8192, backward=False)
    compiled, _ = ptxas.compile_for("h100", *program(call), monkeypatch, capfd)
    _, entry = compiled.as_text().split("ENTRY")
    assert re.findall(r" (fusion|custom-call|copy)\(", entry) == ["custom-call", "fusion"]


@pytest.mark.parametrize(
    ("rows", "head_dim", "head_dim_v"),
    [
        (192, 8, 208),
        *(pytest.param(*x, marks=pytest.mark.slow) for x in [(192, 208, 8), (256, 136, 8), (256, 8, 136)]),
    ],
)
def test_wide_results_fit_the_registers_of_many_warpgroups(rows, head_dim, head_dim_v, monkeypatch, capfd):
    sizes = splash_attn.BlockSizes(
        rows, 16, block_q_dkv=16, block_kv_dkv=rows, block_q_dq=rows, block_kv_dq=16
    )
    call = Call((1, 512, 2, head_dim), 2, {"block_sizes": sizes}, head_dim_v=head_dim_v)
    _, report = ptxas.compile_for("h100", *program(call), monkeypatch, capfd)
    assert len(ptxas.spilled_bytes(report)) == 3


@pytest.mark.parametrize(
    ("head_dim", "head_dim_v"), [(16, 208), pytest.param(208, 16, marks=pytest.mark.slow)]
)
def test_wide_results_fit_the_registers_of_the_fused_backward(head_dim, head_dim_v, monkeypatch, capfd):
    call = Call((1, 1024, 2, head_dim), 2, {}, head_dim_v=head_dim_v)
    _, report = ptxas.compile_for("h100", *program(call), monkeypatch, capfd)
    assert [kernel for kernel, _ in ptxas.spilled_bytes(report)] == ["splash_forward", "splash_fused"]
