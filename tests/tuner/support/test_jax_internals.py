import pytest
from jax._src import cloud_tpu_init

from tuner import TunerError
from tuner.support import jax_internals


def test_jax_has_the_flag_and_losing_it_is_an_error(monkeypatch):
    monkeypatch.setattr(cloud_tpu_init, "running_in_cloud_tpu_vm", False)
    jax_internals.lower_for_installed_libtpu()
    assert cloud_tpu_init.running_in_cloud_tpu_vm
    monkeypatch.delattr(cloud_tpu_init, "running_in_cloud_tpu_vm")
    with pytest.raises(TunerError, match="--method modelled"):
        jax_internals.lower_for_installed_libtpu()
