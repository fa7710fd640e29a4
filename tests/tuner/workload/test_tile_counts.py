import numpy as np
import pytest

from splash_attn.backends.reference import dense_mask
from splash_attn.inspect import known_mask
from splash_attn.masks.pattern import Band, Lengths, Pattern, SegmentIds
from tuner.workload.tile_counts import TileCounter

IDS = np.stack([np.repeat([7, 2, 5], [100, 200, 84]), np.repeat([0, 1], [256, 128])]).astype(np.int32)[
    :, None
]


@pytest.mark.parametrize(
    "parts",
    [
        {"band": Band(-100, 30)},
        {"band": Band(high=0), "segments": SegmentIds(IDS, IDS)},
        {"lengths": Lengths(np.array([[300], [64]]), np.array([[130], [384]]))},
    ],
)
def test_counts_are_those_of_the_pairs(parts):
    pattern = Pattern(384, 384, **parts)
    pairs, folded = np.asarray(dense_mask(pattern)), known_mask.folded(pattern)
    assert known_mask.is_intervals(folded) and known_mask.live_share(pattern) == pytest.approx(pairs.mean())
    for block_q, block_kv in ((64, 128), (128, 32), (384, 384)):
        tiles = pairs.reshape(len(pairs), 384 // block_q, block_q, -1, block_kv)
        live, full = (x(axis=(2, 4)).sum() / len(pairs) for x in (tiles.any, tiles.all))
        assert TileCounter(folded).count(block_q, block_kv)[:2] == (live, live - full)
