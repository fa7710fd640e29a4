"""A few masks stand for the many that a call meets."""

import numpy as np
import pytest

from splash_attn.inspect.mask_samples import MaskSample, Tally
from splash_attn.masks.pattern import Pattern

DRAWS = np.random.default_rng(0).uniform(0.06, 1, 300) ** 2


@pytest.mark.parametrize(
    ("shares", "count"),
    [
        ([0.26] + [0.5] * 31, 2),
        ([0.4, 0.5, 0.45], 1),
        ([0.016, 0.06, 0.22, 0.5] * 8, 3),
        (([0.5] * 20 + [0.28, 0.15, 0.08, 0.048]) * 3, 3),
        (DRAWS, 3),
        ([0.0, 0.0], 1),
    ],
)
def test_the_samples_keep_the_passes_and_about_the_mean_share(shares, count):
    tally = Tally()
    for share in shares:
        tally.add(MaskSample(Pattern(1024, 1024), share, 1))
    _, kept, passes = zip(*tally.samples(), strict=True)
    assert len(kept) == count and sum(passes) == len(shares) and passes[0] == max(passes)
    assert np.average(kept, weights=passes) == pytest.approx(np.mean(shares), rel=0.2)
