"""Cases that go wrong on purpose. A worker imports this module to unpickle them."""

import os
import time
from pathlib import Path

import jax.numpy as jnp

from splash_attn.backends.tpu import backward_tile, tile_math
from tuner.check.case import Case, Shape

TINY = Shape(batch=1, q_heads=1, kv_heads=1, q_len=100, kv_len=100, head_dim=16)


class OneForm(Case):
    def forms(self, chip):
        return super().forms(chip)[:1]


def tiny(name, *features, **others):
    return OneForm(name, features, **{"shape": TINY, "forward_only": True} | others)


def lose_a_column(shape):
    """From now on, each product in this worker's backward kernels leaves one term out."""

    def multiplier(*settings):
        product = tile_math.multiplier(*settings)
        return lambda left, right, **how: product(left * (jnp.arange(left.shape[1]) != 3), right, **how)

    backward_tile.multiplier = multiplier
    return {}


def look_up_by_score(shape):
    return {"score_mod": lambda score, *_: jnp.sin(jnp.arange(99.0))[(9 * abs(score)).astype(int)]}


def crash(shape):
    os.abort()


def hang(shape):
    time.sleep(3600)


def fail(shape):
    raise RuntimeError(f"see `{Path.home() / 'alice' / 'kernel.py'}` | <b>now</b>")
