"""Imports the installed MaxText, and lets its TPU attention run on CPU devices."""

import dataclasses
import functools
import importlib
import inspect
import math
import os
import sys
import tempfile
import textwrap
from pathlib import Path
from unittest import mock

import jax
import numpy as np

from splash_attn import splash_attention_kernel as jax_splash
from splash_attn.compat.tokamax import splash_attention_kernel as tokamax_splash

# For checkpoints, images, audio, tokenizers and distributed runs.
UNRELATED_TO_ATTENTION = [
    *("maxtext.common.checkpointing", "PIL", "librosa", "sympy", "drjax", "sentencepiece"),
    *("tiktoken", "tiktoken.load", "tokenizers", "transformers", "pathwaysutils", "pathwaysutils.elastic"),
]
os.environ["DECOUPLE_GCLOUD"] = "TRUE"  # MaxText's own switch for leaving Google Cloud alone.
importlib.import_module("flax.nnx")  # Before the stubs, since Orbax probes for some of them.
sys.modules.update({name: mock.MagicMock() for name in UNRELATED_TO_ATTENTION})
pyconfig = importlib.import_module("maxtext.configs.pyconfig")
attention_op = importlib.import_module("maxtext.layers.attention_op")
FOLDER = Path(attention_op.__file__).parents[1]


def take_the_tpu_branch(method):
    """These methods read the platform off their mesh. Nothing else in them changes."""
    source = textwrap.dedent(inspect.getsource(getattr(attention_op.AttentionOp, method)))
    platform = "self.mesh.devices[(0,) * self.mesh.devices.ndim].platform"
    assert platform in source
    scope = {}
    exec(source.replace(platform, '"tpu"'), vars(attention_op), scope)
    setattr(attention_op.AttentionOp, method, scope[method])


take_the_tpu_branch("__init__")
take_the_tpu_branch("apply_attention")


def interpret_kernels(monkeypatch):
    """MaxText has no setting for that, and on a CPU the calls would take the XLA path."""
    config = tokamax_splash.SplashConfig
    monkeypatch.setattr(
        tokamax_splash, "SplashConfig", lambda **fields: dataclasses.replace(config(**fields), interpret=True)
    )
    monkeypatch.setattr(
        jax_splash, "make_splash_mha", functools.partial(jax_splash.make_splash_mha, interpret=True)
    )


def config_and_mesh(axes, **settings):
    """`axes` gives the sizes of the mesh axes, such as `{"fsdp": 2}`."""
    sizes = {f"ici_{name}_parallelism": size for name, size in axes.items() if name != "fsdp"}
    blocks = ("q", "kv", "kv_compute", "q_dkv", "kv_dkv", "kv_dkv_compute", "q_dq", "kv_dq")
    settings = {
        "skip_jax_distributed_system": True,
        "enable_checkpointing": False,
        "log_config": False,
        "base_output_directory": tempfile.gettempdir(),
        "dtype": "float32",
        "matmul_precision": "highest",
        **{f"sa_block_{name}": 128 for name in blocks},
        **sizes,
        **settings,
    }
    config = pyconfig.initialize(["", str(FOLDER / "configs" / "base.yml")], **settings)
    shape = [axes.get(name, 1) for name in config.mesh_axes]
    devices = np.reshape(jax.devices()[: math.prod(shape)], shape)
    kind = jax.sharding.AxisType[config.shard_mode.value.capitalize()]
    return config, jax.sharding.Mesh(devices, config.mesh_axes, (kind,) * len(shape))
