"""Which programmable features a kernel applies, and the registers and shared memory that they take."""

from __future__ import annotations

import dataclasses
import enum
from typing import Any

import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from splash_attn.backends.gpu.fragments import ROWS
from splash_attn.backends.gpu.smem import Matrix
from splash_attn.core.backend import Kernel, Problem
from splash_attn.pair_functions.program import Program
from splash_attn.pair_functions.terms import TermKind, TermType
from splash_attn.support.rounding import round_up

WINDOW_MULTIPLE = 32
"""TMA writes to multiples of 128 bytes."""
_LONGEST_WINDOW = 256
"""Of one TMA copy."""
_FEW_STEPS = 7
"""A function with more operations keeps about another tile's worth of their results in registers."""


class Form(enum.Enum):
    """What a term varies with, in a tile of scores whose rows are the resident queries or keys."""

    SCALAR = enum.auto()
    ROW = enum.auto()
    COLUMN = enum.auto()
    DIAGONAL = enum.auto()
    PAIR = enum.auto()


@dataclasses.dataclass(frozen=True)
class Features:
    kernel: Kernel = Kernel.FORWARD
    program: Program | None = None
    terms: tuple[TermType, ...] = ()
    """The score function's, any tangents of those, and then dropout's seeds for the queries and the keys."""
    has_dropout: bool = False
    returns_max_logit: bool = False
    shares_bias: bool = False
    """Whether every batch row reads the same array of pairs."""
    moved: tuple[int, ...] = ()
    """The numbers of the terms that have tangents."""

    @classmethod
    def of(cls, kernel: Kernel, problem: Problem, *, with_tangents: bool = False) -> Features:
        function = problem.score_function
        program, terms = (None, ()) if function is None else (function.program, function.terms)
        assert program is None or isinstance(program, Program)
        moved = tuple(number for number, term in enumerate(terms) if term.needs_gradient and with_tangents)
        terms += tuple(terms[number] for number in moved)
        if kernel in (Kernel.FORWARD, Kernel.DKV):  # The split backward finds their gradients beside dq.
            terms = tuple(term._replace(needs_gradient=False) for term in terms)
        if problem.has_dropout:
            terms += tuple(
                TermType(kind, "int32", True, True, False, False) for kind in (TermKind.QUERY, TermKind.KEY)
            )
        shares_bias = any(term.kind == TermKind.PAIR and not term.varies_by_batch for term in terms)
        return cls(kernel, program, terms, problem.has_dropout, problem.returns_max_logit, shares_bias, moved)

    @property
    def holds_keys(self) -> bool:
        return self.kernel in (Kernel.FUSED, Kernel.DKV)

    @property
    def streamed(self) -> list[int]:
        """The numbers of the terms that TMA brings to shared memory at each step."""
        return [number for number, term in enumerate(self.terms) if is_streamed(term, self.holds_keys)]

    @property
    def differentiated(self) -> list[int]:
        return [number for number, term in enumerate(self.terms) if term.needs_gradient]

    @property
    def has_slope(self) -> bool:
        """Whether the function's derivative by the score is other than 1."""
        return self.program is not None and not self.program.is_constant(self.program.score_slope, 1)

    @property
    def widest_tile(self) -> int:
        return _LONGEST_WINDOW - ROWS * any(term.kind == TermKind.DISTANCE for term in self.terms)

    def buffers(self, stages: int, row_blocks: int, width: int, interpret: Any) -> list[Any]:
        """For each streamed term, a window for each stage and each block of 64 rows."""

        def buffer(term: TermType) -> Any:
            if (form := form_of(term.kind, self.holds_keys)) == Form.PAIR:
                tile = (width, ROWS) if self.holds_keys else (ROWS, width)
                return Matrix.of((stages, row_blocks, *tile), stored_dtype(term.dtype), interpret=interpret)
            return plgpu.SMEM((stages, row_blocks, window_length(form, width)), jnp.dtype(term.dtype))

        return [buffer(self.terms[number]) for number in self.streamed]

    def registers(self, width: int) -> int:
        """What a thread needs beyond a plain kernel's, for a tile of scores this wide."""
        return width // 2 * (self._keeps_scores or self.is_long)

    @property
    def sums_bias(self) -> bool:
        """Whether batch rows or heads add to one bias's gradient."""
        biases = (term for term in self.terms if term.kind == TermKind.PAIR and term.needs_gradient)
        return any(not (term.varies_by_batch and term.varies_by_head) for term in biases)

    @property
    def has_costly_gradients(self) -> bool:
        """Whether the terms' gradients need more registers than dk and dv of 128 columns leave."""
        forms = [form_of(self.terms[number].kind, self.holds_keys) for number in self.differentiated]
        return self._keeps_scores or Form.COLUMN in forms

    @property
    def is_long(self) -> bool:
        steps = () if self.program is None else self.program.steps_behind(self.program.result)
        return sum(bool(step.arguments) for step in steps) > _FEW_STEPS

    @property
    def _keeps_scores(self) -> bool:
        """Until their cotangents are known, for slopes that depend on them."""
        if self.program is None or not self.differentiated:
            return False
        slopes = self.program.score_slope, *(self.program.term_slopes[n] for n in self.differentiated)
        steps = self.program.steps_behind(*(slope for slope in slopes if slope is not None))
        return any(step.operation == "score" for step in steps)


def form_of(kind: TermKind, holds_keys: bool) -> Form:
    if kind in (TermKind.QUERY, TermKind.KEY):
        return Form.ROW if (kind == TermKind.KEY) == holds_keys else Form.COLUMN
    return {TermKind.SCALAR: Form.SCALAR, TermKind.DISTANCE: Form.DIAGONAL, TermKind.PAIR: Form.PAIR}[kind]


def is_streamed(term: TermType, holds_keys: bool) -> bool:
    return not term.is_position and form_of(term.kind, holds_keys) not in (Form.SCALAR, Form.ROW)


def window_length(form: Form, width: int) -> int:
    """Of the stretch of a vector that 64 rows of `width` scores read."""
    return round_up(width + ROWS * (form == Form.DIAGONAL), WINDOW_MULTIPLE)


def stored_dtype(dtype: Any) -> Any:
    """A kernel reads tiles of 16-bit or 32-bit values. bfloat16 holds any int8."""
    return jnp.dtype(jnp.bfloat16 if jnp.dtype(dtype).itemsize == 1 else dtype)
