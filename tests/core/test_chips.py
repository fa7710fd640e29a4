"""The one table of chips."""

import pytest
from jax.experimental.pallas import tpu as pltpu

from splash_attn.core import chips


@pytest.mark.parametrize(
    ("kind", "chip"),
    [
        ("TPU v5", "v5p"),
        ("TPU v5 lite", "v5e"),
        ("TPU7", "7x"),
        ("TPU v4 lite", None),
        ("NVIDIA GH200 480GB", "h100"),
        ("NVIDIA H20", "h100"),
        ("NVIDIA A100-SXM4-40GB", None),
        ("NVIDIA B200", None),
    ],
)
def test_device_kinds(kind, chip):
    assert chips.find_chip(kind) == chip


@pytest.mark.parametrize("version", list(pltpu.ChipVersion))
def test_the_chip_that_stands_in_for_a_tpu_has_no_more_vmem(version):
    stand_in = chips.find_chip(version.value) or chips.nearest_tpu(f"TPU {version.value}")
    assert (
        chips.tpu_info(stand_in).vmem_capacity_bytes
        <= pltpu.get_tpu_info_for_chip(version, 1).vmem_capacity_bytes
    )
