"""The sums behind the terms' gradients, outside any kernel."""

import dataclasses

import jax
import numpy as np
import pytest

from splash_attn import BlockSizes
from splash_attn.backends.gpu.mods import exact_sums, gradients
from splash_attn.backends.gpu.mods.runs import Run, in_runs
from splash_attn.backends.gpu.mods.threads import WARP, Threads
from splash_attn.backends.gpu.sm90.config.plan import HopperPlan
from splash_attn.backends.gpu.tile_scheduler import Order
from splash_attn.core.backend import Kernel, Problem
from splash_attn.pair_functions.terms import TermKind, TermType

PLACES = {
    gradients._row_sums: lambda row, column: row,
    gradients._column_sums: lambda row, column: column,
    gradients._diagonal_sums: lambda row, column: column - row + 64,
}


@pytest.mark.parametrize("width", [16, 80])
@pytest.mark.parametrize("reduce", PLACES)
def test_shuffles_bring_each_value_to_its_place_once(reduce, width):
    tile, threads = np.random.default_rng(0).integers(-99, 99, (64, width)).astype(np.float32), Threads(True)
    index, sums = reduce(threads, threads.seat(), threads.split(tile))
    found, expected = np.zeros((2, width + 64 + 2 * WARP))
    np.add.at(found, index + WARP * np.arange(len(sums))[:, None], sums)
    np.add.at(expected, PLACES[reduce](*np.indices(tile.shape)), tile)
    np.testing.assert_array_equal(found, expected)


def test_exact_sums_read_back_as_the_sum_of_what_was_added():
    rng = np.random.default_rng(0)
    values = (rng.standard_normal((500, 40)) * np.geomspace(1e-20, 1e30, 40)).astype(np.float32)
    fractions, exponents = np.frexp(values)
    bins, shifts = np.divmod(exponents + 126, 16)
    sums = np.zeros((exact_sums.BINS, 40), np.int64)
    np.add.at(sums, (bins, np.arange(40)), (fractions * 2**24).astype(np.int64) << shifts)
    np.testing.assert_allclose(exact_sums.totals(sums.view(np.int32)), values.sum(0, np.float64), rtol=3e-7)


@pytest.mark.parametrize(
    ("batch", "q_len", "by_batch", "by_head"),
    [(48, 256, False, True), (6, 64, False, False), (5, 640, True, False)],
)
def test_only_one_run_adds_to_each_copy_of_a_shared_bias(batch, q_len, by_batch, by_head):
    problem, rows = Problem(batch, q_len, 256, 12, 6, 64, 64, "bfloat16", 256), q_len // 64
    plan = HopperPlan.of(Kernel.DQ, BlockSizes(64, 64, block_q_dq=64, block_kv_dq=64), problem, "h100")
    bias = TermType(TermKind.PAIR, "float32", by_batch, by_head, False, True)
    plan = dataclasses.replace(plan, features=dataclasses.replace(plan.features, terms=(bias,)))
    run = Run.of(plan, batch, 12, rows)
    order = in_runs(Order.of(plan, (batch, 12, rows), 2**16), run)
    items = jax.jit(order.item)(np.arange(order.count, dtype=np.int32))
    assert (
        len(set(zip(*jax.device_get(items), strict=True))) == batch * 12 // plan.heads * rows == order.count
    )
    copy = run.copy_of(items.batch, items.head, plan)
    targets = np.stack(
        [items.batch if by_batch else copy[0], items.head if by_head else copy[1], items.row], 1
    )
    assert run.length >= 6
    assert (targets.reshape(-1, run.length, 3) == targets[:: run.length, None]).all()
    assert len(np.unique(targets, axis=0)) == order.count // run.length
