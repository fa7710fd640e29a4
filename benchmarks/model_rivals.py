"""The configurations that a chip's own winner is compared with."""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any

from benchmarks.model_data import Row
from splash_attn import QKVLayout
from splash_attn.core.backend import Kernel
from splash_attn.core.block_sizes import LAYOUT_FIELDS
from tuner.libraries.fields import block, form, inner_tile
from tuner.search.space import space_of


def with_other_blocks(row: Row, every_field: bool = False) -> list[Row]:
    """What the tuner would choose among, in the winner's layouts.

    Unless `every_field`, only in the fields that the chip's search had too. None had stacked heads, and that
    of tokamax's `dot_product_attention` had neither the diagonal's skips nor `dq_reduction_steps`.
    """
    library, model, (kernel,) = row.programs.library, row.model, row.kernels
    is_plain = row.source == "tokamax_dpa_op" and not every_field
    left_out = {"band skip"} if row.programs.attention.problem.has_dropout else set()
    left_out |= {"diagonal skip", "band skip"} if is_plain else set()
    left_out |= set() if every_field else {"stacked heads"}
    layouts = {name: getattr(row.sizes, name) for name in LAYOUT_FIELDS}
    starts = [dataclasses.replace(x, **layouts) for x in library.starts() if form(x) not in left_out]
    return [
        dataclasses.replace(row, sizes=sizes)
        for start in starts
        for sizes in space_of(library, kernel, start).configurations
        if model.is_clear_of_vmem_limit(kernel, sizes)
        and not (is_plain and vars(sizes)["dq_reduction_steps"])
    ]


def with_other_layouts(row: Row) -> list[Row]:
    """The chips' searches of the backward pass kept to one."""
    if row.only != Kernel.FORWARD:
        return [row]
    choices: list[dict[str, Any]] = [
        dict(zip(LAYOUT_FIELDS, layouts, strict=True)) for layouts in itertools.product(QKVLayout, repeat=3)
    ]
    return [dataclasses.replace(row, sizes=dataclasses.replace(row.sizes, **each)) for each in choices]


def beaten(row: Row) -> list[Row]:
    """Those that the chip's search is sure to have tried, to judge by tokamax's source, and found slower."""
    library, pattern, (kernel,) = row.programs.library, row.programs.attention.pattern, row.kernels

    def was_tried(sizes: Any) -> bool:
        sides = zip(block(kernel, sizes), (pattern.q_len, pattern.kv_len), strict=True)
        steps = 3 if pattern.kv_len > 3 * block(kernel, sizes)[1] and row.source != "tokamax_dpa_op" else None
        return (
            all(min(1024, length) <= side <= 2048 for side, length in sides)
            and (256 <= inner_tile(kernel, sizes)[1] <= 1024 or sizes.diag_band_skip)
            and (
                kernel == Kernel.FORWARD
                or (sizes.dq_reduction_steps == steps and sizes.qk_diag_grid_dkv != 8)
            )
            and not library.compiler_options([kernel], sizes)[0]
        )

    rivals = (*with_other_blocks(row), *with_other_layouts(row))
    return [x for x in rivals if was_tried(x.sizes) and _own(x) != _own(row)]


def _own(row: Row) -> tuple[Any, ...]:
    """The fields that the row's one kernel reads."""
    fields = row.programs.library.search_space(row.kernels[0], row.sizes)
    return form(row.sizes), *(getattr(row.sizes, name) for name in (*fields, *LAYOUT_FIELDS))
