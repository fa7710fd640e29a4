"""The one table of chips."""

import pytest
from jax.experimental.pallas import tpu as pltpu

from splash_attn.core import chips
from splash_attn.core.target import Target


@pytest.mark.parametrize(
    ("kind", "chip"),
    [
        ("TPU v5", "v5p"),
        ("TPU v5 lite", "v5e"),
        ("TPU7", "7x"),
        ("TPU v4 lite", None),
        ("NVIDIA GH200 480GB", "h100"),
        ("NVIDIA H20", "h100"),
        ("NVIDIA A100-SXM4-40GB", "a100"),
        ("NVIDIA RTX A1000", "a10"),
        ("NVIDIA L40S", "l4"),
        ("NVIDIA GeForce RTX 4090", "l4"),
        ("Tesla T4", None),
        ("NVIDIA B200", "b200"),
    ],
)
def test_device_kinds(kind, chip):
    assert chips.find_chip(kind) == chip


@pytest.mark.parametrize("version", [x for x in pltpu.ChipVersion if x.value not in ("v2", "v3")])
def test_the_chip_that_stands_in_for_a_tpu_has_no_more_vmem(version):
    stand_in = chips.find_chip(version.value) or chips.nearest_tpu(f"TPU {version.value}")
    assert (
        chips.tpu_info(stand_in).vmem_capacity_bytes
        <= pltpu.get_tpu_info_for_chip(version, 1).vmem_capacity_bytes
    )


@pytest.mark.parametrize(
    ("capability", "chip"),
    [("9.0", "h100"), ("8.7", "a10"), ("10.3", "b200"), ("13.0", "rtx5090"), ("7.5", None), ("gfx942", None)],
)
def test_a_card_is_known_by_its_compute_capability_whatever_its_name(capability, chip):
    assert Target("gpu", "NVIDIA L20Y", 132, capability).chip == chip
