"""`SPLASH_ATTN_RECORD=calls.json`: lists the calls that a program runs, for `splash-tune --calls`.

Each pass reports to the host as it runs. That gives each chip's own shapes, true counts under loops and
conditions, and the values of traced masks, at the price of a slower step. A file gathers the calls of every
process and every run that names it.
"""

from __future__ import annotations

import atexit
import dataclasses
import functools
import os
import threading
import time
import uuid
from pathlib import Path
from typing import Any

import jax
import numpy as np

from splash_attn.core.options import Operands, Options
from splash_attn.inspect import call as calls
from splash_attn.inspect import known_mask
from splash_attn.inspect.call import Call
from splash_attn.inspect.mask_samples import MaskSample, Tally
from splash_attn.masks.pattern import Pattern
from splash_attn.support import json_files
from splash_attn.support.warn import warn_once

VARIABLE = "SPLASH_ATTN_RECORD"

_SAVE_EVERY_S = 10


@dataclasses.dataclass
class _Pass:
    call: Call
    runs: int = 0
    masks: Tally = dataclasses.field(default_factory=Tally)

    def as_call(self) -> Call:
        runs = max(self.runs, 1)  # A program that is only compiled is recorded too.
        passes = {name: runs * getattr(self.call, name) for name in ("forward_passes", "backward_passes")}
        return dataclasses.replace(self.call, **passes, masks=self.masks.samples())


class Recorder:
    def __init__(self, path: Path) -> None:
        self._path, self._run = path, uuid.uuid4().hex
        # The hosts of one program mostly make the same calls, and there may be hundreds of them.
        self._only_new = jax.process_index() != 0
        self._passes: dict[object, _Pass] = {}
        self._lock = threading.RLock()
        self._saved_at = 0.0
        atexit.register(self._save_at_exit)

    def watch(self, operands: Operands, options: Options, runs_here: bool) -> None:
        """Called while one device's pass is lowered. A program that is for elsewhere cannot call back."""
        if jax.export.is_symbolic_dim(operands.inputs.q.shape[0]):
            warn_once(f"a call with a symbolic batch has no one shape to tune, so {VARIABLE} leaves it out.")
            return
        call = Call.of_pass(operands.inputs, options, operands.kind)
        types = jax.tree.structure(call.inputs), tuple(jax.tree.leaves(call.inputs))
        key = types, call.block_sizes, call.implementation, call.backward_passes
        with self._lock:
            watched = self._passes.setdefault(key, _Pass(call))
            self.save()
        if not runs_here:
            return
        if "cpu" not in (jax.config.jax_platforms or "cpu"):  # JAX's callbacks need that back end.
            warn_once(f"{VARIABLE} gets no masks or counts, since JAX_PLATFORMS lacks cpu. Add ',cpu' to it.")
            return
        ran, pattern = functools.partial(self._ran, watched), operands.inputs.pattern
        if jax.tree.leaves(pattern):
            jax.debug.callback(ran, pattern, known_mask.rough_share(pattern))
        else:
            jax.debug.callback(ran)

    def save(self) -> None:
        with self._lock:
            own = calls.merge(each.as_call() for each in self._passes.values())
            calls.save(self._path, own, self._run, self._only_new)
            self._saved_at = time.monotonic()

    def _ran(self, watched: _Pass, pattern: Pattern | None = None, rough_share: Any = None) -> None:
        with self._lock:
            watched.runs += 1
            if pattern is not None:
                watched.masks.add(MaskSample(jax.tree.map(np.array, pattern), float(rough_share), 1))
            # Whenever the count doubles, so that a short run loses little if it is killed.
            if watched.runs.bit_count() == 1 or time.monotonic() - self._saved_at > _SAVE_EVERY_S:
                self.save()

    def _save_at_exit(self) -> None:
        if self._path.parent.is_dir():  # A temporary folder may have gone.
            self.save()


def current() -> Recorder | None:
    name = os.environ.get(VARIABLE, "").strip()
    return _recorder(name) if name else None


@functools.cache
def _recorder(name: str) -> Recorder:
    path = json_files.expanded(name).absolute()
    if path.is_dir() or not os.path.basename(name):
        raise ValueError(f"{VARIABLE}={name} is a folder; name a file, such as calls.json.")
    if path.is_file() and path.stat().st_size:
        try:
            calls.load(path)
        except ValueError as error:
            raise ValueError(f"{VARIABLE} adds only to a recording, so name another file. {error}") from None
    return Recorder(path)
