"""Turns an `Inputs` into JSON's types and back, whatever operands it holds. Nothing in a file is ever run."""

from __future__ import annotations

import base64
import enum
import inspect
import math
import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from splash_attn.core import inputs, storage
from splash_attn.inspect import mask_samples
from splash_attn.masks import frozen, pattern
from splash_attn.pair_functions import program, terms
from splash_attn.scoring import dropout, scales, scoring
from splash_attn.support import json_files
from splash_attn.support.text import one_line

_CLASSES: dict[str, Any] = {
    name: cls
    for module in (inputs, storage, frozen, pattern, program, terms, dropout, scales, scoring, mask_samples)
    for name, cls in inspect.getmembers(module, inspect.isclass)
    if cls.__module__ == module.__name__
} | {"Precision": jax.lax.Precision}
_LATER_FIELDS = {"Scoring": ("is_invariant", "scales", "rounded_from", "unrounded")}
"""Fields added since version 0.2, which are left out unless they are set. A recorded call's encoding is part
of its stored studies' names, so writing them would lose those studies."""


def encode(value: Any) -> Any:
    """NumPy arrays keep their values. Of any other array, only the type is kept."""
    kind = type(value).__name__
    if isinstance(value, enum.Enum):
        return {"enum": kind, "name": value.name}
    if isinstance(value, np.generic):
        return encode(value.item())
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if isinstance(value, str):
        return one_line(value, 1000)
    if value is None or isinstance(value, bool | int | float):
        return value
    if type(value) is tuple:
        return [encode(item) for item in value]
    if isinstance(value, np.ndarray | jax.ShapeDtypeStruct):
        described = {"dtype": value.dtype.name, "shape": list(value.shape)}
        if isinstance(value, np.ndarray):
            described["zlib"] = base64.b64encode(zlib.compress(value.tobytes(), 1)).decode()
        return described
    return {"class": kind, "arguments": {name: encode(x) for name, x in _arguments(value).items()}}


def decode(value: Any) -> Any:
    match value:
        case list():
            return tuple(map(decode, value))
        case {"enum": kind, "name": name}:
            return _CLASSES[kind][name]
        case {"float": text}:
            return float(text)
        case {"dtype": dtype, "shape": shape, "zlib": text}:
            size = math.prod(map(int, shape)) * jnp.dtype(dtype).itemsize
            content = zlib.decompressobj().decompress(base64.b64decode(text), max(size, 0) + 1)
            return np.frombuffer(content, jnp.dtype(dtype)).reshape(shape)
        case {"dtype": dtype, "shape": shape}:
            return jax.ShapeDtypeStruct(tuple(shape), jnp.dtype(dtype))
        case {"class": kind, "arguments": dict(arguments)}:
            return _CLASSES[kind](**{name: decode(x) for name, x in arguments.items()})
        case str():
            json_files.check_name(value)
        case dict():
            raise ValueError(f"an object with the keys {sorted(value)} is not understood")
    return value


def _arguments(value: Any) -> dict[str, Any]:
    """Those that build it again."""
    if _CLASSES.get(type(value).__name__) is not type(value):
        raise TypeError(f"a {type(value).__name__} has no form in JSON")
    if isinstance(value, frozen.Runs):
        return {"start": value.start, "stop": value.stop, "kv_len": value.shape[1]}
    fields = {name: getattr(value, name) for name in inspect.signature(type(value)).parameters}
    later = _LATER_FIELDS.get(type(value).__name__, ())
    return {name: x for name, x in fields.items() if name not in later or not (x is None or x is False)}
