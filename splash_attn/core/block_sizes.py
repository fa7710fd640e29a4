"""Speed settings for every kernel. None of them changes what is computed."""

from __future__ import annotations

import dataclasses
import difflib
import enum
import numbers
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from splash_attn.support import json_files

FORMAT_VERSION = 1
"""Of the tuner's result files and the default tables."""

RESULT_REMEDY = "give a file from `splash-tune --out`"
"""What an error advises when a file is no tuning result."""

_TILE_MULTIPLE = 16
"""The finest tile of keys in any forward kernel. The other sizes may be anything, as in JAX's splash."""

_COMPUTE_SIZES = {
    "block_kv_compute": "block_kv",
    "block_kv_dkv_compute": "block_kv_dkv",
    "block_q_compute": "block_q",
    "block_q_dkv_compute": "block_q_dkv",
}


class QKVLayout(enum.IntEnum):
    """Which of an operand's last two axes is contiguous in the memory that a TPU kernel reads."""

    HEAD_DIM_MINOR = 1
    SEQ_MINOR = 2


class Kernel(enum.StrEnum):
    """Each has its own `BlockSizes` fields, so each is tuned apart."""

    FORWARD = "forward"
    FUSED = "fused"
    DKV = "dkv"
    DQ = "dq"


class KernelFields(NamedTuple):
    """The `BlockSizes` field behind each of a kernel's sizes. A back end reads those that it uses."""

    block_q: str
    block_kv: str
    tile_q: str
    tile_kv: str
    heads: str
    stages: str


_BACKWARD_FIELDS = KernelFields(
    "block_q_dkv",
    "block_kv_dkv",
    "block_q_dkv_compute",
    "block_kv_dkv_compute",
    "heads_per_step_bwd",
    "pipeline_stages_bwd",
)
KERNEL_FIELDS = {
    Kernel.FORWARD: KernelFields(
        "block_q", "block_kv", "block_q_compute", "block_kv_compute", "heads_per_step", "pipeline_stages"
    ),
    Kernel.FUSED: _BACKWARD_FIELDS,
    Kernel.DKV: _BACKWARD_FIELDS,
    Kernel.DQ: _BACKWARD_FIELDS._replace(block_q="block_q_dq", block_kv="block_kv_dq"),
}
LAYOUT_FIELDS = ("q_layout", "k_layout", "v_layout")


@dataclasses.dataclass(frozen=True, repr=False)
class BlockSizes:
    """Tile sizes and layouts. A size left out gets its tuned default.

    A `block_*` size is what one grid step holds, and its `*_compute` size is the inner tile that divides
    it. Plain names serve the forward kernel, `*_dkv` the fused or dk/dv kernel, and `*_dq` the dq kernel,
    which runs only when `use_fused_bwd_kernel` is false. As in JAX, `block_kv_compute` and
    `block_kv_dkv_compute` default to their blocks.
    """

    block_q: int
    block_kv: int
    block_kv_compute: int | None = None
    block_q_dkv: int | None = None
    block_kv_dkv: int | None = None
    block_kv_dkv_compute: int | None = None
    block_q_dq: int | None = None
    block_kv_dq: int | None = None
    use_fused_bwd_kernel: bool = False
    q_layout: QKVLayout = QKVLayout.HEAD_DIM_MINOR
    k_layout: QKVLayout = QKVLayout.HEAD_DIM_MINOR
    v_layout: QKVLayout = QKVLayout.HEAD_DIM_MINOR
    _: dataclasses.KW_ONLY
    block_q_compute: int | None = None
    block_q_dkv_compute: int | None = None
    heads_per_step: int | None = None
    heads_per_step_bwd: int | None = None
    pipeline_stages: int | None = None
    pipeline_stages_bwd: int | None = None

    def __post_init__(self) -> None:
        for field in dataclasses.fields(BlockSizes):
            value = getattr(self, field.name)
            if value is not None or field.default is not None:
                object.__setattr__(self, field.name, _checked(field.name, value))
        for inner in ("block_kv_compute", "block_kv_dkv_compute"):
            if getattr(self, inner) is None:
                object.__setattr__(self, inner, getattr(self, _COMPUTE_SIZES[inner]))
        for inner, outer in _COMPUTE_SIZES.items():
            part, whole = getattr(self, inner), getattr(self, outer)
            if part and whole and whole % part:
                divisors = [size for size in range(128, part, 128) if whole % size == 0]
                fits = max(divisors, default=whole)
                raise ValueError(f"{inner}={part} must divide {outer}={whole}; try {inner}={fits}.")

    @property
    def has_backward_blocks(self) -> bool:
        """Whether every size that the backward pass uses is given."""
        sizes = [self.block_q_dkv, self.block_kv_dkv, self.block_kv_dkv_compute]
        if not self.use_fused_bwd_kernel:
            sizes += [self.block_q_dq, self.block_kv_dq]
        return None not in sizes

    @classmethod
    def get_default(cls) -> BlockSizes:
        """128 everywhere, as in JAX. For speed, pass `block_sizes=None` and get the tuned defaults."""
        return cls(128, 128, 128, 128, 128, 128, 128, 128)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> BlockSizes:
        """Reads a result file of `splash-tune`."""
        result = json_files.read(path, FORMAT_VERSION, RESULT_REMEDY)
        if "calls" in result and "block_sizes" not in result:
            raise ValueError(f"{path} has sizes for several calls; use it with splash_attn.use_tuned.")
        if not isinstance(result.get("block_sizes"), dict):
            raise ValueError(f'{path} has no "block_sizes" object; {RESULT_REMEDY}.')
        with json_files.naming_damage(path, RESULT_REMEDY):
            return cls.from_dict(result["block_sizes"])

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> BlockSizes:
        """The inverse of `to_dict`."""
        names = [field.name for field in dataclasses.fields(cls)]
        for name in values:
            if name not in names:
                closest = difflib.get_close_matches(name[:64], names, n=1, cutoff=0)[0]
                raise ValueError(f"BlockSizes has no field {name!r}; did you mean {closest!r}?")
        for name in ("block_q", "block_kv"):
            if name not in values:
                raise ValueError(f"{name} is missing; try {name}=512.")
        # Some JSON writers have only floats, and save 1024 as 1024.0.
        whole = {name: int(x) for name, x in values.items() if isinstance(x, float) and x.is_integer()}
        return cls(**{**values, **whole})

    def to_dict(self) -> dict[str, Any]:
        """JAX's fields and whichever others are set, with layouts by name, ready for JSON."""
        pairs = [(field, getattr(self, field.name)) for field in dataclasses.fields(self)]
        return {
            field.name: value.name if isinstance(value, QKVLayout) else value
            for field, value in pairs
            if value is not None or not field.kw_only
        }

    def __repr__(self) -> str:
        """Python that rebuilds this value, without the fields left at their defaults."""
        arguments = [
            f"{field.name}={f'QKVLayout.{value.name}' if isinstance(value, QKVLayout) else value}"
            for field in dataclasses.fields(self)
            if (value := getattr(self, field.name)) != field.default
        ]
        return f"{type(self).__name__}({', '.join(arguments)})"


def with_other_backward(sizes: BlockSizes) -> BlockSizes:
    """Split in place of fused, or the reverse, with the backward pass's sizes left to the back end."""
    unset: dict[str, Any] = dict.fromkeys((*KERNEL_FIELDS[Kernel.DKV], *KERNEL_FIELDS[Kernel.DQ]))
    return dataclasses.replace(sizes, use_fused_bwd_kernel=not sizes.use_fused_bwd_kernel, **unset)


def _checked(name: str, value: Any) -> Any:
    """The value in its canonical type, so that equal settings hash and print alike."""
    if name.endswith("_layout"):
        try:
            return QKVLayout[value.upper()] if isinstance(value, str) else QKVLayout(value)
        except (KeyError, ValueError):
            raise ValueError(
                f"{name}={value!r} must be QKVLayout.HEAD_DIM_MINOR or QKVLayout.SEQ_MINOR."
            ) from None
    if name == "use_fused_bwd_kernel":
        if not isinstance(value, numbers.Integral | np.bool_ | None):
            raise ValueError(f"{name}={value!r} must be True or False.")
        return bool(value)
    is_tile = name.startswith("block_")
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise ValueError(f"{name}={value!r} must be a positive integer; try {name}={128 if is_tile else 2}.")
    size = int(value)
    if name in ("block_kv", "block_kv_compute") and size % _TILE_MULTIPLE:
        raise ValueError(
            f"{name}={size} must be a multiple of 128 on a TPU, and of at least {_TILE_MULTIPLE} on a GPU; "
            f"try {name}={max(round(size / 128), 1) * 128}."
        )
    return size
