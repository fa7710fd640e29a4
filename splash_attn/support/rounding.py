"""Whole tiles for a length that they need not divide."""


def tile_count(length: int, block: int) -> int:
    return -(-length // block)


def round_up(length: int, multiple: int) -> int:
    return tile_count(length, multiple) * multiple
