"""The masks of JAX's splash package, and of its forks in tokamax and MaxText, as ours."""

from __future__ import annotations

from typing import Any

import numpy as np

from splash_attn.masks import base, computable
from splash_attn.masks.base import LogicalAnd, LogicalOr, Mask, MultiHeadMask


class View(Mask):
    """Reads any object that slices like a mask, or one head of it."""

    def __init__(self, source: Any, head: tuple[int, ...] = ()) -> None:
        self._source, self._head = source, head

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._source.shape[len(self._head) :])

    def __getitem__(self, idx: Any) -> np.ndarray:
        return self._source[(*self._head, *idx)]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, View) and self._head == other._head and self._source is other._source


def adopt(mask: Any) -> Mask:
    """Replaces their built-in masks with ours of the same name. A subclass is read pair by pair."""
    kind = type(mask)
    # In these packages, a mask class means what ours of the same name does.
    if base.is_from_splash_package(kind) and kind.__module__.startswith(("jax.", "tokamax.", "maxtext.")):
        kind = getattr(computable, kind.__name__, None) or getattr(base, kind.__name__, kind)
    if issubclass(kind, MultiHeadMask) and kind.__getitem__ is MultiHeadMask.__getitem__:
        adopted = {id(head): adopt(head) for head in mask.masks}
        return MultiHeadMask([adopted[id(head)] for head in mask.masks])
    if kind in (LogicalAnd, LogicalOr):
        return kind(adopt(mask.left), adopt(mask.right))
    if isinstance(mask, Mask):
        return mask
    if kind is base.FullMask:
        return kind(mask.shape)
    if issubclass(kind, computable.IntervalMask) and mask.mask_function.__module__ == type(mask).__module__:
        ours = kind(mask.shape, **{name: getattr(mask, name) for name in kind._parameters})
        ours.q_sequence, ours.kv_sequence = mask.q_sequence, getattr(mask, "kv_sequence", None)
        return ours
    return View(mask)
