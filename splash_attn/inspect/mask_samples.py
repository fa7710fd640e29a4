"""The values that a call's traced mask takes: in local and global layers, say, or over many batches."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

from splash_attn.masks.pattern import Pattern

_MOST_SAMPLES = 3
"""The tuner times every trial on each."""
_ALIKE_RATIO = 1.5
_BINS_PER_DOUBLING = 2


class MaskSample(NamedTuple):
    """One mask, which stands for all those that are about as sparse."""

    pattern: Pattern
    """Its arrays are NumPy's."""
    rough_share: float
    """Of the pairs that attend, as `known_mask.rough_share` finds it."""
    passes: float


class Tally:
    """Counts masks by how sparse they are, and keeps only the latest of each sparsity."""

    def __init__(self) -> None:
        self._bins: dict[int, MaskSample] = {}

    def add(self, sample: MaskSample) -> None:
        share = max(sample.rough_share, 1 / sample.pattern.kv_len)
        number = round(_BINS_PER_DOUBLING * math.log2(share))
        earlier = self._bins[number].passes if number in self._bins else 0
        self._bins[number] = sample._replace(passes=sample.passes + earlier)

    def samples(self) -> tuple[MaskSample, ...]:
        return grouped(self._bins.values())


def grouped(samples: Iterable[MaskSample]) -> tuple[MaskSample, ...]:
    """Joins the most alike until a few distinct ones are left. The commonest comes first."""
    groups = [[sample] for sample in sorted(samples, key=lambda sample: sample.rough_share)]
    while len(groups) > 1:
        losses = list(itertools.starmap(_loss, itertools.pairwise(groups)))
        if len(groups) <= _MOST_SAMPLES and min(losses) > 0:
            break
        closest = losses.index(min(losses))
        groups[closest] += groups.pop(closest + 1)
    return tuple(sorted(map(_typical, groups), key=lambda sample: -sample.passes))


def _loss(sparser: list[MaskSample], denser: list[MaskSample]) -> float:
    """Ward's: the variance that joining them adds. It counts as none between groups that are alike."""
    low, high = _mean_share(sparser), _mean_share(denser)
    if high <= _ALIKE_RATIO * low:
        return 0
    return (high - low) ** 2 / (1 / _passes(sparser) + 1 / _passes(denser))


def _typical(group: list[MaskSample]) -> MaskSample:
    mean = _mean_share(group)
    return min(group, key=lambda sample: abs(sample.rough_share - mean))._replace(passes=_passes(group))


def _mean_share(group: list[MaskSample]) -> float:
    return sum(sample.rough_share * sample.passes for sample in group) / _passes(group)


def _passes(group: list[MaskSample]) -> float:
    return sum(sample.passes for sample in group)
