"""Reads the shardings that a program states, from the module that is being lowered."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import sdy


class Annotation(NamedTuple):
    """An array's shape, the mesh axes that split each dimension, and the size of each mesh axis."""

    shape: tuple[int, ...]
    axes: tuple[tuple[str, ...], ...]
    mesh: dict[str, int]


def read_annotations(module: Any) -> list[Annotation]:
    """The constraints lowered so far, latest first, then the program's arguments, then its results."""
    stated: list[tuple[Any, Any]] = []

    def visit(operation: Any) -> Any:
        if operation.name == "sdy.sharding_constraint":
            stated.append((operation.result.type, operation.attributes["sharding"]))
        elif operation.name != "sdy.sharding_group":
            _check_known(operation.name)
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    symbols = ir.SymbolTable(module.operation)
    stated = [*reversed(stated), *_signature(symbols["main"])]
    return [
        _parse(kind, sharding, symbols) for kind, sharding in stated if isinstance(kind, ir.RankedTensorType)
    ]


def _signature(function: Any) -> Iterator[tuple[Any, Any]]:
    for kinds, name in ((function.type.inputs, "arg_attrs"), (function.type.results, "res_attrs")):
        if name in function.attributes:
            for kind, attributes in zip(kinds, function.attributes[name], strict=True):
                if "sdy.sharding" in attributes:
                    yield kind, attributes["sdy.sharding"]
                else:
                    for number in range(len(attributes)):
                        _check_known(attributes[number].name)


def _check_known(name: str) -> None:
    """Passing over a sharding in a new form would silently replicate the call."""
    if "sharding" in name and jax.config.jax_use_shardy_partitioner:
        raise RuntimeError(
            f"This release of JAX states a sharding as {name!r}, which splash-attn cannot read. "
            "Pass batch_axis_name and head_axis_name, or upgrade splash-attn."
        )


def _parse(kind: Any, attribute: Any, symbols: Any) -> Annotation:
    sharding = sdy.TensorShardingAttr(attribute)
    mesh = sharding.mesh_or_ref
    if isinstance(mesh, ir.FlatSymbolRefAttr):
        mesh = symbols[mesh.value].attributes["mesh"]
    dimensions = map(sdy.DimensionShardingAttr, sharding.dimension_shardings)
    return Annotation(
        tuple(kind.shape),
        tuple(tuple(sdy.AxisRefAttr(axis).name for axis in dimension.axes) for dimension in dimensions),
        {axis.name: axis.size for axis in map(sdy.MeshAxisAttr, sdy.MeshAttr(mesh).axes)},
    )
