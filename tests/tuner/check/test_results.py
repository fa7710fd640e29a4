import socket

import pytest

from tuner.check.results import impersonal


@pytest.mark.parametrize(
    ("message", "left"),
    [
        ('at loc("/home/ada l/env/site-packages/kernel.py":3)', 'at loc("kernel.py":3)'),
        ("cannot reach ada-laptop:8476", "cannot reach HOST:8476"),
        ("q/k/v need 3/4; see https://example.org/a/b", "q/k/v need 3/4; see https://example.org/a/b"),
    ],
)
def test_a_message_loses_its_folders_and_host_name(message, left, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "ada-laptop")
    assert impersonal(message) == left
