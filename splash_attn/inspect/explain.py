"""Shows what each attention call in a function would run as."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from splash_attn.backends import registry
from splash_attn.core import chips
from splash_attn.core.backend import Pass
from splash_attn.core.block_sizes import BlockSizes
from splash_attn.core.options import Operands
from splash_attn.core.target import Target
from splash_attn.inspect import census, known_mask, tuned
from splash_attn.inspect.call import Call
from splash_attn.inspect.signature import Signature
from splash_attn.masks.pattern import Pattern
from splash_attn.support import checks, text
from splash_attn.support.rounding import tile_count


@dataclasses.dataclass(frozen=True, kw_only=True)
class Row(Signature):
    """One distinct call, as one chip runs it. Its `batch` has any `vmap` folded in.

    Attributes:
      backend: `"tpu"`, `"gpu"` (the Hopper kernels), `"ampere"`, `"cuDNN"` or `"xla"`. Where the passes
        differ, it is the backward pass's.
      source: Of `block_sizes`: `"argument"`, `"tuned"` or `"default"`.
      count: How often the function makes the call. A loop counts its turns, and a branch of a `cond` those in
        which it is taken. Where that depends on an argument with no values, each counts once.
      dtype: Of q, k and v, such as `"bfloat16/int8/int8"` if they differ. The backward and tangent passes
        of an 8-bit call read 16 bits, and so have a row of their own.
      mask: Its form, such as `"window 1024, segments"`, and how any pages are stored.
      scoring: What else happens to the logits, such as `"dropout"`.
      sharding: The manual mesh axes around the call, and how an automatic mesh splits it.
      fallback_reason: Why the chip's faster back ends were passed over.
      forward_passes: With those that `jax.checkpoint` repeats.
      tangent_passes: Those of the forward passes that give a `jvp`'s tangents too.
      tangent_backend: Where they run, or None if there are none.
      has_higher_terms: Whether a second or higher derivative is taken. Its terms that are no pass run on the
        XLA path.
    """

    keys_per_query: int
    backend: str
    chip: str
    block_sizes: BlockSizes
    source: str
    count: int
    sharding: str
    fallback_reason: str | None
    forward_passes: int
    backward_passes: int
    tangent_passes: int
    tangent_backend: str | None
    has_higher_terms: bool
    _takes_block_sizes: bool = dataclasses.field(repr=False, compare=False)
    _tangent_reason: str | None = dataclasses.field(repr=False, compare=False)
    _call: Call = dataclasses.field(repr=False, compare=False)

    __str__ = object.__str__

    @functools.cached_property
    def live_share(self) -> float:
        """Of the pairs, as a mean over the calls. If the mask comes from arguments that were given without
        values, an upper bound."""
        if self._call.unknown_arrays:
            return self.keys_per_query / self.kv_len
        return sum(live * weight for live, weight in self._live_shares)

    def draw(self, width: int = 64) -> str:
        """The commonest mask's tiles, for the first batch row and head and with queries going down.

        Args:
          width: The most characters a side. Each then stands for several of the forward kernel's tiles.
        """
        width, sizes = checks.integer("width", width, minimum=1), self.block_sizes
        tile = sizes.block_q_compute or sizes.block_q, sizes.block_kv_compute or sizes.block_kv
        lengths = self.q_len, self.kv_len
        cell = [side * tile_count(length, side * width) for side, length in zip(tile, lengths, strict=True)]
        kinds = known_mask.tile_kinds(known_mask.folded(self._pattern), cell[0], cell[1])[0, 0]
        legend = f"# full, + partial, . skipped; each is {cell[0]} queries by {cell[1]} keys"
        if self._call.unknown_arrays:
            legend += ", before the traced masks"
        return "\n".join([*("".join(".+#"[kind] for kind in row) for row in kinds), legend])

    @functools.cached_property
    def _live_shares(self) -> list[tuple[float, float]]:
        """Each distinct mask's, with its share of the calls."""
        return [(known_mask.live_share(call.inputs.pattern), x) for call, x in self._call.split_by_mask()]

    @property
    def _pattern(self) -> Pattern:
        pattern = self._call.inputs.pattern
        return pattern.host_part if self._call.unknown_arrays else pattern


class Explanation(tuple[Row, ...]):
    """A sequence of `Row`s that prints as a table."""

    def __repr__(self) -> str:
        if not self:
            return "No attention call."
        rows: list[Sequence[str]] = [
            ("", "count", "shapes on one chip", "mask", "live", "scoring", "sharding", "back end", "sizes")
        ]
        notes = []
        for number, row in enumerate(self):
            live = f"{'<=' if row._call.unknown_arrays else ''}{100 * row.live_share:.3g}%"
            described = row.shapes, str(row.mask), live, row.scoring or "-", row.sharding or "-"
            rows.append((str(number), str(row.count), *described, f"{row.backend} on {row.chip}", row.source))
            own_sizes = f"{row.backend} chooses its own block sizes"
            notes.append(f"{number}  {row.block_sizes if row._takes_block_sizes else own_sizes}")
            if len(row._call.masks) > 1:
                each = (f"{100 * live:.3g}% live in {weight:.0%}" for live, weight in row._live_shares)
                notes.append(f"{number}  Its traced mask varies: {' and '.join(each)} of the calls")
            if row.fallback_reason:
                notes.append(f"{number}  {row.backend.replace('xla', 'XLA')}, because {row.fallback_reason}")
            if row.tangent_backend:
                reason = f", because {row._tangent_reason}" if row._tangent_reason else ""
                passes = f"{row.tangent_passes} of {row.forward_passes} forward passes"
                notes.append(
                    f"{number}  Tangents in {passes}, on {row.tangent_backend.replace('xla', 'XLA')}{reason}"
                )
            if row.has_higher_terms:
                notes.append(f"{number}  The higher derivative's own terms run on XLA")
        return "\n".join([*text.table(rows), "", *notes])


def explain(
    function: Callable[..., Any], /, *args: Any, chip: str | None = None, **kwargs: Any
) -> Explanation:
    """Traces `function(*args, **kwargs)`, and gives a row for each distinct attention call in it.

    It sees through `jit`, `grad`, `scan`, `checkpoint`, `vmap` and `shard_map`, and runs no attention.

        rows = splash_attn.explain(train_step, state, batch, chip="v6e")
        print(rows)
        print(rows[0].draw())

    Args:
      function: Anything that `jax.jit` can trace.
      *args: Arrays or `jax.ShapeDtypeStruct`s, in pytrees. Other leaves are static. Where the arrays behind a
        traced mask have values, its live share and tiles are the real ones.
      chip: Such as `"v6e"` or `"h100"`; it need not be attached. None is where the function would run.
    """
    target = None if chip is None else _target_of(chip)
    found = census.find_calls(function, args, kwargs, None if target is None else target.platform)
    return Explanation(_row(each, target) for each in found)


def _target_of(name: str) -> Target:
    if isinstance(name, str) and name.strip().lower() == "cpu":
        return Target("cpu")
    if not isinstance(name, str) or (chip := chips.find_chip(name)) is None:
        raise ValueError(f"chip {name!r} is unknown; choose from {', '.join(chips.CHIPS)}.")
    return Target.of_chip(chip)


def _row(found: census.Found, target: Target | None) -> Row:
    call, options = found.call, found.options
    target = target or found.expected or Target.of(jax.devices()[0])
    kind = Pass.BACKWARD if call.backward_passes else Pass.FORWARD
    operands = Operands(call.inputs, cotangents=found.cotangents, kind=kind)
    chosen = registry.choose(options, target, operands)
    tuned.note_use(chosen, options, operands)
    sizes, source = tuned.block_sizes_for(chosen, options, call.inputs)
    tangent = None
    if found.tangent_passes:
        tangent = registry.choose(options, target, Operands(call.inputs, tangents=call.inputs.differentiated))
    return Row(
        **vars(call.signature),
        backend=chosen.entry.label,
        chip=chosen.chip,
        block_sizes=sizes,
        source=source,
        count=found.uses,
        sharding=found.sharding,
        fallback_reason=chosen.fallback_reason,
        forward_passes=call.forward_passes,
        backward_passes=call.backward_passes,
        tangent_passes=found.tangent_passes,
        tangent_backend=tangent and tangent.entry.label,
        has_higher_terms=found.has_higher_terms,
        _takes_block_sizes=not chosen.entry.is_external,
        _tangent_reason=tangent.fallback_reason if tangent and tangent.entry != chosen.entry else None,
        _call=call,
    )
