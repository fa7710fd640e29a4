import os
import time

import pytest

from tuner.check.workers import Workers
from tuner.run.pool import WorkerError


def test_an_error_retires_the_worker_since_its_device_may_be_spoiled():
    with Workers(1, {}, 60) as workers:
        (lane,) = workers.lanes
        first = lane.call(os.getpid)
        with pytest.raises(WorkerError, match="ValueError"):
            lane.call(int, "x")
        with pytest.raises(ProcessLookupError):
            os.kill(first, 0)
        assert lane.call(os.getpid) != first


def test_work_done_ahead_may_fail_crash_or_outlast_the_timeout_in_all(tmp_path):
    with Workers(1, {}, 60) as workers:
        (lane,) = workers.lanes
        lane.call_ahead(os.abort, [()])
        first = lane.call(os.getpid)
        lane.call_ahead(os.mkdir, [(tmp_path,), (tmp_path / "made",)])
        assert (tmp_path / "made").exists()
        lane._worker._timeout_s = 2
        lane.call_ahead(time.sleep, [(0.8,), (1.6,), (2.4,)])
        assert lane.call(os.getpid) == first
