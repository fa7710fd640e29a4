"""Puts the sizes from a tuned file, or the defaults, in place of those that a program passes."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterator

import jax

from splash_attn.backends import defaults
from splash_attn.backends.registry import Choice
from splash_attn.core.backend import Inputs, Pass, Problem
from splash_attn.core.block_sizes import BlockSizes, with_other_backward
from splash_attn.core.chips import CHIPS
from splash_attn.core.options import Operands, Options
from splash_attn.inspect import tuned_file
from splash_attn.inspect.signature import Signature
from splash_attn.support import json_files, text
from splash_attn.support.warn import warn, warn_once

VARIABLE = "SPLASH_ATTN_TUNED"

_in_force = jax.make_user_context()
"""Part of the key of every JAX cache, so that a function is traced again under other sizes."""


@dataclasses.dataclass
class _Usage:
    traces: int = 0
    matches: int = 0
    misses: int = 0
    last_miss: Signature | None = None
    matched_tokens: set[tuple[int, int]] = dataclasses.field(default_factory=set)
    """The batch and the length of each call that matched."""


@dataclasses.dataclass(frozen=True)
class Tuned:
    """Equal when the contents are. With no `path`, it stands for the defaults."""

    path: str | None = None
    entries: tuple[tuned_file.Entry, ...] = dataclasses.field(default=(), repr=False)
    usage: _Usage = dataclasses.field(default_factory=_Usage, compare=False, repr=False)

    def entry_for(self, call: Signature, chip: str) -> tuned_file.Entry | None:
        """Depends on nothing but the file and the call, so every host of a mesh chooses alike."""
        return tuned_file.best_entry(self.entries, call, chip)

    def note_call(self, call: Signature, chip: str, kind: Pass) -> None:
        """Warns of a file that has no effect, once that is clear."""
        usage, tokens = self.usage, (call.batch, call.q_len)
        if self.path is None:
            return
        if chip not in (tuned_for := sorted({entry.chip for entry in self.entries})):
            remedy = f" Tune for {chip}." if chip in CHIPS else ""
            warn_once(
                f"{self.path} was tuned for {' and '.join(tuned_for)}, so it is not used on {chip}.{remedy}"
            )
        elif self.entry_for(call, chip):
            usage.matches += 1
            usage.matched_tokens.add(tokens)
        else:
            usage.misses, usage.last_miss = usage.misses + 1, call
            # A model's `init`, on a dummy batch, may match the file while its training step does not.
            if usage.matches and kind == Pass.BACKWARD and tokens not in usage.matched_tokens:
                warn_once(f"{self.path} has no sizes for {call}, which this program trains. Tune it.")
            # A `use_tuned` block reports as it ends. The program's end would be too late to hear of it.
            elif _in_force.value != self and not usage.matches and usage.misses == 1:
                self.warn_of_no_match()

    def warn_of_no_match(self) -> None:
        tuned_for = f"It is for {text.one_line(self.entries[0].signature)}"
        met = f", and this program calls {self.usage.last_miss}" if self.usage.last_miss else ""
        advice = "Tune these calls, unless they only initialise the model"
        warn(f"{self.path} matches no call so far. {tuned_for}{met}. {advice}.")


def use_tuned(path: str | os.PathLike[str] | None = None) -> contextlib.AbstractContextManager[None]:
    """Within the block, attention takes its block sizes from a file that `splash-tune` wrote.

    The file wins over `block_sizes` in the code, for the calls that it matches. A jitted function is traced
    again when the file's contents differ. `SPLASH_ATTN_TUNED=tuned.json` does the same for a whole program.
    Like JAX's own contexts, the block covers only its own thread, while the variable covers all.
    On a GPU, a call that asks for the split backward pass keeps it, since that one is repeatable.

        with splash_attn.use_tuned("tuned.json"):
            state = train_step(state, batch)

    Args:
      path: None puts this library's defaults in place of the sizes in the code.

    Raises:
      ValueError: If the file is damaged. One for another chip, or that matches no call, only warns.
    """
    if not isinstance(path, str | os.PathLike | None):
        raise TypeError(f"path must name a tuned file, not be a {type(path).__name__}. Save a result first.")
    return _using(Tuned() if path is None else _read(os.fspath(path)))


def current() -> Tuned | None:
    if _in_force.value is not None:
        return _in_force.value
    if not (name := os.environ.get(VARIABLE, "").strip()):
        return None
    try:
        return Tuned() if name.lower() in ("defaults", "default") else _read(name)
    except OSError as error:
        raise type(error)(
            f"{VARIABLE}={name} cannot be read ({error.strerror}); name a file, or defaults."
        ) from None


def block_sizes_for(choice: Choice, options: Options, inputs: Inputs) -> tuple[BlockSizes, str]:
    """Complete sizes, and their source: "tuned", "argument" or "default"."""
    problem, given, tuned = Problem.of(inputs), options.block_sizes, options.tuned
    nearest = defaults.nearest(choice.chip, problem)

    def resolved(requested: BlockSizes | None) -> BlockSizes:
        return choice.entry.backend.resolve_block_sizes(requested, nearest, problem, choice.chip)

    def as_in_the_code() -> tuple[BlockSizes, str]:
        return resolved(given), "default" if given is None else "argument"

    if tuned is None or choice.entry.is_external:
        return as_in_the_code()
    signature = Signature.of(inputs)
    if not (found := tuned.entry_for(signature, choice.chip)) and tuned.path:
        return as_in_the_code()
    try:
        sizes = resolved(found and found.block_sizes)
    except ValueError as error:
        extras = signature.scoring or (found and not found.signature.covers(signature) and signature.mask)
        if not found or found.signature.scoring is not None or not extras:
            raise ValueError(
                f"{tuned.path} has sizes that this call cannot take: {error} Tune again."
            ) from None
        warn_once(
            f"{tuned.path} was tuned with no {extras}, and its sizes leave no room for that, so "
            f"{signature.shapes} keeps its own. Record the program, and tune it with --calls."
        )
        return as_in_the_code()
    # Where the fused backward sums in no fixed order, users ask for the split one to get repeatable runs.
    asks_for_split = given and not given.use_fused_bwd_kernel
    if asks_for_split and sizes.use_fused_bwd_kernel and not choice.entry.fused_backward_repeats:
        sizes = resolved(with_other_backward(sizes))
    return sizes, "tuned" if found else "default"


def note_use(choice: Choice, options: Options, operands: Operands) -> None:
    """A call that passes over our kernels for the platform has no sizes to take."""
    is_by_choice = not choice.entry.is_tunable and (
        options.implementation or choice.fallback_reason or choice.entry.is_external
    )
    if options.tuned is not None and not is_by_choice:
        options.tuned.note_call(Signature.of(operands.inputs), choice.chip, operands.kind)


@contextlib.contextmanager
def _using(tuned: Tuned) -> Iterator[None]:
    before = dataclasses.replace(tuned.usage)
    with _in_force(tuned):
        yield
    now = tuned.usage
    # A call is matched when it is lowered, which may have been before this block, or be yet to come.
    is_idle = now.misses > before.misses or not now.traces
    if tuned.path and now.matches == before.matches and is_idle:
        tuned.warn_of_no_match()


def _read(path: str) -> Tuned:
    return _parsed(path, json_files.expanded(path).read_bytes())


@functools.lru_cache(maxsize=16)
def _parsed(path: str, content: bytes) -> Tuned:
    return Tuned(path, tuned_file.parse(content, path))
