"""Lets a small mask take the path of a long and sparse one."""

from splash_attn.masks import live_tiles, tiles


def list_every_mask(monkeypatch):
    monkeypatch.setattr(live_tiles, "LARGEST_PLAIN_TABLE", 0)
    monkeypatch.setattr(live_tiles, "MOST_LISTED_SHARE", 1)
    monkeypatch.setattr(tiles, "_QUERIES_AT_ONCE", 200)
