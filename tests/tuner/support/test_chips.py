import pytest

from tuner.support.chips import chip_name


@pytest.mark.parametrize(
    ("chip", "names"),
    {
        "v4": ["v4", "v4-8", "TPU v4"],
        "v5e": ["V5E", "v5litepod", "v5litepod-16", "TPU v5 lite", "v5e:2x2"],
        "v5p": ["v5p-128", "tpu-v5p", "TPU v5"],
        "v6e": ["V6E", "trillium", "TPU v6 lite", "v6e-256"],
        "7x": ["tpu7x", "Ironwood", "v7", "tpu-7x"],
        "h100": ["H100", "NVIDIA H100 80GB HBM3", "H200"],
    }.items(),
)
def test_chip_names(chip, names):
    assert {chip_name(name) for name in names} == {chip}
