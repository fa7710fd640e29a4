"""A ring whose shards live in two processes on this host. Run as a module, this file is one of them."""

import functools
import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
from jaxlib import _jax

import splash_attn
from tests.sharding.meshes import QUICKLY, make_mesh, operands, plain_attention


def test_a_ring_across_two_processes():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    environment |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    commands = [[sys.executable, "-m", "tests.sharding.test_two_processes", address, rank] for rank in "01"]
    options = {"cwd": Path(__file__).parents[2], "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    processes = [subprocess.Popen(command, env=environment, text=True, **options) for command in commands]
    try:
        outputs = [process.communicate(timeout=240)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    for process, output in zip(processes, outputs, strict=True):
        assert process.returncode == 0 and "8 shards match" in output, output


def main(address, rank):
    # Left to itself, Gloo listens on whatever address the host's name has.
    on_loopback = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    _jax.make_gloo_tcp_collectives = on_loopback
    jax.distributed.initialize(
        address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    arrays, sharding = operands(64), jax.NamedSharding(make_mesh(seq=4), jax.P(None, "seq"))
    assert jax.process_count() == 2 and not sharding.is_fully_addressable

    def step(attend, *arrays):
        out, pull_back = jax.vjp(attend, *arrays)
        return out, *pull_back(out)

    def ring(q, k, v):
        return splash_attn.context_parallel_attention(q, k, v, axis_name="seq", is_causal=True)

    placed = [jax.make_array_from_callback(x.shape, sharding, x.__getitem__) for x in arrays]
    results = jax.jit(step, static_argnums=0, compiler_options=QUICKLY)(ring, *placed)
    expected = jax.jit(step, static_argnums=0, compiler_options=QUICKLY)(
        lambda *x: plain_attention(*x, is_causal=True)[0], *arrays
    )
    pairs = [
        (s, wanted)
        for result, wanted in zip(results, expected, strict=True)
        for s in result.addressable_shards
    ]
    for shard, wanted in pairs:
        np.testing.assert_allclose(shard.data, np.asarray(wanted)[shard.index], atol=2e-5)
    print(len(pairs), "shards match")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
