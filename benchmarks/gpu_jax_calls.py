"""This library and its JAX peers on a GPU. Each is given the mask in the form that it runs fastest."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import splash_attn
from benchmarks.gpu_report import AMPERE, OURS
from benchmarks.gpu_samples import Unsupported, checked_part, copies, laid_out
from benchmarks.workloads import WORKLOADS, Workload

type Attention = tuple[Callable[..., Any], dict[str, Any]]
"""Takes q, k, v and any bias, and these further arrays by name."""


def _ours(w: Workload, implementation: str = "gpu") -> Attention:
    if implementation == "ampere" and ((w.head_dim > 256 and not w.is_latent) or w.dtype == "float32"):
        raise Unsupported("no float32, or heads over 256")
    if w.page_size:
        return _ours_on_pages(w, implementation)
    arrays = {
        "segment_ids": w.segment_ids(),
        "key_value_seq_lengths": w.key_lengths() if w.padded else None,
        "mask": np.tile(np.tri(w.seq, dtype=bool), (w.batch, 1, 1, 1))
        if w.as_array and not w.builds_array
        else None,
        "dropout_rng": jax.random.key(0) if w.dropout else None,
        "prefixes": w.prefix_lengths() if w.prefix else None,
    }

    def attention(q: Any, k: Any, v: Any, bias: Any = None, *, prefixes: Any, **arrays: Any) -> Any:
        options: dict[str, Any] = _band_and_cap(w) | {
            "implementation": implementation,
            "dropout_rate": w.dropout,
            "invariant": w.invariant,
            "precision": w.precision,
        }
        options["is_causal"] &= not (w.as_array or w.prefix)
        if w.builds_array:
            positions = jnp.broadcast_to(jnp.arange(w.seq), (w.batch, 1, w.seq))
            arrays["mask"] = positions[..., None] >= positions[..., None, :]
        if w.prefix:
            options["mask_mod"] = lambda b, h, q, kv: (kv <= q) | (kv < prefixes[b])
        if w.alibi:
            options["score_mod"] = lambda score, b, h, q, kv: score + jnp.asarray(w.slopes())[h] * (kv - q)
        return splash_attn.dot_product_attention(q, k, v, bias, **options, **arrays)

    return attention, arrays


def _ours_on_pages(w: Workload, implementation: str) -> Attention:
    def attention(q: Any, k: Any, v: Any, scales: Any, **arrays: Any) -> Any:
        k, v = map(splash_attn.Quantized, (k, v), scales) if w.by_token else (k, v)
        options: dict[str, Any] = {"invariant": w.invariant, "implementation": implementation}
        values = None if w.is_latent else v
        return splash_attn.paged_attention(q, k, values, head_dim_v=w.head_dim_v, **options, **arrays)

    starts = w.query_starts() if w.queries else None
    scales = [np.ones((w.page_table().size, w.page_size or 1, w.kv_heads, 1), np.float32)] * (2 * w.by_token)
    rows = {"page_table": w.page_table(), "lengths": w.key_lengths(), "query_starts": starts}
    return attention, rows | {"scales": scales}


def _cudnn_on_pages(w: Workload) -> Attention:
    from jax._src.cudnn.fused_attention_stablehlo import MaskType, paged_attention

    if w.seq > 1 or w.is_latent:
        raise Unsupported("its causal mask puts the queries first, and it has no latent values")
    table = w.page_table()[:, None, :, None]
    arrays = {"q_seqlen": np.ones(w.batch, np.int32), "kv_seqlen": w.key_lengths()}
    cudnn = functools.partial(paged_attention, scale=w.head_dim**-0.5, mask_type=MaskType.PADDING)
    return cudnn, arrays | {"page_table_k": table, "page_table_v": table}


def _cudnn(w: Workload) -> Attention:
    from jax._src.cudnn.fused_attention_stablehlo import MaskType, dot_product_attention, fp8_params_keys

    if w.page_size:
        return _cudnn_on_pages(w)
    if w.soft_cap or w.prefix or w.alibi or w.dtype == "float32":
        raise Unsupported("no soft cap, prefix, ALiBi or float32")
    cudnn: Callable[..., Any] = functools.partial(
        dot_product_attention,
        scale=w.head_dim**-0.5,
        mask_type=MaskType.CAUSAL if w.causal else MaskType.PADDING if w.padded else MaskType.NO_MASK,
        sliding_window_length=w.window,
        dropout_rate=w.dropout,
    )
    if w.eight_bits:
        ones = dict.fromkeys(fp8_params_keys, np.ones((1, 1, 1, 1), np.float32))
        return lambda *qkv, **scales: cudnn(*qkv, use_fp8=True, fp8_params=scales)[0], ones
    if w.padded:
        return cudnn, {"q_seqlen": np.full(w.batch, w.seq, np.int32), "kv_seqlen": w.key_lengths()}
    if w.documents is None:
        return cudnn, {}
    rows = (w.documents, (*np.cumsum((0, *w.documents[:-1])), -1))
    lengths, offsets = (np.tile(np.asarray(row, np.int32), (w.batch, 1)) for row in rows)
    return cudnn, {"q_seqlen": lengths, "kv_seqlen": lengths, "q_offsets": offsets, "kv_offsets": offsets}


def _tokamax(w: Workload) -> Attention:
    if w not in WORKLOADS.values():
        raise Unsupported("only timed on the suite")
    from absl import flags, logging
    from tokamax._src.ops.attention import api, base

    flags.FLAGS.mark_as_parsed()  # Or it reads this program's arguments as its own.
    logging.set_verbosity(logging.ERROR)
    if w.documents is None:
        return functools.partial(api.dot_product_attention, implementation="mosaic", **_band_and_cap(w)), {}

    def packed(q: Any, k: Any, v: Any, starts: Any) -> Any:
        return api.IMPLEMENTATIONS["mosaic_gpu"](q, k, v, mask=base.Mask(k_start=starts, is_causal=True))

    starts = np.repeat(np.cumsum((0, *w.documents[:-1])), w.documents).astype(np.int32)
    return packed, {"starts": np.tile(starts, (w.batch, 1, 1))}


def _band_and_cap(w: Workload) -> dict[str, Any]:
    window = w.window and (w.window - 1, 0)
    return {"is_causal": w.causal, "local_window_size": window, "logits_soft_cap": w.soft_cap}


LIBRARIES: dict[str, Callable[[Workload], Attention]] = {
    OURS: _ours,
    AMPERE: functools.partial(_ours, implementation="ampere"),
    "cuDNN (JAX)": _cudnn,
    "tokamax": _tokamax,
}


class Calls:
    """Compiled from shapes alone, so that it takes no GPU memory before its turn."""

    def __init__(self, library: str, workload: Workload, samples: Sequence[np.ndarray]) -> None:
        self.workload = workload
        attention, self.further = LIBRARIES[library](workload)

        def forward(arrays: Sequence[Any], further: dict[str, Any]) -> list[Any]:
            return [attention(*arrays[1:], **further)]

        def both(arrays: Sequence[Any], further: dict[str, Any]) -> list[Any]:
            out, pull_back = jax.vjp(functools.partial(attention, **further), *arrays[1:])
            return [out, *pull_back(arrays[0])]

        def repeat(samples: Sequence[Any]) -> list[Any]:
            triples = zip(samples, workload.stored_dtypes, copies(workload), strict=True)
            return laid_out(
                workload, _swap_bias([jnp.tile(x.astype(dtype), times) for x, dtype, times in triples])
            )

        def checked(results: list[Any]) -> list[Any]:
            return [checked_part(workload, x.astype(jnp.float32)) for x in _swap_bias(results)]

        arrays = jax.eval_shape(repeat, samples)
        passes = {"forward": forward} | ({} if workload.forward_only else {"both": both})
        with _deterministic_ops() if workload.repeatable else contextlib.nullcontext():
            lowered = {name: jax.jit(run).lower(arrays, self.further) for name, run in passes.items()}
        self.passes = {name: program.compile() for name, program in lowered.items()}
        self.samples, self.repeat = samples, jax.jit(repeat).lower(samples).compile()
        results = self.passes["forward"].out_info if workload.forward_only else arrays
        self.checked = jax.jit(checked).lower(results).compile()

    def on_device(self) -> dict[str, Callable[[], Any]]:
        arguments = self.repeat(self.samples), jax.device_put(self.further)
        return {name: functools.partial(run, *arguments) for name, run in self.passes.items()}

    def checked_parts(self, results: list[Any]) -> list[np.ndarray]:
        return jax.device_get(self.checked(results))


@contextlib.contextmanager
def _deterministic_ops() -> Iterator[None]:
    """This library reads XLA's flags as it traces. Only they are put back, since Mosaic sets variables of
    its own when the first trace imports it."""
    jax.devices()  # XLA reads them now.
    flags = os.environ.get("XLA_FLAGS", "")
    os.environ["XLA_FLAGS"] = f"{flags} --xla_gpu_exclude_nondeterministic_ops=true"
    jax.clear_caches()
    try:
        yield
    finally:
        os.environ["XLA_FLAGS"] = flags
        jax.clear_caches()


def _swap_bias(arrays: list[Any]) -> list[Any]:
    """A bias has its heads before its queries, unlike the other arrays."""
    return [*arrays[:4], *(bias.swapaxes(1, 2) for bias in arrays[4:])]


wait = jax.block_until_ready


def take_turn() -> None:
    """Grows JAX's pool to 16 GiB now, or it would grow during a timed run, with several calls in flight."""
    wait([jnp.zeros((2**15, 2**17), jnp.float32)])


def kernel_milliseconds(run: Callable[[], None]) -> float:
    """The sum over the kernels that `run` launches. Mosaic's public profiler takes only one jitted call."""
    from jax._src.lib import mosaic_gpu

    mosaic_gpu._mosaic_gpu_ext._cupti_init()
    run()
    return sum(time for _, time in mosaic_gpu._mosaic_gpu_ext._cupti_get_timings(False))
