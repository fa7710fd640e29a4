import jax.numpy as jnp
import numpy as np
import pytest

import splash_attn
from tuner import TunerError, Workload

QUERY, KEY = np.indices((512, 512))
CAUSAL = KEY <= QUERY
DOCUMENT = np.repeat(np.arange(6), [100, 150, 100, 150, 12, 0])
STRIPES = (QUERY - KEY) % 200 < 150


def workload(**changes):
    return Workload(**{"batch": 2, "seq": 512, "q_heads": 8, "kv_heads": 2, "head_dim": 64} | changes)


def dense(attention):
    return attention.mask_rows(0, np.arange(attention.pattern.q_len))


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"mask": "full"}, np.ones_like(CAUSAL)),
        ({"mask": "Causal"}, CAUSAL),
        ({"mask": "window", "window": 100}, CAUSAL & (QUERY - KEY < 100)),
        ({"mask": "centered", "window": 100}, abs(QUERY - KEY) <= 50),
        ({"mask": "chunked", "chunk": 192}, CAUSAL & (QUERY // 192 == KEY // 192)),
        ({"mask": "packed", "documents": [100, 150]}, CAUSAL & (DOCUMENT[QUERY] == DOCUMENT[KEY])),
        ({"mask": splash_attn.LocalMask((512, 512), (30, 9), 0)}, (KEY - QUERY >= -30) & (KEY - QUERY <= 9)),
        ({"mask": splash_attn.NumpyMask(STRIPES)}, STRIPES),
    ],
)
def test_masks_whole_and_sharded(arguments, expected):
    whole = workload(**arguments).per_chip()
    np.testing.assert_array_equal(dense(whole), expected)
    pairs = 16 * expected.sum()
    assert whole.live_pairs() <= pairs if whole.pattern.needs_stored_tiles else whole.live_pairs() == pairs
    ring = workload(**arguments, seq_shards=2).per_chip()
    np.testing.assert_array_equal(dense(ring), expected[:256, :256])
    gathered = workload(**arguments, seq_shards=4, seq_strategy="all-gather").per_chip()
    np.testing.assert_array_equal(dense(gathered), expected[384:])


@pytest.mark.parametrize("seq", [4, 256])
@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"window": 100},
        {"mask": "centred", "window": 100},
        {"chunk": 192},
        {"chunk": 192, "window": 100},
    ],
)
def test_fewer_queries_are_the_last_ones(arguments, seq):
    expected = dense(workload(**arguments).per_chip())
    arguments = arguments | {"seq": seq, "kv_seq": 512}
    np.testing.assert_array_equal(dense(workload(**arguments).per_chip()), expected[-seq:])
    gathered = workload(**arguments, seq_shards=2, seq_strategy="all-gather").per_chip()
    np.testing.assert_array_equal(dense(gathered), expected[-seq // 2 :])
    ring = workload(**arguments, seq_shards=2).per_chip()
    np.testing.assert_array_equal(dense(ring), expected[256 - seq // 2 : 256, :256])


@pytest.mark.parametrize("offset", [0, 508])
def test_a_mask_object_places_its_own_queries(offset):
    mask = splash_attn.CausalMask((4, 512), offset)
    found = dense(workload(seq=4, kv_seq=512, mask=mask, window=100).per_chip())
    np.testing.assert_array_equal(found, (CAUSAL & (QUERY - KEY < 100))[offset : offset + 4])


@pytest.mark.parametrize(("shards", "heads"), [(1, (8, 2)), (2, (4, 1)), (8, (1, 1))])
def test_batch_and_head_shards(shards, heads):
    attention = workload(batch_shards=2, head_shards=shards, dtype=jnp.float16).per_chip()
    assert (
        attention.problem.batch,
        attention.problem.q_heads,
        attention.problem.kv_heads,
        attention.problem.dtype,
    ) == (1, *heads, "float16")


@pytest.mark.parametrize(
    ("given", "lengths"),
    [("412", (412,)), (412, (412,)), ("100, 200", (100, 200)), (np.array([7, 9]), (7, 9))],
)
def test_documents_as_people_write_them(given, lengths):
    assert workload(documents=given).documents == lengths


@pytest.mark.parametrize("mistake", [{"seq": None}, {"batch": None}, {"soft_cap": "50"}])
def test_a_mistake_is_named(mistake):
    with pytest.raises(TunerError, match=next(iter(mistake))):
        workload(**mistake)


def test_the_fingerprint_sees_every_document():
    first, second = (workload(seq=8192, documents=[4000, size, 4000]).per_chip() for size in (100, 101))
    assert first.fingerprint != second.fingerprint
