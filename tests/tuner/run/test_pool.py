import atexit
import os
import time

import pytest

from tuner.run.pool import Pool, WorkerError


def test_a_worker_is_replaced_after_a_hang_or_a_crash_and_kept_after_an_error():
    pool = Pool(1, {"GREETING": "hello"}, timeout_s=60)
    try:
        with pool.lease() as worker:
            first = worker.call(os.getpid)
            assert first != os.getpid() and worker.call(os.getenv, "GREETING") == "hello"
            with pytest.raises(WorkerError, match="ValueError: invalid literal"):
                worker.call(int, "x")
            assert worker.call(os.getpid) == first
            with pytest.raises(WorkerError, match=r"crashed \(Aborted\)"):
                worker.call(os.abort)
            second = worker.call(os.getpid)
            worker._timeout_s = 0.2
            with pytest.raises(WorkerError, match=r"hung: no answer in 0\.2 s"):
                worker.call(time.sleep, 60)
            worker._timeout_s = 60
            third, scratch = worker.call(os.getpid), worker.call(os.getenv, "TMPDIR")
    finally:
        pool.close()
    assert len({first, second, third}) == 3 and not os.path.exists(scratch)
    for pid in (first, second, third):
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


def test_an_idle_worker_gets_to_exit_and_so_to_release_its_device(tmp_path):
    pool = Pool(1, {"HOME": None}, timeout_s=60)
    with pool.lease() as worker:
        assert worker.call(os.getenv, "HOME") is None
        worker.call(atexit.register, os.mkdir, tmp_path / "released")
    pool.close()
    assert (tmp_path / "released").exists()
