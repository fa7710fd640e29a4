"""The program around the kernels: its arguments and results, and a producer's projections."""

from __future__ import annotations

import math
from typing import Any

import jax

from splash_attn.core.block_sizes import QKVLayout
from tuner.offline.model.call import Call
from tuner.workload import producers

_MATMUL_UTILISATION = 0.85


def argument_and_result_bytes(call: Call) -> int:
    constants = sum(map(_nbytes, jax.tree.leaves(call.attention.constants())))
    constants += 0 if call.forward_only else sum(map(_nbytes, call.attention.inputs.differentiated.terms))
    pools = {
        name: _nbytes(x.pool) * (not x.latent_dim) // x.interleaved[1]
        for name, x in call.attention.pages.items()
    }
    differentiated = sum(pools.get(name, array.nbytes()) for name, array in call.arrays.items())
    if call.producer in producers.PROJECTING:
        arrays, result = producers.layer_shapes(call.attention)
        differentiated = sum(map(_nbytes, [*arrays.values(), result]))
    if "rope" in call.producer:
        constants += sum(map(_nbytes, producers.rotation_shapes(call.attention).values()))
    return constants + differentiated * (1 if call.forward_only else 2)


def temp_bytes(call: Call) -> int:
    """Behind a producer, q, k, v, the output and their gradients are temporaries, perhaps all at once."""
    if call.producer not in producers.PROJECTING:
        return 0
    sizes = {name: array.nbytes(QKVLayout.HEAD_DIM_MINOR) for name, array in call.arrays.items()}
    before_rotation = sizes["q"] + sizes["k"] if "rope" in call.producer else 0
    return (sum(sizes.values()) + before_rotation) * (1 if call.forward_only else 2)


def producer_ms(call: Call) -> float:
    if call.producer not in producers.PROJECTING:
        return 0.0
    attention, tpu = call.attention, call.tpu
    width = attention.problem.q_heads * attention.problem.head_dim
    macs = width * sum(array.planes * array.length * array.dim for array in call.arrays.values())
    matmul_ms = macs / (_MATMUL_UTILISATION * tpu.cores * tpu.matrix_macs_per_cycle * tpu.clock_hz) * 1e3
    sweeps = producers.PROJECTING.index(call.producer)  # RoPE, then the norm, each read and write q and k.
    sweep_ms = call.transfer_ms(2 * sweeps * (call.arrays["q"].nbytes() + call.arrays["k"].nbytes()))
    return matmul_ms + sweep_ms if call.forward_only else 3 * matmul_ms + 2 * sweep_ms


def _nbytes(array: Any) -> int:
    return math.prod(array.shape) * array.dtype.itemsize
