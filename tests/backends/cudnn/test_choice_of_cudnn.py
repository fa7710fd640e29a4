"""Which calls go to cuDNN, and what they lower to. None of this needs a GPU."""

import functools
import re
import warnings

import jax
import jax.numpy as jnp
import pytest

import splash_attn
from splash_attn.backends.gpu import sm80
from splash_attn.core.backend import Outputs
from splash_attn.support import jax_internals
from tests.sharding.meshes import make_mesh


def arrays(q_len=256, kv_len=256, dim=64, dtype=jnp.bfloat16):
    return [jax.ShapeDtypeStruct((2, n, 2, dim), dtype) for n in (q_len, kv_len, kv_len)]


def step(**how):
    def loss(*qkv):
        return sum(x.sum() for x in jax.tree.leaves(splash_attn.dot_product_attention(*qkv, **how)))

    return jax.value_and_grad(loss, (0, 1, 2))


def cudnn_calls(function, *given):
    """Each one's name, mask type and window."""
    text = jax.jit(function).trace(*given).lower(lowering_platforms=("cuda",)).as_text().replace("\\22", "")
    return re.findall(r"__cudnn\$fmha(\w+).*mask_type: (\w+).*sliding_window_length: (\d+)", text)


@pytest.fixture
def on_a_b200(monkeypatch):
    """With something cheap in place of the ampere kernels."""
    monkeypatch.setenv("SPLASH_ATTN_CHIP", "b200")
    monkeypatch.setattr(sm80, "forward", lambda x, _: Outputs(x.q, x.q[..., 0].astype(jnp.float32)))
    monkeypatch.setattr(sm80, "backward", lambda x, *_: x.differentiated)
    jax.clear_caches()
    with warnings.catch_warnings(action="error"):
        yield
    jax.clear_caches()


@pytest.mark.parametrize("implementation", [None, "gpu", "cudnn"])
def test_it_is_first_on_a_b200_alone(implementation):
    def backend(chip):
        (row,) = splash_attn.explain(step(implementation=implementation), *arrays(), chip=chip)
        return row.backend, row.fallback_reason

    expected = {"b200": "cuDNN", "h100": "gpu", "a100": "ampere", "l4": "ampere", "rtx5090": "ampere"}
    assert {chip: backend(chip) for chip in expected} == {chip: (x, None) for chip, x in expected.items()}


@pytest.mark.parametrize(
    ("how", "shapes", "cause"),
    [
        ({"logits_soft_cap": 5.0}, {}, "soft_cap"),
        ({"local_window_size": (8, 8)}, {}, "only band"),
        ({"local_window_size": (8, 0)}, {"kv_len": 128}, "more queries than keys"),
        ({"scale": -1.0}, {}, "positive scale"),
        ({"return_residual": True}, {}, "cotangent of the logsumexp"),
        ({"block_sizes": splash_attn.BlockSizes(64, 64)}, {}, "block_sizes"),
        ({}, {"q_len": 1}, "64 or more"),
        ({}, {"dim": 256}, "head dims"),
    ],
)
def test_explain_says_why_it_is_passed_over_and_naming_it_is_refused(how, shapes, cause):
    rows = splash_attn.explain(step(**how), *arrays(**shapes), chip="b200")
    assert rows[0].backend == "ampere" and re.search(f"ampere, because the cuDNN kernels.*{cause}", str(rows))
    with pytest.raises(ValueError, match=f"cudnn_only.*{cause}"):
        cudnn_calls(step(**how, implementation="cudnn_only"), *arrays(**shapes))


def test_an_old_cudnn_is_passed_over(monkeypatch):
    monkeypatch.setattr(jax_internals, "cudnn_version", lambda: 91001)
    assert "not 9.10" in splash_attn.explain(step(), *arrays(), chip="b200")[0].fallback_reason


@pytest.mark.parametrize(
    ("how", "length", "mask", "window"),
    [
        ({}, 256, "NO_MASK", "0"),
        ({}, 192, "PADDING", "0"),
        ({"local_window_size": (9, 0)}, 256, "CAUSAL", "10"),
        ({"is_causal": True, "query_seq_lengths": [3, 4]}, 256, "PADDING_CAUSAL", "0"),
    ],
)
def test_what_a_call_lowers_to(on_a_b200, how, length, mask, window):
    found = cudnn_calls(step(**how), *arrays(length, length))
    assert found == [("Softmax", mask, window), ("SoftmaxBackward", mask, window)]


def test_a_loss_on_the_logsumexp_keeps_its_forward_pass(on_a_b200):
    assert cudnn_calls(step(return_residual=True), *arrays()) == [("Softmax", "NO_MASK", "0")]


def test_it_lowers_on_a_mesh_and_in_a_ring(on_a_b200):
    ring = functools.partial(splash_attn.context_parallel_attention, axis_name="seq", strategy="ring")
    mesh = make_mesh(data=2, seq=2)
    split = [x.update(sharding=jax.NamedSharding(mesh, jax.P("data"))) for x in arrays()]
    assert len(cudnn_calls(step(), *split)) == 2
    with jax.set_mesh(mesh):
        found = cudnn_calls(jax.grad(lambda *x: ring(*x).astype(jnp.float32).sum()), *split)
    assert {name for name, *_ in found} == {"Softmax", "SoftmaxBackward"}


def test_an_exported_program_does_without_it(on_a_b200):
    assert "__cudnn" not in jax.export.export(jax.jit(step()), platforms=["cuda"])(*arrays()).mlir_module()
