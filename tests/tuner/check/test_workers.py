import contextlib
import os
import time

import pytest

from tuner.check.ahead import call_ahead
from tuner.run.pool import Worker, WorkerError


def test_an_error_retires_the_worker_since_its_device_may_be_spoiled():
    with contextlib.closing(Worker({}, 60, is_strict=True)) as worker:
        first = worker.call(os.getpid)
        with pytest.raises(WorkerError, match="ValueError"):
            worker.call(int, "x")
        with pytest.raises(ProcessLookupError):
            os.kill(first, 0)
        assert worker.call(os.getpid) != first


def test_work_done_ahead_may_fail_crash_or_outlast_the_timeout_in_all(tmp_path):
    with contextlib.closing(Worker({}, 60, is_strict=True)) as worker:
        call_ahead(worker, os.abort, [()])
        first = worker.call(os.getpid)
        call_ahead(worker, os.mkdir, [(tmp_path,), (tmp_path / "made",)])
        assert (tmp_path / "made").exists()
        worker._timeout_s = 2
        call_ahead(worker, time.sleep, [(0.8,), (1.6,), (2.4,)])
        assert worker.call(os.getpid) == first
