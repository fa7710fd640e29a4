"""What a check found, and its form as JSON."""

from __future__ import annotations

import dataclasses
import enum
import re
import socket
from typing import Any

from tuner.support import files

CHECK_FORMAT_VERSION = 1
FILE = files.json_kind("a check's result", lambda found: found["check_format_version"] > 0)

_FOLDERS = re.compile(r"(?<![\w./])/(?:[^\s/'\"]+(?: [^\s/'\"]+)?/)+(?=[^\s/])")


class Status(enum.StrEnum):
    PASSED = "passed"
    WRONG = "wrong"
    ERROR = "error"
    CRASHED = "crashed"
    HUNG = "hung"
    SKIPPED = "skipped"
    """The back end or the machine does not cover the case."""
    NOT_RUN = "not run"
    """The check ran out of time, or was interrupted."""

    @property
    def is_failure(self) -> bool:
        return self in (Status.WRONG, Status.ERROR, Status.CRASHED, Status.HUNG)


@dataclasses.dataclass(frozen=True)
class Result:
    """Of one case in one form."""

    case: str
    form: str
    status: Status
    reason: str = ""
    error_share: float | None = None
    """The largest error over the allowed one, if it is finite."""
    least_accurate: str | None = None
    """The result or gradient that `error_share` is of."""
    block_sizes: dict[str, Any] | None = None


@dataclasses.dataclass(frozen=True)
class Timing:
    """Of one library on one workload."""

    name: str
    workload: dict[str, Any]
    library: str
    block_sizes: dict[str, Any] | None = None
    """None for a library that the tuner cannot estimate."""
    modelled_ms: float | None = None
    ms: float | None = None
    failure: str | None = None
    forward_only: bool = False
    likely_error: float | None = None
    """Of `modelled_ms`, as a share."""


@dataclasses.dataclass
class Findings:
    chip: str
    device_kind: str
    devices: int
    interpreted: bool
    selection: str
    """`"full"`, `"quick"` or `"chosen"`."""
    repeats: int
    versions: dict[str, str]
    seconds: float = 0
    results: list[Result] = dataclasses.field(default_factory=list)
    timings: list[Timing] = dataclasses.field(default_factory=list)
    was_interrupted: bool = False

    @property
    def verdict(self) -> str:
        """`"failed"`, `"incomplete"` or `"passed"`. A check that skipped everything has not passed."""
        statuses = {result.status for result in self.results}
        if any(status.is_failure for status in statuses):
            return "failed"
        return "passed" if Status.PASSED in statuses and Status.NOT_RUN not in statuses else "incomplete"

    def to_dict(self) -> dict[str, Any]:
        header = {"check_format_version": CHECK_FORMAT_VERSION, "verdict": self.verdict}
        return header | dataclasses.asdict(self)


def impersonal(message: str) -> str:
    """Without the folders of any path, or this host's name."""
    return re.sub(rf"(?<![\w-]){re.escape(socket.gethostname())}(?![\w-])", "HOST", _FOLDERS.sub("", message))
