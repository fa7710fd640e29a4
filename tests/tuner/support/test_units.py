import pytest

from tuner import TunerError
from tuner.support.units import format_bytes, parse_bytes, parse_count, parse_seconds


@pytest.mark.parametrize(
    ("parse", "text", "value"),
    [
        *[(parse_count, text, 8192) for text in ("8k", "8K", " 8 k", "8192", "8,192", "8_192", 8192, 8192.0)],
        (parse_count, "1M", 1 << 20),
        (parse_count, "1.5k", 1536),
        *[(parse_bytes, text, 2 << 30) for text in ("2GiB", "2 gib", "2G", "2Gi", "2048MiB", 2 << 30)],
        *[(parse_bytes, text, 1_500_000_000) for text in ("1.5 GB", "1500mb", "1.5e9", 1.5e9)],
        (parse_seconds, "10m", 600),
        (parse_seconds, 0.5, 0.5),
    ],
)
def test_sizes_as_people_type_them(parse, text, value):
    assert parse("size", text) == value


@pytest.mark.parametrize(
    ("parse", "text"),
    [
        *[(parse_count, text) for text in ("0", "-8", "2.5", "eight", "", "8kb", True)],
        *[(parse_bytes, text) for text in ("1,5GB", "16", "0GiB", "2 gigs", "nan")],
        (parse_seconds, "0"),
    ],
)
def test_a_doubtful_size_is_refused(parse, text):
    with pytest.raises(TunerError, match=r"^size "):
        parse("size", text)


@pytest.mark.parametrize("count", [1024, 12_345_678, (1 << 30) + 1, 70 << 30])
def test_a_printed_size_is_a_budget_that_fits(count):
    assert count <= parse_bytes("size", format_bytes(count)) <= 1.011 * count
