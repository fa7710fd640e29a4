"""Turns attention's three passes into every JAX derivative, be they one device's or a ring's.

The forward pass's JVP is the *joint* primitive, which gives the outputs and their tangents in one sweep.
Reverse mode needs the outputs before any tangent is known. So where JAX evaluates the primitive in part, it
splits into a forward pass and the *linear* primitive, whose transpose is the backward pass.

Each carries its own evaluation as a jaxpr, which is lowered as it stands and never transformed.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from jax.interpreters import partial_eval as pe

from splash_attn.backends.tile import softmax
from splash_attn.core.backend import Cotangents, Gradients, Inputs, Outputs, Pass
from splash_attn.core.options import JOINT_PRIMITIVE, LINEAR_PRIMITIVE, Options
from splash_attn.dispatch import primitives, residuals
from splash_attn.dispatch.symbolic_zeros import Leaves, higher_terms, with_zeros, without_zeros, zeros_for
from splash_attn.support import jax_internals
from splash_attn.support.modes import library_modes
from splash_attn.support.varying import vary_together


class Passes(Protocol):
    """The passes of one device or of a ring, as `Backend` has them. It must hold no arrays of its own."""

    @property
    def options(self) -> Options: ...

    def forward(self, inputs: Inputs, kind: Pass) -> Outputs:
        """JAX can differentiate this one."""

    def forward_and_tangent(
        self, inputs: Inputs, tangents: Gradients, kind: Pass, *, is_differentiated: bool = False
    ) -> tuple[Outputs, Cotangents]: ...

    def backward(self, inputs: Inputs, saved: Outputs, cotangents: Cotangents) -> Gradients:
        """JAX can differentiate this one too. `saved` is as `residuals.save` left it."""

    def for_all_keys(self, own: jax.Array) -> jax.Array:
        """`[batch, heads, keys]` as a scoring's arrays hold it, from the part that goes with `inputs.k`."""


@library_modes()
def jvp(
    passes: Passes, tree: Any, kind: Pass, primals: Leaves, tangents: Leaves, outputs: Outputs | None = None
) -> tuple[Outputs, Cotangents]:
    """The JVP of `passes.forward(tree.unflatten(primals), kind)`.

    A caller that has run the training pass already, as on 8-bit operands, gives its `outputs`.
    """
    call, inputs = _Call(passes, tree, kind, jax_internals.checks_vma()), tree.unflatten(primals)
    # An invariant call's output must have the forward pass's bits.
    if outputs is not None or inputs.scoring.is_invariant or not any(call.in_kernels(tangents)):
        return _split(call, primals, tangents, outputs)
    return _joint(call, primals, tangents)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Call:
    """The passes of one call, on `Leaves`, and under any `vmap`s that have met its primitives."""

    passes: Passes
    tree: Any
    kind: Pass
    checks_vma: bool
    vmaps: tuple[tuple[bool, ...], ...] = ()
    """One entry for each `vmap`, the innermost first: whether each leaf, with its tangent, has that mapped
    axis in front. The outputs and their cotangents always do."""

    def __repr__(self) -> str:
        return self.kind.name

    def in_kernels(self, tangents: Leaves) -> list[bool]:
        """Which of the tangents a pass takes. That of the sinks needs no kernel."""
        numbers = self.tree.unflatten(range(len(tangents)))
        taken = jax.tree.leaves((numbers[:3], numbers.scoring.terms))
        return [number in taken and tangent is not None for number, tangent in enumerate(tangents)]

    def forward(self, primals: Leaves, kind: Pass) -> Outputs:
        return self._mapped(lambda inputs, _: self.passes.forward(inputs, kind), primals)

    def forward_and_tangent(self, primals: Leaves, tangents: Leaves, **how: bool) -> tuple[Outputs, Any]:
        def run(inputs: Inputs, moved: Inputs) -> tuple[Outputs, Cotangents]:
            moving = _moving_terms(moved)
            inputs, given = inputs.marked(moving), moved.marked(moving).differentiated
            outputs, found = self.passes.forward_and_tangent(inputs, given, self.kind, **how)
            return outputs, _added(found, softmax.row_tangents(inputs.scoring, outputs, moved.scoring))

        return self._mapped(run, primals, tangents)

    def row_tangents(self, primals: Leaves, saved: Outputs, tangents: Leaves) -> Cotangents | None:
        def run(inputs: Inputs, moved: Inputs, saved: Outputs) -> Cotangents | None:
            return softmax.row_tangents(inputs.scoring, saved, moved.scoring)

        return self._mapped(run, primals, tangents, saved)

    def backward(self, primals: Leaves, saved: Outputs, given: Cotangents, moving: Sequence[bool]) -> Leaves:
        """A gradient for each leaf that is `moving`, summed over the `vmap`s that share that leaf."""
        numbers = self.tree.unflatten(number if x else None for number, x in enumerate(moving))
        terms = _moving_terms(numbers)

        def run(inputs: Inputs, _: Any, *rows: Any) -> Gradients:
            return self.passes.backward(inputs.marked(terms), *rows)

        found = self._mapped(run, primals, None, saved, given)
        q, k, v, others = numbers.marked(terms).differentiated
        gradients: list[Any] = [None] * len(primals)
        for number, gradient in zip((q, k, v, *others), jax.tree.leaves(found), strict=True):
            if number is not None:
                shared = [axis for axis, mapped in enumerate(reversed(self.vmaps)) if not mapped[number]]
                gradients[number] = gradient.sum(shared) if shared else gradient
        return gradients

    def _mapped(
        self, run: Callable[..., Any], primals: Leaves, tangents: Leaves | None = None, *rows: Any
    ) -> Any:
        def function(primals: Leaves, tangents: Leaves, rows: Any) -> Any:
            return run(self.tree.unflatten(primals), self.tree.unflatten(tangents), *rows)

        for mapped in self.vmaps:
            axes = [0 if is_mapped else None for is_mapped in mapped]
            function = jax.vmap(function, (axes, axes, 0))
        return function([*primals], [*(tangents or [None] * len(primals))], rows)


def _moving_terms(moved: Inputs) -> list[int]:
    return [number for number, term in enumerate(moved.scoring.terms) if term.values is not None]


def _added(*parts: Cotangents | None) -> Any:
    """None stands for zero."""
    given = [part for part in parts if part is not None]
    return functools.reduce(functools.partial(jax.tree.map, jnp.add), given) if given else None


def _bind(primitive: core.Primitive, call: _Call, evaluate: Callable[..., Any], *operands: Any) -> Any:
    """`operands` start with the primals and end with their tangents."""
    leaves, tree = jax.tree.flatten(vary_together(operands))
    unflatten = functools.partial(jax.tree.unflatten, tree)
    jaxpr, like = jax.make_jaxpr(lambda *x: evaluate(*unflatten(x)), return_shape=True)(*leaves)
    results = jax.tree.structure(like)
    return jax.tree.unflatten(
        results, primitive.bind(*leaves, call=call, tree=tree, results=results, evaluation=jaxpr)
    )


def _joint(call: _Call, primals: Leaves, tangents: Leaves) -> tuple[Outputs, Cotangents]:
    return _bind(_joint_p, call, call.forward_and_tangent, [*primals], [*tangents])


def _linear(call: _Call, primals: Leaves, saved: Outputs, tangents: Leaves) -> Cotangents | None:
    """The outputs' tangents, at a point where the forward pass has run."""
    call, found = dataclasses.replace(call, kind=Pass.FORWARD), None

    def evaluate(primals: Leaves, _: Outputs, tangents: Leaves) -> Cotangents:
        return call.forward_and_tangent(primals, tangents)[1]

    if any(taken := call.in_kernels(tangents)):
        own = [tangent if is_taken else None for tangent, is_taken in zip(tangents, taken, strict=True)]
        found = _bind(_linear_p, call, evaluate, [*primals], saved._replace(max_logit=None), own)
    return _added(found, call.row_tangents(primals, saved, tangents))


def _saved(call: _Call, outputs: Outputs) -> tuple[Outputs, Outputs]:
    """A training pass's outputs as the backward pass keeps them, and as the call returns them."""
    saved = residuals.save(outputs, call.passes.options)
    outputs = residuals.restore(saved, call.passes.options)
    return saved, outputs._replace(out_remainder=None) if call.kind == Pass.FORWARD else outputs


@library_modes()
def _split(
    call: _Call, primals: Leaves, tangents: Leaves, outputs: Outputs | None = None
) -> tuple[Outputs, Cotangents]:
    """What the joint primitive gives, in two passes."""
    saved, outputs = _saved(call, outputs or call.forward(primals, Pass.TRAINING_FORWARD))
    return outputs, _linear(call, primals, saved, tangents) or Cotangents(*map(jnp.zeros_like, outputs[:2]))


def _needs_split(tree: Any, unknown: Sequence[bool]) -> bool:
    """Whether the primals are known and some tangent is not, as when JAX linearises."""
    primals, tangents = tree.unflatten(unknown)
    return any(tangents) and not any(primals)


def _joint_in_part(trace: Any, *tracers: Any, **params: Any) -> Any:
    """The rule for partial evaluation."""
    if not _needs_split(params["tree"], [not tracer.is_known() for tracer in tracers]):
        return trace.default_process_primitive(_joint_p, tracers, params)
    with core.set_current_trace(trace):
        return jax.tree.leaves(_split(params["call"], *params["tree"].unflatten(tracers)))


def _joint_in_checkpoint(policy: Any, unknown: Sequence[bool], ready: Sequence[bool], eqn: Any) -> Any:
    """The rule for partial evaluation under `jax.checkpoint`.

    The policy must see the passes that the primitive splits into, and their residuals' names. So the split is
    traced as a `jit`, whose own rule does the rest.
    """
    call, tree = eqn.params["call"], eqn.params["tree"]
    if _needs_split(tree, unknown):
        own = _as_jit(lambda *leaves: _split(call, *tree.unflatten(leaves)), eqn, eqn.invars, eqn.outvars)
        return pe.partial_eval_jaxpr_custom_rules[own.primitive](policy, unknown, ready, own)
    # It stays whole, and is repeated wherever a result that the policy did not save by name is needed.
    missing = [var for var, x in zip(eqn.invars, ready, strict=True) if not x and isinstance(var, core.Var)]
    count = len(eqn.outvars)
    return None if any(unknown) else eqn, eqn, [any(unknown)] * count, [True] * count, missing


def _joint_where_used(used: Sequence[bool], *others: Any) -> tuple[list[bool], Any]:
    """The rule for dead code. With its tangents unused, as in a `jax.checkpoint`, it is a forward pass."""
    eqn = others[-1]
    call, (primals, _) = eqn.params["call"], eqn.params["tree"].unflatten(eqn.invars)
    outputs, tangents = eqn.params["results"].unflatten(used)
    if any(tangents) or not any(outputs):
        return [any(used)] * len(eqn.invars), eqn if any(used) else None
    own = _as_jit(lambda *x: call.forward(x, call.kind), eqn, primals, eqn.outvars[: -len(tangents)])
    return [number < len(primals) for number in range(len(eqn.invars))], own


def _as_jit(function: Callable[..., Any], eqn: Any, invars: Sequence[Any], outvars: Sequence[Any]) -> Any:
    """An equation to stand in for `eqn`."""

    def splash_attention(*values: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(function(*values))

    with eqn.ctx.manager, jax_internals.vma_checks(eqn.params["call"].checks_vma), library_modes():
        (own,) = jax.make_jaxpr(jax.jit(splash_attention))(*(var.aval for var in invars)).eqns
    return own.replace(invars=[*invars], outvars=[*outvars], source_info=eqn.source_info)


def _tangents_tangent(call: _Call, primals: Leaves, saved: Outputs, tangents: Leaves, moved: Any) -> Any:
    """A second derivative: how the outputs' tangents move. None stands for zero.

    `moved` starts with how the primals move, and ends with how the `tangents` do. The result is linear in the
    tangents, so their share is one more tangent pass. The primals' share is no pass, and takes the XLA path.
    """
    found = _linear(call, primals, saved, moved[-1])
    if not jax.tree.leaves(moved[0]):
        return found
    plain, count = dataclasses.replace(call, kind=Pass.FORWARD), len(primals)

    def output_tangents(both: Leaves) -> Cotangents:
        return plain.forward_and_tangent(both[:count], both[count:], is_differentiated=True)[1]

    return _added(found, higher_terms(output_tangents, [*primals, *tangents], [*moved[0], *[None] * count]))


@library_modes()
def _joint_jvp(leaves: Leaves, moving: Leaves, *, call: _Call, tree: Any, **_: Any) -> Any:
    (primals, tangents), moved = tree.unflatten(leaves), tree.unflatten(without_zeros(moving))
    outputs, found = _joint(dataclasses.replace(call, kind=Pass.TRAINING_FORWARD), primals, tangents)
    saved, outputs = _saved(call, outputs)
    zeros = zeros_for(found)
    first = _linear(call, primals, saved, moved[0]) or zeros
    second = _tangents_tangent(call, primals, saved, tangents, moved) or zeros
    return jax.tree.leaves((outputs, found)), [*with_zeros(outputs, first), *second]


@library_modes()
def _linear_jvp(leaves: Leaves, moving: Leaves, **params: Any) -> Any:
    """What is saved follows from the primals, so its own tangents add nothing."""
    call, tree = params["call"], params["tree"]
    results = _linear_p.bind(*leaves, **params)
    primals, saved, tangents = tree.unflatten(leaves)
    found = _tangents_tangent(call, primals, saved, tangents, tree.unflatten(without_zeros(moving)))
    return results, [*(found or zeros_for(results))]


@library_modes()
def _linear_transpose(cotangents: Sequence[Any], *leaves: Any, call: _Call, tree: Any, **_: Any) -> list[Any]:
    primals, saved, tangents = tree.unflatten(leaves)
    d_out, d_logsumexp = without_zeros(cotangents)
    if d_out is None and d_logsumexp is None:
        return [None] * len(leaves)
    moving = [tangent is not None for tangent in tangents]
    given = Cotangents(ad.instantiate_zeros(cotangents[0]), d_logsumexp)
    pairs = itertools.compress(
        zip(call.backward(primals, saved, given, moving), tangents, strict=True), moving
    )
    wanted = [gradient if ad.is_undefined_primal(tangent) else None for gradient, tangent in pairs]
    return [None] * (len(leaves) - len(wanted)) + wanted


@library_modes()
def _batched(primitive: core.Primitive, axis: Any, leaves: Leaves, dims: Leaves, **params: Any) -> Any:
    """The rule for `vmap`: moves the mapped axes to the front, and binds again with them in `_Call.vmaps`."""
    call, tree = params["call"], params["tree"]
    if all(dim is None for dim in dims):
        results = primitive.bind(*leaves, **params)
        return results, [None] * len(results)
    mesh_axis = primitives.vmapped_mesh_axis(leaves, dims)
    operands, axes = tree.unflatten(leaves), tree.unflatten(dims)
    if primitive is _joint_p and not jax.tree.leaves(axes[0]):  # `jacfwd` needs the outputs unmapped.
        split = functools.partial(_split, call, operands[0])
        outputs, found = jax.vmap(split, (axes[1],), (None, 0))(operands[1])
        return jax.tree.leaves((outputs, found)), [None] * len(jax.tree.leaves(outputs)) + [0] * len(found)
    is_mapped = [dims != (None, None) for dims in zip(axes[0], axes[-1], strict=True)]
    is_mapped[0] = True  # The queries, so that the outputs are.
    own = [*is_mapped, *[True] * len(jax.tree.leaves(operands[1:-1]))]
    own += itertools.compress(is_mapped, (tangent is not None for tangent in operands[-1]))
    leaves = [
        batching.bdim_at_front(leaf, dim, axis.size, mesh_axis) if leads else leaf
        for leaf, dim, leads in zip(leaves, dims, own, strict=True)
    ]
    call = dataclasses.replace(call, vmaps=(*call.vmaps, tuple(is_mapped)))
    results = jax.tree.leaves((_joint if primitive is _joint_p else _linear)(call, *tree.unflatten(leaves)))
    return results, [0] * len(results)


def _primitive(name: str) -> core.Primitive:
    def evaluate(*values: Any, evaluation: Any, **_: Any) -> Any:
        with library_modes():
            return core.jaxpr_as_fun(evaluation)(*values)

    primitive = core.Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(evaluate)
    primitive.def_effectful_abstract_eval(
        lambda *_, evaluation, **__: (evaluation.out_avals, evaluation.effects)
    )
    mlir.register_lowering(primitive, mlir.lower_fun(evaluate))
    batching.fancy_primitive_batchers[primitive] = functools.partial(_batched, primitive)
    return primitive


_joint_p, _linear_p = _primitive(JOINT_PRIMITIVE), _primitive(LINEAR_PRIMITIVE)
ad.primitive_jvps[_joint_p], ad.primitive_jvps[_linear_p] = _joint_jvp, _linear_jvp
ad.primitive_transposes[_linear_p] = _linear_transpose
pe.custom_partial_eval_rules[_joint_p] = _joint_in_part
pe.partial_eval_jaxpr_custom_rules[_joint_p] = _joint_in_checkpoint
pe.dce_rules[_joint_p] = _joint_where_used
