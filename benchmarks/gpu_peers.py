"""Each GPU attention that the benchmark times, as a forward call and a forward and backward call.

Every one takes `[batch, seq, heads, dim]` arrays and is given the mask in the form that it runs fastest.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from benchmarks.workloads import Workload

OURS = "splash-attn"
type Attention = Callable[..., Any]


class Unsupported(Exception):
    """The library has no way to express the workload."""


def _ours(workload: Workload) -> tuple[Attention, tuple[Any, ...]]:
    import splash_attn

    def attention(q: Any, k: Any, v: Any, ids: Any) -> Any:
        return splash_attn.dot_product_attention(
            q, k, v, segment_ids=ids, implementation="gpu", **_mask(workload)
        )

    return attention, (workload.segment_ids(),)


def _cudnn_through_jax(workload: Workload) -> tuple[Attention, tuple[Any, ...]]:
    from jax._src.cudnn.fused_attention_stablehlo import MaskType, dot_product_attention

    if workload.soft_cap:
        raise Unsupported("no soft cap")
    cudnn = functools.partial(
        dot_product_attention, scale=workload.head_dim**-0.5, sliding_window_length=workload.window
    )
    if workload.documents is None:
        return functools.partial(
            cudnn, mask_type=MaskType.CAUSAL if workload.causal else MaskType.NO_MASK
        ), ()

    def packed(q: Any, k: Any, v: Any, lengths: Any, offsets: Any) -> Any:
        return cudnn(q, k, v, None, None, lengths, lengths, offsets, offsets, mask_type=MaskType.CAUSAL)

    rows = (workload.documents, (*np.cumsum((0, *workload.documents[:-1])), -1))
    return packed, tuple(np.tile(np.asarray(row, np.int32), (workload.batch, 1)) for row in rows)


def _tokamax(workload: Workload) -> tuple[Attention, tuple[Any, ...]]:
    from absl import flags, logging
    from tokamax._src.ops.attention import api, base

    flags.FLAGS.mark_as_parsed()  # Or it reads this program's arguments as its own.
    logging.set_verbosity(logging.ERROR)
    if workload.documents is None:
        return functools.partial(api.dot_product_attention, implementation="mosaic", **_mask(workload)), ()

    def packed(q: Any, k: Any, v: Any, starts: Any) -> Any:
        return api.IMPLEMENTATIONS["mosaic_gpu"](q, k, v, mask=base.Mask(k_start=starts, is_causal=True))

    starts = np.repeat(np.cumsum((0, *workload.documents[:-1])), workload.documents).astype(np.int32)
    return packed, (np.tile(starts, (workload.batch, 1, 1)),)


def _mask(workload: Workload) -> dict[str, Any]:
    window = workload.window and (workload.window - 1, 0)
    return {"is_causal": workload.causal, "local_window_size": window, "logits_soft_cap": workload.soft_cap}


def _cudnn_through_torch(workload: Workload) -> Attention:
    from torch.nn import attention, functional

    if workload.window or workload.documents or workload.soft_cap:
        raise Unsupported("only causal and full masks")

    def cudnn(q: Any, k: Any, v: Any) -> Any:
        with attention.sdpa_kernel(attention.SDPBackend.CUDNN_ATTENTION):
            return functional.scaled_dot_product_attention(
                q, k, v, is_causal=workload.causal, enable_gqa=True
            )

    return cudnn


def _flex(workload: Workload) -> Attention:
    import torch
    from torch.nn.attention import flex_attention

    ids = None if workload.documents is None else torch.tensor(workload.segment_ids(), device="cuda")[0]

    def attends(batch: Any, head: Any, query: Any, key: Any) -> Any:
        allowed = key <= query
        if workload.window:
            allowed = allowed & (query - key < workload.window)
        return allowed if ids is None else allowed & (ids[query] == ids[key])

    def capped(score: Any, *_: Any) -> Any:
        return workload.soft_cap * torch.tanh(score / workload.soft_cap)

    blocks = None
    if workload.causal:
        blocks = flex_attention.create_block_mask(attends, None, None, workload.seq, workload.seq)
    score_mod = (lambda score, b, h, q, k: capped(score)) if workload.soft_cap else None
    compiled = torch.compile(flex_attention.flex_attention, dynamic=False)
    return functools.partial(compiled, score_mod=score_mod, block_mask=blocks, enable_gqa=True)


class JaxCalls:
    """Compiled from shapes alone, so that it takes no GPU memory before its turn."""

    LIBRARIES = (OURS, "cuDNN (JAX)", "tokamax")

    def __init__(self, library: str, workload: Workload, samples: Sequence[np.ndarray]) -> None:
        import jax
        import jax.numpy as jnp

        builders = dict(zip(self.LIBRARIES, (_ours, _cudnn_through_jax, _tokamax), strict=True))
        attention, self.mask = builders[library](workload)

        def both(q: Any, k: Any, v: Any, d_out: Any, *mask: Any) -> Any:
            out, pull_back = jax.vjp(lambda *arrays: attention(*arrays, *mask), q, k, v)
            return out, *pull_back(d_out)

        def spread(samples: Sequence[Any]) -> list[Any]:
            return [
                jnp.tile(x.astype(jnp.bfloat16), (workload.batch, 1, workload.kv_heads, 1)) for x in samples
            ]

        def last_sample(results: Sequence[Any]) -> list[Any]:
            pairs = zip(results, (samples[3], *samples[:3]), strict=True)
            return [x[-1:, :, -sample.shape[2] :].astype(jnp.float32) for x, sample in pairs]

        q, k, v, d_out = jax.eval_shape(spread, samples)
        self.samples, self.spread = samples, jax.jit(spread).lower(samples).compile()
        self.last_sample = jax.jit(last_sample).lower((d_out, q, k, v)).compile()
        self.forward = jax.jit(attention).lower(q, k, v, *self.mask).compile()
        self.both = jax.jit(both).lower(q, k, v, d_out, *self.mask).compile()
        self.wait = jax.block_until_ready

    def on_device(self) -> tuple[Callable[[], Any], Callable[[], Any]]:
        import jax

        arrays, mask = self.spread(self.samples), jax.device_put(self.mask)
        return lambda: self.forward(*arrays[:3], *mask), lambda: self.both(*arrays, *mask)


class TorchCalls:
    LIBRARIES = ("cuDNN (PyTorch)", "FlexAttention")

    def __init__(self, library: str, workload: Workload, samples: Sequence[np.ndarray]) -> None:
        import torch

        self.attention = dict(zip(self.LIBRARIES, (_cudnn_through_torch, _flex), strict=True))[library](
            workload
        )
        self.workload, self.samples = workload, samples
        for call in self.on_device():  # Compiles.
            self.wait(call())
        del call
        torch.cuda.empty_cache()

    def on_device(self) -> tuple[Callable[[], Any], Callable[[], Any]]:
        import torch

        copies = (self.workload.batch, 1, self.workload.kv_heads, 1)
        *primals, d_out = (
            torch.tensor(x, device="cuda").bfloat16().repeat(copies).transpose(1, 2) for x in self.samples
        )
        tracked = [x.detach().requires_grad_() for x in primals]

        def both() -> Any:
            out = self.attention(*tracked)
            return out, *torch.autograd.grad(out, tracked, d_out)

        return lambda: self.attention(*primals), both

    def last_sample(self, results: Sequence[Any]) -> list[Any]:
        pairs = zip(results, (self.samples[3], *self.samples[:3]), strict=True)
        return [x.detach().transpose(1, 2)[-1:, :, -sample.shape[2] :].float().cpu() for x, sample in pairs]

    def wait(self, _: Any) -> None:
        import torch

        torch.cuda.synchronize()
