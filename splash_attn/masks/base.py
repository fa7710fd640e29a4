"""`Mask`, and the masks that are made of arrays or of other masks."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import numpy as np

from splash_attn.masks.frozen import Runs, scan
from splash_attn.masks.pattern import Band, FixedMask
from splash_attn.support.checks import integer


class Mask:
    """Which (query, key) pairs attend. A subclass defines `shape` and `mask[query_slice, key_slice]`."""

    @property
    def shape(self) -> tuple[int, ...]:
        raise NotImplementedError(f"{type(self).__name__} must define `shape`.")

    def __getitem__(self, idx: Any) -> np.ndarray:
        raise NotImplementedError(f"{type(self).__name__} must define `__getitem__`.")

    def __bool__(self) -> bool:
        raise NotImplementedError(
            "A mask has no truth value. Combine masks with & and |, not `and` and `or`."
        )

    def __or__(self, other: Mask) -> Mask:
        return LogicalOr(self, other)

    def __and__(self, other: Mask) -> Mask:
        return LogicalAnd(self, other)

    def _freeze(self) -> FixedMask:
        if len(self.shape) != 2:
            raise ValueError(f"Expected one head's mask, [q_len, kv_len], but its shape is {self.shape}.")
        q_len, kv_len = self.shape
        return scan((q_len, kv_len), lambda rows: self[rows, 0:kv_len])


class ComparedByParts(Mask):
    """Equal masks share a trace of `jit`, so a subclass that replaces `__getitem__` equals only itself."""

    def _parts(self) -> tuple[Any, ...]:
        raise NotImplementedError

    def _is_as_built(self) -> bool:
        """The parts describe their own class's `__getitem__`, so they are void if a subclass has another."""
        author = next(cls for cls in type(self).__mro__ if "_parts" in vars(cls))
        return type(self).__getitem__ is getattr(author, "__getitem__", None)

    def __eq__(self, other: Any) -> bool:
        is_comparable = type(other) is type(self) and self._is_as_built()
        return self is other or (is_comparable and self._parts() == other._parts())

    def __hash__(self) -> int:
        return hash(self._parts())


@dataclasses.dataclass(frozen=True, eq=False)
class FullMask(ComparedByParts):
    """Every query sees every key."""

    _shape: tuple[int, int]

    def __post_init__(self) -> None:
        object.__setattr__(self, "_shape", checked_shape(self._shape))

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    def __getitem__(self, idx: Any) -> np.ndarray:
        return np.ones([len(axis) for axis in positions(idx, self.shape)], bool)

    def _freeze(self) -> FixedMask:
        if type(self).__getitem__ is not FullMask.__getitem__:
            return super()._freeze()
        return Runs.of_band(Band(), np.arange(self.shape[0]), self.shape[1])

    def _parts(self) -> tuple[Any, ...]:
        return self.shape


@dataclasses.dataclass(eq=False)
class NumpyMask(ComparedByParts):
    """A boolean `[q_len, kv_len]` array."""

    array: np.ndarray

    def __post_init__(self) -> None:
        if isinstance(self.array, jax.core.Tracer):
            raise TypeError("NumpyMask's array cannot be traced. Pass the array itself as the mask.")
        self.array = np.asarray(self.array)
        if self.array.ndim != 2 or self.array.dtype != bool:
            given = f"{self.array.dtype}{list(self.array.shape)}"
            raise ValueError(f"NumpyMask's array must be bool[q_len, kv_len], but it is {given}.")

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    def __getitem__(self, idx: Any) -> np.ndarray:
        return self.array[idx]

    def _parts(self) -> tuple[Any, ...]:
        return self.shape, np.packbits(self.array).tobytes()


@dataclasses.dataclass(eq=False)
class _Combination(ComparedByParts):
    left: Mask
    right: Mask
    _combine: ClassVar[Callable[[Any, Any], Any]]

    def __post_init__(self) -> None:
        for side in (self.left, self.right):
            if not is_mask(side):
                raise TypeError(
                    f"& and | take fixed masks, not {type(side).__name__}. Wrap an array in NumpyMask, "
                    "or say the rest with is_causal, local_window_size or mask_mod."
                )
        if tuple(self.left.shape) != tuple(self.right.shape):
            raise ValueError(f"Masks of shapes {self.left.shape} and {self.right.shape} cannot be combined.")

    @property
    def shape(self) -> tuple[int, ...]:
        return self.left.shape

    def __getitem__(self, idx: Any) -> np.ndarray:
        return type(self)._combine(self.left[idx], self.right[idx])

    def _parts(self) -> tuple[Any, ...]:
        return self.left, self.right

    def _freeze(self) -> FixedMask:
        is_as_built = len(self.shape) == 2 and type(self).__getitem__ is _Combination.__getitem__
        if not (is_as_built and isinstance(self.left, Mask) and isinstance(self.right, Mask)):
            return super()._freeze()
        combine, left, right = type(self)._combine, self.left._freeze(), self.right._freeze()
        if isinstance(left, Runs) and isinstance(right, Runs):
            return combine(left, right)
        return scan(left.shape, lambda rows: combine(left[rows, :], right[rows, :]))


class LogicalOr(_Combination):
    """`left | right`."""

    _combine = operator.or_


class LogicalAnd(_Combination):
    """`left & right`."""

    _combine = operator.and_


@dataclasses.dataclass(eq=False)
class MultiHeadMask(ComparedByParts):
    """One mask for each query head."""

    masks: Sequence[Mask]

    def __post_init__(self) -> None:
        if not isinstance(self.masks, Sequence) or not self.masks:
            raise ValueError("MultiHeadMask's masks must be a list with one mask for each head.")
        for mask in self.masks:
            if not is_mask(mask) or len(mask.shape) != 2:
                raise ValueError(
                    f"MultiHeadMask's masks must each be one head's Mask, not {type(mask).__name__}."
                )
            if tuple(mask.shape) != tuple(self.masks[0].shape):
                raise ValueError(
                    f"MultiHeadMask's masks differ in shape: {self.masks[0].shape} and {mask.shape}."
                )

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.masks), *self.masks[0].shape)

    def __getitem__(self, idx: Any) -> np.ndarray:
        if not isinstance(idx, tuple) or len(idx) != 3:
            raise NotImplementedError(f"Index a MultiHeadMask as [heads, query slice, key slice], not {idx}.")
        if isinstance(idx[0], slice):
            return np.stack([mask[idx[1:]] for mask in self.masks[idx[0]]])
        return self.masks[idx[0]][idx[1:]]

    def _parts(self) -> tuple[Any, ...]:
        return tuple(self.masks)


def is_mask(value: object) -> bool:
    """True for our masks, and for those of JAX's splash package and its forks, such as tokamax's."""
    return isinstance(value, Mask) or any(map(is_from_splash_package, type(value).__mro__))


def is_from_splash_package(cls: type) -> bool:
    return cls.__module__.rpartition(".")[2] == "splash_attention_mask"


def checked_shape(shape: Any) -> tuple[int, int]:
    if not isinstance(shape, Sequence) or len(shape) != 2:
        raise ValueError(f"A mask's shape must be (q_len, kv_len), but it is {shape!r}.")
    return integer("q_len in a mask's shape", shape[0], 1), integer("kv_len in a mask's shape", shape[1], 1)


def positions(idx: Any, shape: tuple[int, ...]) -> list[np.ndarray]:
    """The queries and the keys that `mask[idx]` asks for."""
    if not isinstance(idx, tuple) or len(idx) != 2 or not all(isinstance(part, slice) for part in idx):
        raise NotImplementedError(f"Index a mask with two slices, as in mask[:8, :], not with {idx}.")
    return [np.arange(*part.indices(length), dtype=np.int32) for part, length in zip(idx, shape, strict=True)]


def _fill_slice(inp_slice: slice, size: int) -> slice:
    """The slice with its `start` and `stop` spelled out. MaxText's masks call JAX's helper of this name."""
    start, stop, step = inp_slice.indices(size)
    if step != 1:
        raise ValueError(f"This mask takes slices with a step of 1, not {inp_slice}.")
    return slice(start, stop)
