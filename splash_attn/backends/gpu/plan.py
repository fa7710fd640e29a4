"""How one kernel divides a call into tiles. Each architecture adds what that takes of its hardware."""

from __future__ import annotations

import abc
import dataclasses
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from splash_attn.backends.gpu.fragments import ROWS, WIDEST
from splash_attn.backends.gpu.mods.features import Features
from splash_attn.backends.gpu.smem import PANEL, Matrix
from splash_attn.backends.tile.tangents import Moving
from splash_attn.core.backend import Kernel, Problem
from splash_attn.core.block_sizes import KERNEL_FIELDS, BlockSizes
from splash_attn.core.chips import GPUS
from splash_attn.core.problem import EightBits
from splash_attn.support.rounding import round_up, tile_count

DIM_MULTIPLE = 8
"""Asynchronous copies need rows that start every 16 bytes."""
_ALIGNMENT = 1024
_BARRIER_BYTES = 512
_PARTS = {"DEFAULT": 1, "HIGH": 2, "HIGHEST": 3}

FIELDS = {
    kernel: (
        fields.block_q,
        fields.block_kv,
        fields.heads if kernel in (Kernel.FORWARD, Kernel.FUSED) else None,
        None if kernel == Kernel.DQ else fields.stages,
    )
    for kernel, fields in KERNEL_FIELDS.items()
}
"""The `BlockSizes` fields that give each kernel's `block_q`, `block_kv`, `heads` and `stages`."""


@dataclasses.dataclass(frozen=True)
class Plan(abc.ABC):
    """A kernel keeps one operand's tile resident, and streams the other's through `stages` slots."""

    kernel: Kernel
    block_q: int
    block_kv: int
    heads: int
    """The query heads in one work item."""
    head_dim: int
    head_dim_v: int
    dtype: str
    """Of the products' operands, which is 16 bits wide."""
    parts: int
    """How many of those stand for one of the call's values: up to three for a float32."""
    result_dtype: str
    features: Features
    chip: str
    multiprocessors: int
    keys_per_query: int
    partial_results: bool = False
    """Whether the results are float32, to be added to or merged with those of other items."""
    splits: int = 1
    """The work items that share the steps of one row of tiles."""
    adds_in_turn: bool = False
    """Whether the fused kernel sums in a fixed order: dq from the first tile of keys to the last."""
    lanes: float = 1
    """With `adds_in_turn`, about how many sets of heads should run side by side, so that few items wait."""
    pairs_rows: bool = False
    """Whether a block follows a long causal row of keys with a short one, in step with the other blocks."""
    passes_weights: bool = False
    """Where one warpgroup sums dv and another dk, whether dv's passes on its weights, to save a product."""
    stages: int = 1
    sums_delta: bool = False
    """Whether the kernel also reads the output, to spare the pass that would find `delta`."""
    is_training: bool = False
    """Whether a backward pass will find `delta` from the forward kernel's output."""
    page_size: int | None = None
    is_latent: bool = False
    """Whether the values are read from the keys' own tiles."""
    is_invariant: bool = False
    eight_bits: tuple[EightBits | None, ...] = (None, None, None)
    """Of q, k and v, in the forward kernel."""
    moving: Moving = Moving()  # noqa: RUF009
    """The forward kernel's operands that come with a tangent."""
    interpret: Any = False
    cost_estimate: Any = None

    @classmethod
    def of(cls, kernel: Kernel, sizes: BlockSizes, problem: Problem, chip: str, **options: Any) -> Self:
        block_q, block_kv, heads, stages = (getattr(sizes, name) if name else 0 for name in FIELDS[kernel])
        heads = heads or cls.default_heads(kernel, block_q, problem)
        shape = block_q, block_kv, heads, padded_dim(problem.head_dim), padded_dim(problem.head_dim_v)
        dtype = "bfloat16" if problem.dtype == "float32" else problem.dtype
        features = Features.of(kernel, problem, with_tangents=options.get("moving", Moving()).terms)
        options["multiprocessors"] = options.get("multiprocessors") or GPUS[chip].multiprocessors
        options |= {
            name: getattr(problem, name)
            for name in ("keys_per_query", "page_size", "is_latent", "is_invariant")
        }
        options |= {"eight_bits": problem.eight_bits} if kernel == Kernel.FORWARD else {}
        plan = cls(kernel, *shape, dtype, parts_of(problem), problem.dtype, features, chip, **options)
        return plan.completed(problem, stages)

    @classmethod
    def default_heads(cls, kernel: Kernel, block_q: int, problem: Problem) -> int:
        return problem.group if kernel in (Kernel.FUSED, Kernel.DKV) else 1

    @classmethod
    @abc.abstractmethod
    def invariant_block_kv(cls, problem: Problem) -> int:
        """The forward kernel's, which orders its sums. It must suit any mask, length and page size."""

    @abc.abstractmethod
    def completed(self, problem: Problem, stages: int | None) -> Self:
        """With the architecture's own choices, and as much buffering as there is room for."""

    @abc.abstractmethod
    def obstacle(self) -> str | None:
        """Any reason but shared memory why it cannot run, worded to follow "these block sizes"."""

    @abc.abstractmethod
    def buffers(self) -> dict[str, Any]:
        """The kernel's shared memory."""

    @property
    @abc.abstractmethod
    def warpgroups(self) -> int:
        """Those that compute scores."""

    def reshaped(self, problem: Problem, stages: int | None, **changes: Any) -> Self:
        """With these changes, for which the architecture makes its choices anew."""
        kept: dict[str, Any] = {field.name: getattr(self, field.name) for field in dataclasses.fields(Plan)}
        kept.update(changes, stages=1)
        return type(self)(**kept).completed(problem, stages)

    def in_splits(self, splits: int) -> Self:
        return dataclasses.replace(self, splits=splits, partial_results=True, result_dtype="float32")

    def grown(self, **changes: Any) -> Self:
        """With these changes, if shared memory has room for them."""
        grown = dataclasses.replace(self, **changes)
        return grown if grown.shared_bytes <= self.shared_limit else self

    def matrices(self, *shape: int, stored_as: EightBits | None = None, dtype: str | None = None) -> Matrix:
        """The scratch type of the products' operands, or of tiles as they are stored."""
        dtype = stored_as.dtype if stored_as else dtype or self.dtype
        return Matrix.of(shape, dtype, parts=self.parts, interpret=self.interpret)

    def scale_vectors(self) -> list[Any]:
        """The scratch types of a tile's scales, for k and for v, where each key has its own."""
        vectors = plgpu.SMEM((self.stages, self.block_kv), jnp.float32)
        k, v = (vectors if x and x.is_scaled_by_token else None for x in self.eight_bits[1:])
        return [k, None if self.is_latent else v]

    @property
    def shared_bytes(self) -> int:
        sizes = (math.prod(b.shape) * jnp.dtype(b.dtype).itemsize for b in jax.tree.leaves(self.buffers()))
        return sum(round_up(size, _ALIGNMENT) for size in sizes) + _BARRIER_BYTES

    @property
    def shared_limit(self) -> int:
        return GPUS[self.chip].shared_kib * 1024

    @property
    def cached_bytes(self) -> int:
        """How much of the streamed operands the running items can count on finding in L2."""
        return 24 * 2**20  # About half of an H100's, each half of which keeps its own copy of what it reads.

    @property
    def weights_dtype(self) -> str:
        """Of the product with the values. 8 bits widen to float16 four times as fast as to bfloat16."""
        v = self.eight_bits[2]
        return "float16" if v and not (v.is_scaled_by_token or self.is_latent) else self.dtype

    @property
    def is_exact(self) -> bool:
        """Whether logits are rounded as plain attention rounds them, and no function is approximated."""
        return self.parts > 1

    @property
    def has_remainder(self) -> bool:
        """Whether the logsumexp comes with what rounding it lost."""
        return self.is_exact or self.features.program is not None

    @property
    def descends(self) -> bool:
        """Whether a row visits its keys from last to first. Functions such as ALiBi favour the nearest, so
        that finds the row max at once, where the other way would raise it at every tile."""
        return False

    @property
    def tracks_rounding(self) -> bool:
        """Whether the forward kernel keeps a `softmax.Rounding`."""
        return False

    @property
    def weight_gain(self) -> float:
        """What the backward kernels' weights are multiplied by, and so their sums divided by."""
        return 1.0

    @property
    def width(self) -> int:
        """Of a warpgroup's tile of scores: the length of a streamed tile."""
        return self.block_q if self.holds_keys else self.block_kv

    @property
    def holds_keys(self) -> bool:
        return self.kernel in (Kernel.FUSED, Kernel.DKV)

    @property
    def result_dims(self) -> tuple[int, ...]:
        if self.holds_keys:
            return self.head_dim, self.head_dim_v
        return (self.head_dim if self.kernel == Kernel.DQ else self.head_dim_v,)

    @property
    def outputs(self) -> int:
        """How many the forward kernel sums: the second is the first's tangent."""
        return 1 + any(self.moving)

    @property
    def column_groups(self) -> int:
        """Into how many a wide result is cut. Each computes the scores for itself: as a warpgroup of its own
        in a kernel that holds queries, and as a work item of its own in one that holds keys."""
        return tile_count(max(self.result_dims) * self.outputs, WIDEST)

    def group_width(self, dim: int) -> int:
        return dim if self.column_groups == 1 else round_up(tile_count(dim, self.column_groups), PANEL)

    @property
    def row_blocks(self) -> int:
        """The resident tile's blocks of 64 rows."""
        return (self.block_kv if self.holds_keys else self.heads * self.block_q) // ROWS

    @property
    def pages_per_tile(self) -> int:
        return max(self.block_kv // (self.page_size or self.block_kv), 1)

    @property
    def statistics(self) -> int:
        """How many numbers the backward kernels read for each query."""
        return 4 if self.has_remainder else 2  # An even count keeps each slot on a multiple of 128 bytes.


def padded_dim(dim: int) -> int:
    return round_up(dim, DIM_MULTIPLE)


def parts_of(problem: Problem) -> int:
    return _PARTS[problem.precision] if problem.dtype == "float32" else 1


def heads_to_pack(problem: Problem, most: int) -> int:
    """The most query heads, up to `most`, that can share their keys and their schedule."""
    if problem.mask_varies_by_head:
        return 1
    return max(heads for heads in range(1, max(most, 1) + 1) if problem.group % heads == 0)
