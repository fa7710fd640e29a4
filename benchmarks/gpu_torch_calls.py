"""The PyTorch peers on a GPU. Each is given the mask in the form that it runs fastest."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import attention, functional

from benchmarks.gpu_report import FLASH_ATTENTION_2, FLASH_ATTENTION_4
from benchmarks.gpu_samples import Unsupported, checked_part, copies, laid_out
from benchmarks.workloads import Workload

type Attention = Callable[..., Any]
"""Takes q, k and v as `[batch, seq, heads, dim]`, and any bias."""


def _flash_attention_4(w: Workload) -> Attention:
    if w.prefix or w.bias or w.dropout or w.dtype == "float32":
        raise Unsupported("no bias, dropout or float32, and not timed with a prefix")
    from flash_attn.cute.interface import flash_attn_func, flash_attn_varlen_func

    options: dict[str, Any] = {"causal": w.causal, "softcap": w.soft_cap or 0.0}
    options |= {"deterministic": True} if w.repeatable else {}
    options |= {"window_size": (w.window - 1, 0)} if w.window else {}
    options |= _alibi_in_cute(w.q_heads) if w.alibi else {}
    if w.is_latent:
        raise Unsupported("its latent attention needs a Blackwell card")
    if w.page_size:
        options |= {"page_table": _on_gpu(w.page_table()), "max_seqlen_k": w.kv_len}
        options |= {"cu_seqlens_q": _on_gpu(w.query_starts()), "max_seqlen_q": w.seq} if w.queries else {}
    if w.padded or w.page_size:
        lengths = _on_gpu(w.key_lengths())
        return lambda *qkv: flash_attn_varlen_func(*qkv, seqused_k=lengths, **options)[0]
    if w.documents is None:
        return lambda *qkv: flash_attn_func(*qkv, **options)[0]
    starts, longest = _on_gpu(np.cumsum((0, *w.documents * w.batch), dtype=np.int32)), max(w.documents)
    options |= {
        "cu_seqlens_q": starts,
        "cu_seqlens_k": starts,
        "max_seqlen_q": longest,
        "max_seqlen_k": longest,
    }
    return lambda *qkv: flash_attn_varlen_func(*(x.flatten(0, 1) for x in qkv), **options)[0].unflatten(
        0, (w.batch, w.seq)
    )


def _flash_attention_2(w: Workload) -> Attention:
    """As PyTorch builds it, which leaves out its soft cap and ALiBi."""
    if w.soft_cap or w.alibi or w.prefix or w.bias or w.head_dim > 256 or w.dtype == "float32":
        raise Unsupported("no soft cap, ALiBi, prefix, bias, float32 or heads over 256")
    if w.padded and not w.forward_only:
        raise Unsupported("its backward pass takes no lengths")
    options: dict[str, Any] = {"window_size_left": w.window - 1, "window_size_right": 0} if w.window else {}
    options |= {"seqused_k": _on_gpu(w.key_lengths())} if w.padded else {}
    lengths = (w.documents or (w.seq,), w.documents or (w.kv_len,))
    starts = [_on_gpu(np.cumsum((0, *row * w.batch), dtype=np.int32)) for row in lengths]
    is_ragged = bool(w.documents or w.padded)

    def flash(q: Any, k: Any, v: Any) -> Any:
        v = functional.pad(v, (0, w.head_dim - w.head_dim_v)) if w.head_dim_v < w.head_dim else v
        arrays = [*(x.flatten(0, 1) for x in (q, k, v)), *starts] if is_ragged else [q, k, v, None, None]
        out, *_ = torch.ops.aten._flash_attention_forward(
            *arrays, *map(max, lengths), w.dropout, w.causal, False, **options
        )
        return out.view(q.shape)[..., : w.head_dim_v] if is_ragged or w.head_dim_v < w.head_dim else out

    return flash


def _alibi_in_cute(heads: int) -> dict[str, Any]:
    from cutlass import Float32, cute

    @cute.jit
    def score_mod(score, batch, head, q_idx, kv_idx, seqlen_info, aux_tensors):  # type: ignore[no-untyped-def]
        slope = cute.math.exp2((head.to(Float32) + 1.0) * (-8 / heads), fastmath=True)
        return score + slope * (kv_idx - q_idx).to(Float32)

    @cute.jit
    def score_mod_bwd(gradient, score, batch, head, q_idx, kv_idx, seqlen_info, aux_tensors):  # type: ignore[no-untyped-def]
        return gradient

    return {"score_mod": score_mod, "score_mod_bwd": score_mod_bwd}


def _sdpa(backends: list[Any], w: Workload) -> Attention:
    if w.window or w.documents or w.soft_cap or w.padded or w.prefix or w.alibi:
        raise Unsupported("only causal and full masks")
    if _BACKEND.CUDNN_ATTENTION not in backends and not (w.bias or w.head_dim > 256 or w.dtype == "float32"):
        raise Unsupported("it would run FlashAttention-2, which is timed by itself")
    # Past 256 only the memory-efficient kernel runs, and it has no GQA.
    repeats = w.q_heads // w.kv_heads if w.head_dim > 256 else 1

    def sdpa(q: Any, k: Any, v: Any, *bias: Any) -> Any:
        if repeats > 1:
            k, v = (x.repeat_interleave(repeats, 1) for x in (k, v))
        with attention.sdpa_kernel(backends):
            return functional.scaled_dot_product_attention(
                q, k, v, *bias, dropout_p=w.dropout, is_causal=w.causal, enable_gqa=k.shape[1] < w.q_heads
            )

    return _heads_first(sdpa)


def _flex(w: Workload) -> Attention:
    if not w.is_for_flex_attention:
        raise Unsupported("only timed with padding, a prefix or ALiBi")
    from torch.nn.attention import flex_attention

    lengths, prefixes, slopes = map(_on_gpu, (w.key_lengths(), w.prefix_lengths(), w.slopes()))

    def attends(batch: Any, head: Any, query: Any, key: Any) -> Any:
        if w.padded:
            return key < lengths[batch]
        return (key <= query) | (key < prefixes[batch]) if w.prefix else key <= query

    def alibi(score: Any, batch: Any, head: Any, query: Any, key: Any) -> Any:
        return score + slopes[head] * (key - query)

    blocks = flex_attention.create_block_mask(attends, w.batch, None, w.seq, w.kv_len)
    compiled = torch.compile(flex_attention.flex_attention, dynamic=False)
    return _heads_first(
        functools.partial(compiled, score_mod=alibi if w.alibi else None, block_mask=blocks, enable_gqa=True)
    )


def _heads_first(function: Attention) -> Attention:
    return lambda *arrays: function(*(x.transpose(1, 2) for x in arrays[:3]), *arrays[3:]).transpose(1, 2)


def _on_gpu(array: np.ndarray) -> Any:
    return torch.tensor(array, device="cuda")


_BACKEND = attention.SDPBackend
LIBRARIES: dict[str, Callable[[Workload], Attention]] = {
    FLASH_ATTENTION_4: _flash_attention_4,
    FLASH_ATTENTION_2: _flash_attention_2,
    "cuDNN (PyTorch)": functools.partial(_sdpa, [_BACKEND.CUDNN_ATTENTION]),
    "SDPA": functools.partial(_sdpa, [_BACKEND.FLASH_ATTENTION, _BACKEND.EFFICIENT_ATTENTION]),
    "FlexAttention": _flex,
}


class Calls:
    def __init__(self, library: str, workload: Workload, samples: Sequence[np.ndarray]) -> None:
        self.attention, self.workload, self.samples = LIBRARIES[library](workload), workload, samples
        for call in self.on_device().values():  # Compiles.
            wait(call())
        del call
        torch.cuda.empty_cache()

    def on_device(self) -> dict[str, Callable[[], Any]]:
        dtype, pairs = (
            getattr(torch, self.workload.dtype),
            zip(self.samples, copies(self.workload), strict=True),
        )
        repeated = _swap_bias([_on_gpu(x).to(dtype).repeat(times) for x, times in pairs])
        d_out, *primals = laid_out(self.workload, repeated)
        tracked = [x.detach().requires_grad_() for x in primals]

        def both() -> list[Any]:
            out = self.attention(*tracked)
            return [out, *torch.autograd.grad(out, tracked, d_out)]

        forward: dict[str, Callable[[], Any]] = {"forward": lambda: [self.attention(*primals)]}
        return forward if self.workload.forward_only else forward | {"both": both}

    def checked_parts(self, results: list[Any]) -> list[np.ndarray]:
        return [checked_part(self.workload, x.detach().float()).cpu().numpy() for x in _swap_bias(results)]


def _swap_bias(arrays: list[Any]) -> list[Any]:
    """A bias has its heads before its queries, unlike the other arrays."""
    return [*arrays[:4], *(bias.transpose(1, 2).contiguous() for bias in arrays[4:])]


def wait(_: Any) -> None:
    torch.cuda.synchronize()


take_turn = torch.cuda.empty_cache


def kernel_milliseconds(run: Callable[[], None]) -> float:
    """The sum over the kernels that `run` launches."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run()
    events = profile.profiler.kineto_results.events()
    return (
        sum(event.duration_ns() for event in events if event.device_type() == torch.autograd.DeviceType.CUDA)
        / 1e6
    )
