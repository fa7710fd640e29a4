"""Lets a small mask take the path of a long and sparse one."""

from splash_attn.masks import live_tiles


def list_every_mask(monkeypatch):
    monkeypatch.setattr(live_tiles, "LARGEST_PLAIN_TABLE", 0)
    monkeypatch.setattr(live_tiles, "MOST_LISTED_SHARE", 1)
