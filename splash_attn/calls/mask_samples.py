"""The values that a call's traced mask takes: in local and global layers, say, or over many batches."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from splash_attn.masks.pattern import Pattern

_MOST_SAMPLES = 3
"""The tuner times every trial on each."""
_ALIKE_RATIO = 2


class MaskSample(NamedTuple):
    """One mask, which stands for all those that are about as sparse."""

    pattern: Pattern
    """Its arrays are NumPy's."""
    rough_share: float
    """Of the pairs that attend, as `known_mask.rough_share` finds it."""
    passes: float
    last_seen: int = 0
    """In a recording, the number of the forward pass."""


def grouped(samples: Iterable[MaskSample]) -> tuple[MaskSample, ...]:
    """Joins the most alike until a few distinct ones are left. The commonest comes first."""
    found = sorted(samples, key=lambda sample: sample.rough_share)
    while len(found) > 1:
        gaps = np.diff([math.log(max(x.rough_share, 1 / x.pattern.kv_len)) for x in found])
        if len(found) <= _MOST_SAMPLES and gaps.min() >= math.log(_ALIKE_RATIO):
            break
        closest = int(gaps.argmin())
        pair = found[closest : closest + 2]
        kept = max(pair, key=lambda sample: (sample.last_seen, sample.passes))
        found[closest : closest + 2] = [kept._replace(passes=pair[0].passes + pair[1].passes)]
    return tuple(sorted(found, key=lambda sample: -sample.passes))
