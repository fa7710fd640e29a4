"""The replay, on listings short enough to count by hand."""

import numpy as np
import pytest

from tuner.offline.replay import replay
from tuner.support.chips import TPUS
from tuner.support.errors import ReplayError

V6E = TPUS["v6e"]


def listing(*bundles):
    """A bundle is its instructions, or (label, instructions, comment)."""
    parts = [each if isinstance(each, tuple) else ("", each, "") for each in bundles]
    return "\n".join(
        f" {hex(at) if at else 0} {label:2}: > {{ {body} }} /* {note} */"
        for at, (label, body, note) in enumerate(parts)
    )


def cycles(ms, tpu=V6E):
    return round(ms * tpu.clock_hz / 1e3)


def loop(*setup):
    """Runs a body of 7 bundles, with one matmul, `s1` times."""
    return listing(
        *setup,
        "%s90_s0 = smov.u32 0",
        ("LB", "%s91_s0 = sadd.s32 1, %s90_s0 ;; %92 = vmatmul.bf16.gmra.mxu0 %v1_v0", "Start region 7"),
        "%p93_p0 = scmp.ge.s32.totalorder %s91_s0, %s1_s1",
        "%94 = sbr.rel (!%p93_p0) target = $region7",
        *[""] * 4,
    )


def turns(*setup, operands=None):
    return replay(loop(*setup), operands or {}, V6E).grid_steps


def test_counts_bundles_with_their_delay_slots():
    result = replay(loop("%s1_s1 = smov.u32 10"), {}, V6E)
    assert cycles(result.ms) == 2 + 10 * 7
    assert result.matrix_macs == 10 * 16 * 256 * 256


@pytest.mark.parametrize(
    ("instruction", "expected"),
    [
        ("ssub.s32 %s2_s2, 4294967295", 13),
        ("smul.u32 3, %s2_s2", 36),
        ("sshll.u32 %s2_s2, 2", 48),
        ("sshrl.u32 %s3_s3, 28", 15),
        ("sand.u32 %s3_s3, 15", 8),
        ("smax.s32 %s3_s3, %s2_s2", 12),
        ("smin.u32 %s3_s3, %s2_s2", 12),
        ("sclz %s2_s2", 28),
        ("smulhi.u32 %s3_s3, %s2_s2", 11),
        ("scalar_select /*predicate=*/%p4_p1, /*on_true=*/5, /*on_false=*/6", 5),
        ("smov.u32 (!%p4_p1, %s0_s1), 9", 2),
    ],
)
def test_arithmetic(instruction, expected):
    setup = "%s0_s1 = smov.u32 2 ;; %s2_s2 = smov.u32 12 ;; %s3_s3 = smov.u32 4294967288"
    negative = "%p4_p1 = scmp.lt.s32.totalorder %s3_s3, 0"
    assert turns(setup, negative, f"%s1_s1 = {instruction}") == expected


def test_a_bundle_reads_before_it_writes():
    swap = "%s5_s2 = smov.u32 %s3_s1 ;; %s1_s1 = smov.u32 %s2_s2"
    assert turns("%s3_s1 = smov.u32 3 ;; %s2_s2 = smov.u32 8", swap) == 8


def test_values_survive_a_spill():
    spill = "[smem:[#allocation9_spill]]"
    assert turns("%s2_s2 = smov.u32 6", f"%3 = sst {spill} %s2_s2", f"%s1_s1 = sld {spill}") == 6


FROM_TABLE = (
    "%s2_s2 = inlined_call_operand.hbm [shape: s32[8], index: 0, kind: input, shape index: {}]",
    "%3 = dma.hbm_to_smem %s2_s2, 1, [#allocation4], [#allocation1]",
    "%4 = dma.done.wait [#allocation1], 1",
    "%s1_s1 = sld [smem:[#allocation4 + $0x2]]",
)


def test_a_table_steers_the_kernel():
    assert turns(*FROM_TABLE, operands={0: np.array([1, 1, 23], np.int32).tobytes()}) == 23


def test_stalls_until_a_dma_arrives():
    start = "%1 = dma.hbm_to_vmem [thread:$0] %s1_s1, 51250, %s2_s2, [#allocation1]"
    result = replay(listing(start, "%2 = dma.done.wait [#allocation1], 51250"), {}, V6E)
    assert result.hbm_bytes == 1_640_000
    assert (cycles(result.issue_ms), cycles(result.ms)) == (
        2,
        1750 + 875 + 1,
    )  # 1 us of bytes, 0.5 of latency.


@pytest.mark.parametrize(
    ("chip", "first", "expected"),
    [
        ("v5e", "bf16.gmra.mxu0", 17),
        ("v5e", "f32.gmra.mxu0", 9),
        ("v5e", "lmr.bf16.gmra.16.mxu0", 9),
        ("v5e", "s8.gmra.mxu0", 17),
        ("v5e", "bf16.gmra.mxu1", 2),
        ("7x", "mubr.bf16.gmra.mrb[4].mxu0", 9),
        ("v6e", "mubr.bf16.gmra.mxu0", 2),
    ],
)
def test_waits_for_a_busy_matrix_unit(chip, first, expected):
    text = listing(f"%1 = vmatmul.{first} %v1_v0", "%2 = vmatmul.bf16.gmra.mxu0 %v1_v0")
    assert cycles(replay(text, {}, TPUS[chip]).ms, TPUS[chip]) == expected


def test_the_slower_of_two_cores_counts():
    text = loop("%s2_s2 = sld [smem:[#allocation0]]", "%s1_s1 = sadd.s32 5, %s2_s2")
    result = replay(text, {}, TPUS["v5p"])
    assert (result.grid_steps, result.matrix_macs) == (6, 11 * 16 * 128 * 128)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a format from the future", "no bundles"),
        (loop(*FROM_TABLE), "cannot compute"),
        (loop("%s1_s1 = spop %5"), "cannot compute"),
        (loop("%s1_s1 = snovel.u32 3, 4"), "cannot compute"),
        (loop("%s1_s1 = smov.u32 __import__('os').abort()", "%2 = sjump 4"), "sjump is not modelled"),
        (listing("%1 = sbr.rel target = $region3"), "region 3"),
        (listing("%2 = dma.done.wait [#allocation1], 16"), "never started"),
    ],
)
def test_refuses_what_it_does_not_understand(text, message):
    with pytest.raises(ReplayError, match=message):
        replay(text, {}, V6E)


def test_an_unknown_value_that_steers_nothing_is_harmless():
    assert turns("%s7_s7 = spop %5", "%8 = sst [smem:[#allocation3]] %s7_s7", "%s1_s1 = smov.u32 4") == 4


def test_an_endless_loop_is_refused(monkeypatch):
    monkeypatch.setattr("tuner.offline.replay.core._MOST_BLOCKS", 1000)
    with pytest.raises(ReplayError, match="does not end"):
        replay(listing(("LB", "%1 = sbr.rel target = $region3", "Start region 3"), *[""] * 4), {}, V6E)
