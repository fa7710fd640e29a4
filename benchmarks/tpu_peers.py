"""The TPU benchmark's libraries, each as a function of `[batch, heads, seq, dim]` arrays."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

import jax

import splash_attn
from benchmarks.workloads import Workload

type Setting = dict[str, Any]
type Attend = Callable[..., jax.Array]

OURS, OURS_SEQ_MAJOR = "splash-attn", "splash-attn, dot_product_attention"
PEERS = ("tokamax", "JAX")
_TOKAMAX = "tokamax._src.ops.splash_attention.splash_attention_"


def settings(library: str, workload: Workload) -> list[Setting]:
    """What to try, the likeliest first. Ours runs on its defaults."""
    if library not in PEERS:
        return [{}]
    tried = _tokamax_settings(workload) if library == "tokamax" else _jax_settings(workload)
    tried = [_with_dividing_blocks(setting, workload.seq) for setting in tried]
    seq_minor = {
        f"{name}_layout": int(splash_attn.QKVLayout.SEQ_MINOR)
        for name, dim in zip("qkv", (workload.head_dim, workload.head_dim, workload.head_dim_v), strict=True)
        if dim % 128
    }
    return [*(setting | seq_minor for setting in tried), *tried[: bool(seq_minor)]]


def build(library: str, workload: Workload, setting: Setting) -> Attend:
    """`attend(q, k, v, segment_ids)`. No splash kernel scales q, since models fold that into a weight."""
    if library == OURS_SEQ_MAJOR:
        window = None if workload.window is None else (workload.window - 1, 0)
        options: Setting = {"local_window_size": window, "logits_soft_cap": workload.soft_cap}
        return lambda q, k, v, ids: splash_attn.dot_product_attention(
            q, k, v, is_causal=workload.causal, segment_ids=ids, **options
        )
    if library == "tokamax":
        package, masks = (importlib.import_module(_TOKAMAX + name) for name in ("kernel", "mask"))
        config = package.SplashConfig(
            attn_logits_soft_cap=workload.soft_cap, **_with_layouts(package, setting)
        )
        kernel = package.make_splash_mha_single_device(_mask(masks, workload), config=config)
    else:
        package = importlib.import_module(
            "splash_attn" if library == OURS else "jax.experimental.pallas.ops.tpu.splash_attention"
        )
        kernel = package.make_splash_mha_single_device(
            package.MultiHeadMask([_mask(package, workload)] * workload.q_heads),
            block_sizes=package.BlockSizes(**_with_layouts(package, setting)) if setting else None,
            attn_logits_soft_cap=workload.soft_cap,
        )
    return lambda q, k, v, ids: jax.vmap(kernel)(
        q, k, v, None if ids is None else package.SegmentIds(ids, ids)
    )


def _blocks(forward: int, backward: int, inner: int = 512, backward_inner: int = 512) -> Setting:
    return {
        "block_q": forward,
        "block_kv": forward,
        "block_kv_compute": min(forward, inner),
        "block_q_dkv": backward,
        "block_kv_dkv": backward,
        "block_kv_dkv_compute": min(backward, backward_inner),
    }


def _with_dividing_blocks(setting: Setting, length: int) -> Setting:
    """Neither peer takes a block that does not divide the length."""

    def dividing(size: int) -> int:
        return next(smaller for smaller in range(size, 0, -128) if length % smaller == 0)

    return {name: dividing(x) if name.startswith("block_") else x for name, x in setting.items()}


def _tokamax_settings(workload: Workload) -> list[Setting]:
    group = workload.q_heads // workload.kv_heads
    scheduler = {"use_experimental_scheduler": True}
    # Either setting also lets its grid skip empty blocks.
    one_dq, three_dqs = {"dq_reduction_steps": 1}, {"dq_reduction_steps": 3}
    whole_tile = {"block_kv_dkv_compute": 1024}

    def stacked(block: int, most: int, backward: int | None = None) -> Setting:
        return _blocks(block, backward or block) | {"num_stacked_q_heads": min(group, most)}

    if workload.documents:
        return [
            stacked(1024, 4) | three_dqs,
            stacked(1024, 2) | one_dq | scheduler,
            stacked(512, 8) | three_dqs,
            stacked(512, 8, 1024) | three_dqs | scheduler,
            stacked(512, 8, 1024) | one_dq,
            stacked(512, 8, 1024) | whole_tile | three_dqs | scheduler,
        ]
    if workload.window and workload.window <= 512:
        return [
            stacked(512, 8) | one_dq,
            stacked(256, 8, 512) | three_dqs,
            stacked(512, 4) | three_dqs | scheduler,
            stacked(256, 8) | three_dqs | scheduler,
            stacked(128, 8, 1024) | one_dq | scheduler,
            stacked(256, 8, 512) | one_dq | scheduler,
        ]
    if workload.window:
        is_wide = workload.window > 1024
        return [
            stacked(1024, 2) | three_dqs | scheduler,
            stacked(512, 8) | one_dq,
            stacked(1024, 4) | one_dq,
            stacked(512, 8, 2048 if is_wide else 1024) | scheduler,
            stacked(512, 8, 1024) | whole_tile | (three_dqs if is_wide else one_dq) | scheduler,
            stacked(1024, 2) | whole_tile | three_dqs | scheduler,
        ]
    if not workload.causal:
        return [
            _blocks(2048, 2048) | scheduler,
            _blocks(2048, 2048, 256, 1024) | one_dq,
            stacked(1024, 4),
            _blocks(2048, 2048, 256) | {"block_kv": 4096, "block_kv_dkv": 4096} | scheduler,
        ]
    skip = {"qk_diag_skip": True, "diag_band_skip": True}
    return [
        _blocks(2048, 2048, 512, 2048) | skip | scheduler | {"qk_diag_grid_dkv": 4},
        _blocks(2048, 1024, 256, 1024) | skip | one_dq | {"qk_diag_grid_dkv": 4},
        stacked(1024, 4) | scheduler,
        _blocks(2048, 2048, 512, 2048) | skip | scheduler | one_dq | {"dkv_reuse_scaled_q": True},
        _blocks(2048, 2048, 512, 2048) | skip | scheduler | {"qk_diag_grid_dkv": 8},
    ]


def _jax_settings(workload: Workload) -> list[Setting]:
    sparse = (workload.window or workload.seq) <= 1024
    block = 512 if sparse else 1024
    split = _blocks(block, block) | {"block_q_dq": block, "block_kv_dq": block}
    fused = _blocks(1024, 1024) if sparse else _blocks(2048, 2048)
    fused["use_fused_bwd_kernel"] = True
    return [split, fused] if sparse else [fused, split]


def _with_layouts(package: Any, setting: Setting) -> Setting:
    return {name: package.QKVLayout(x) if name.endswith("_layout") else x for name, x in setting.items()}


def _mask(masks: Any, workload: Workload) -> Any:
    shape = (workload.seq, workload.seq)
    if workload.window:
        return masks.LocalMask(shape, (workload.window - 1, 0), 0)
    return masks.CausalMask(shape) if workload.causal else masks.FullMask(shape)
