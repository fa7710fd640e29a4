"""The back ends, what each can do, and which of them runs a call on a chip."""

from __future__ import annotations

import dataclasses
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from splash_attn.core import chips
from splash_attn.core.backend import Inputs, KeyStorage, Pass, Problem
from splash_attn.core.options import Operands, Options
from splash_attn.core.target import CHIP_VARIABLE, Target, named_chip
from splash_attn.pair_functions.program import GeneralProgram
from splash_attn.support.warn import warn_once

_FEATURES = {
    "pattern.band": "causal masks and windows",
    "pattern.fixed": "mask objects and NumPy masks",
    "pattern.intervals": "KeyIntervals and traced windows or offsets",
    "pattern.segments": "segment_ids and padding masks",
    "pattern.dense": "mask arrays",
    "pattern.lengths": "sequence lengths",
    "pattern.blocks": "BlockMask",
    "pattern.function": "mask_mod",
    "scoring.soft_cap": "logits_soft_cap",
    "scoring.function": "bias, score_mod and a traced scale",
    "scoring.sinks": "sinks",
    "scoring.dropout": "dropout",
    "scoring.scales": "Quantized",
    "scoring.returns_max_logit": "return_max_logits",
    "scoring.is_invariant": "invariant=True",
}
"""The optional fields of `Pattern` and `Scoring`, each with the arguments that set it, for messages.

They are spelled out so that a new field reaches no back end until one declares it.
"""
_EVERY_PASS = frozenset({Pass.FORWARD, Pass.TRAINING_FORWARD, Pass.BACKWARD, Pass.TANGENT})


@dataclasses.dataclass(frozen=True)
class Entry:
    """What a back end declares. It is never handed anything else."""

    name: str
    """As `implementation` gives it."""
    label: str
    """As `explain` shows it."""
    title: str
    """As messages name it."""
    package: str
    """In `splash_attn.backends`. It exports the functions of `Backend`, and is imported on first use."""
    chips: tuple[str, ...]
    dtypes: tuple[str, ...]
    features: frozenset[str] = frozenset(_FEATURES)
    """As `Inputs.features` names them."""
    passes: frozenset[Pass] = _EVERY_PASS
    key_storages: frozenset[KeyStorage] = frozenset(KeyStorage)
    reads_eight_bits: bool = False
    """In a forward pass. The other passes are handed such operands widened."""
    runs_any_function: bool = False
    """Whether a function of pairs may be a `GeneralProgram`."""
    takes_symbolic_batch: Callable[[Inputs], bool] = lambda inputs: False
    """Whether it can run this call on a batch whose size `jax.export` leaves open, and not row by row."""
    is_tunable: bool = True
    """Whether it exports the functions of `KernelBackend` too."""
    has_layouts: bool = False
    """Whether it reads `[batch, heads, seq, dim]` in a `QKVLayout`, and not `[batch, seq, heads, dim]`."""
    fused_backward_repeats: bool = True
    """Whether it gives the same bits on every run, as the split backward always does."""
    is_external: bool = False
    """Whether its kernels are another library's. It then exports `unsupported_operands` too."""
    fastest_on: tuple[str, ...] = ()
    """The chips on which it goes before the entries that are listed ahead of it."""

    @property
    def backend(self) -> Any:
        return importlib.import_module(f"splash_attn.backends.{self.package}")

    def obstacle(self, operands: Operands, chip: str) -> str | None:
        """Why it cannot run this pass, or None."""
        inputs, problem = operands.inputs, Problem.of(operands.inputs)
        if problem.dtype not in self.dtypes:
            return f"they take {', '.join(self.dtypes[:-1])} and {self.dtypes[-1]}, not {problem.dtype}"
        if any(problem.eight_bits) and not self.reads_eight_bits:
            return "they take no 8-bit inputs"
        if missing := sorted(inputs.features - self.features):
            return f"they lack {', '.join(_FEATURES.get(name, name) for name in missing)}"
        if operands.needed_pass not in self.passes:
            return f"they have no {operands.needed_pass.name.lower()} pass"
        if inputs.key_storage not in self.key_storages:
            return f"they cannot read {inputs.key_storage.value}"
        if self.is_external and (obstacle := self.backend.unsupported_operands(operands)):
            return obstacle
        for function in filter(None, (problem.score_function, problem.mask_function)):
            if isinstance(function.program, GeneralProgram) and not self.runs_any_function:
                return function.program.obstacle
        if jax.export.is_symbolic_dim(problem.batch):  # Where that matters, kernels take one row at a time.
            problem = dataclasses.replace(problem, batch=1)
        obstacle = self.backend.unsupported(problem, chip)
        if obstacle is None and operands.needed_pass == Pass.TANGENT:
            return self.backend.unsupported_tangent(problem, chip)
        return obstacle


_UP_TO_32_BITS = ("bfloat16", "float16", "float32")
XLA = Entry(
    name="xla",
    label="xla",
    title="the XLA path",
    package="xla",
    chips=(),
    dtypes=(*_UP_TO_32_BITS, "float64"),
    reads_eight_bits=True,
    runs_any_function=True,
    takes_symbolic_batch=lambda inputs: inputs.pattern.dense is None and not inputs.scoring.is_invariant,
    is_tunable=False,
)
"""Serves every chip and platform, after its kernels."""
KERNELS = (
    Entry(
        name="tpu",
        label="tpu",
        title="the TPU kernels",
        package="tpu",
        chips=chips.TPU_CHIPS,
        dtypes=_UP_TO_32_BITS,
        reads_eight_bits=True,
        has_layouts=True,
        # Its grid can be symbolic, but no table of live or stored tiles can.
        takes_symbolic_batch=lambda inputs: not jax.tree.leaves((inputs.pattern, inputs.scoring)),
    ),
    Entry(
        name="hopper",
        label="gpu",
        title="the Hopper kernels",
        package="gpu.sm90",
        chips=("h100",),
        dtypes=_UP_TO_32_BITS,
        reads_eight_bits=True,
        fused_backward_repeats=False,
    ),
    Entry(
        name="ampere",
        label="ampere",
        title="the Ampere kernels",
        package="gpu.sm80",
        chips=tuple(chips.GPUS),
        dtypes=("bfloat16", "float16"),
        reads_eight_bits=True,
        fused_backward_repeats=False,
    ),
    Entry(
        name="cudnn_only",
        label="cuDNN",
        title="the cuDNN kernels",
        package="cudnn",
        chips=tuple(chips.GPUS),
        dtypes=("bfloat16", "float16"),
        features=frozenset({"pattern.band", "pattern.lengths", "scoring.sinks"}),
        passes=_EVERY_PASS - {Pass.TANGENT},
        key_storages=frozenset({KeyStorage.DENSE}),
        is_tunable=False,
        fused_backward_repeats=False,
        is_external=True,
        fastest_on=("b200",),
    ),
)
"""Where several serve a chip, the fastest is first, but for `Entry.fastest_on`."""
IMPLEMENTATIONS = {entry.name: entry.name for entry in (*KERNELS, XLA)} | {"gpu": "gpu", "cudnn": "gpu"}
"""What users may pass, and what each means. "gpu" is the fastest kernels for the card, and `jax.nn` calls
that "cudnn"."""
_USUAL_CHIPS = {"tpu": "v6e", "gpu": "h100"}


class Choice(NamedTuple):
    entry: Entry
    chip: str
    """One of `chips.CHIPS`, or the platform's name on the XLA path."""
    fallback_reason: str | None = None
    """Why the chip's fastest kernels were passed over."""
    assumption: str | None = None
    """Why `chip` is not known to be the real one."""

    def warn(self, kind: Pass = Pass.FORWARD) -> None:
        if self.fallback_reason and self.entry is XLA and kind == Pass.TANGENT:
            warn_once(f"{self.fallback_reason}, so its jvp takes the slower XLA path.")
        elif self.fallback_reason and self.entry is XLA:
            warn_once(
                f"{self.fallback_reason}, so it takes the slower XLA path. "
                'Pass implementation="xla" to accept that.'
            )
        if self.assumption:
            warn_once(
                f"{self.assumption}, so the kernels take the sizes for {self.chip}. To name the chip, "
                f"set {CHIP_VARIABLE} to one of {', '.join(chips.CHIPS)}."
            )


def kernels_for(chip: str | None) -> list[Entry]:
    """The fastest first."""
    return sorted((x for x in KERNELS if chip in x.chips), key=lambda entry: chip not in entry.fastest_on)


def tunable_for(chip: str) -> Entry | None:
    """The kernels whose sizes the tuner searches, and that `splash-tune check` tests."""
    return next((entry for entry in kernels_for(chip) if entry.is_tunable), None)


def choose(options: Options, target: Target, operands: Operands) -> Choice:
    """The fastest back end that can run the pass. Refuses a call that the named kernels cannot."""
    platform = options.platform or target.platform
    if platform not in ("tpu", "gpu"):
        return _on_xla(target, operands)
    named = next((entry for entry in KERNELS if entry.name == options.implementation), None)
    chip, assumption = _chip_of(target if target.platform == platform else Target(platform), options, named)
    reasons: list[str] = []
    for entry in kernels_for(chip):
        if named not in (None, entry):
            continue
        assert chip is not None
        obstacle = entry.obstacle(operands, chip)
        if obstacle is None and entry.is_external:
            obstacle = _only_ours_can(options, target)
        if obstacle is None:
            return Choice(entry, chip, "; ".join(reasons) or None, assumption)
        reasons.append(f"{entry.title} cannot run this call ({obstacle})")
    kernels = named.title if named else f"the {platform.upper()} kernels"
    reason = "; ".join(reasons) or f"{kernels} cannot run on the {target.device_kind or chip}"
    if options.implementation is not None and operands.tangents is not None:
        choose(options, target, operands._replace(tangents=None))  # The tangent pass alone may run elsewhere.
    elif options.implementation is not None:
        raise ValueError(
            f'implementation="{options.implementation}": {reason}. Pass implementation=None for the fastest '
            'back end that can, or implementation="xla".'
        )
    return _on_xla(target, operands)._replace(fallback_reason=reason)


def _only_ours_can(options: Options, target: Target) -> str | None:
    """Why another library's kernels cannot honour the caller's options, or None.

    They may not just ignore `block_sizes`, which is one way to ask for gradients that repeat.
    """
    if options.interpret:
        return "they have no interpreter"
    if options.block_sizes is not None:
        return "they take no block_sizes"
    return "jax.export cannot store them" if target.is_exported else None


def _on_xla(target: Target, operands: Operands) -> Choice:
    if obstacle := XLA.obstacle(operands, target.platform):
        raise NotImplementedError(f"No back end can run this call ({obstacle}).")
    return Choice(XLA, target.platform)


def _chip_of(target: Target, options: Options, named: Entry | None) -> tuple[str | None, str | None]:
    """The chip, which is None for a device with no kernels, and any assumption behind it."""
    platform, kind = target.platform, target.device_kind
    chip = target.chip if target.chip or target.capability else named_chip(platform)
    usual = _USUAL_CHIPS[platform]
    if named is not None and usual not in named.chips:
        usual = named.chips[0]
    if options.interpret:  # Any device can stand in, and no speed is at stake.
        return chip if chip in (named.chips if named else chips.CHIPS) else usual, None
    if chip or target.capability:
        return chip, None
    if kind is None:
        assumed = usual if platform == "gpu" else chips.nearest_tpu(None)
        return assumed, f"this {platform.upper()} program names no chip"
    return chips.nearest_tpu(kind) if platform == "tpu" else None, f"there are no tuned sizes for a {kind}"
