"""Puts the sizes from a tuned file, or the defaults, in place of those that a program passes."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterator

import jax

from splash_attn.calls import tuned_file
from splash_attn.calls.signature import Signature
from splash_attn.core.chips import CHIPS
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

    def note_call(self, call: Signature, chip: str, is_backward: bool) -> None:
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
            if usage.matches and is_backward and tokens not in usage.matched_tokens:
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
