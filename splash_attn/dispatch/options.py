"""What the caller chose apart from the arrays, and the operands of one pass."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Protocol

import jax

from splash_attn.core import backend
from splash_attn.core.backend import Cotangents, Gradients, Inputs, Outputs
from splash_attn.core.block_sizes import BlockSizes
from splash_attn.dispatch.tuned import Tuned
from splash_attn.support.dtypes import sum_dtype


class Operands(NamedTuple):
    """Those of the forward pass or, with `outputs` and `cotangents`, of the backward pass."""

    inputs: Inputs
    outputs: Outputs | None = None
    cotangents: Cotangents | None = None
    kind: backend.Pass = backend.Pass.FORWARD

    @property
    def is_backward(self) -> bool:
        return self.kind == backend.Pass.BACKWARD

    def results_like(self) -> Outputs | Gradients:
        """The types of the pass's results, for operands that are themselves types."""
        if self.is_backward:
            return jax.tree.map(lambda kind: kind.update(weak_type=False), self.inputs.differentiated)
        q: Any = self.inputs.q
        out = q.update(shape=(*q.shape[:3], self.inputs.v.shape[3]), weak_type=False)
        rows = out.update(
            shape=q.shape[:3],
            dtype=sum_dtype(q.dtype),
            sharding=q.sharding.update(spec=jax.P(*q.sharding.spec[:3])),
        )
        wanted = (self.inputs.needs_remainder, self.inputs.scoring.returns_max_logit)
        statistics = (rows if is_wanted else None for is_wanted in wanted)
        is_rounded = self.kind == backend.Pass.TRAINING_FORWARD and out.dtype != rows.dtype
        return Outputs(out, rows, *statistics)._replace(out_remainder=out if is_rounded else None)


type Pass = Callable[[Operands], Outputs | Gradients]


class Partitioner(Protocol):
    """Hashable. Splits a pass over the mesh axes that are still left when it is lowered."""

    def __call__(self, ctx: Any, run: Pass, types: Operands, mesh: Any) -> Pass | None:
        """`run` on each device's shard, or None if there is nothing to split over."""


@dataclasses.dataclass(frozen=True)
class Options:
    """None of these changes what is computed."""

    block_sizes: BlockSizes | None = None
    implementation: Literal["tpu", "gpu", "xla"] | None = None
    interpret: Any = False
    residual_checkpoint_name: str | None = None
    cost_estimates: tuple[Any, Any] = (None, None)
    """The caller's own `pl.CostEstimate` of each pass."""
    partitioner: Partitioner | None = None
    hides_infinities: bool = False
    """Whether the residuals must be finite, since `jax.debug_infs` looks at those that leave a `jit`."""
    tuned: Tuned | None = None
    """What `use_tuned` had in force when the call was traced."""

    @property
    def requested(self) -> str | None:
        """The back end to use whatever the platform, if any."""
        return self.implementation or ("tpu" if self.interpret else None)
