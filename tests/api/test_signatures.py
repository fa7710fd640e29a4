"""Every name, parameter and default of the installed JAX's attention APIs is ours too."""

import dataclasses
import inspect

import jax
import pytest
from jax.experimental.pallas.ops.tpu import splash_attention as jax_splash

import splash_attn

# Public by spelling only: the Pallas kernel's body, and the pieces that it is made of.
KERNEL_INTERNALS = {"flash_attention_kernel", "from_head_minor", "get_kernel_name"}


def public_names(module):
    def is_own(value):
        origin = getattr(getattr(value, "func", value), "__module__", "")
        return callable(value) and origin.startswith(module.__name__)

    return [name for name, value in vars(module).items() if is_own(value) and not name.startswith("_")]


MODULES = [
    (jax_splash, splash_attn),
    (jax_splash.splash_attention_kernel, splash_attn.splash_attention_kernel),
    (jax_splash.splash_attention_mask, splash_attn.splash_attention_mask),
]
NAMES = [
    *((*pair, name) for pair in MODULES for name in public_names(pair[0]) if name not in KERNEL_INTERNALS),
    (*MODULES[2], "_ComputableMask"),
    (jax.nn, splash_attn, "dot_product_attention"),
]


def assert_extends(theirs, ours):
    """Ours has the same parameters in the same order, and then only optional keywords."""
    expected, found = (list(inspect.signature(function).parameters.values()) for function in (theirs, ours))
    shared, added = found[: len(expected)], found[len(expected) :]
    assert [(p.name, p.kind, p.default) for p in shared] == [(p.name, p.kind, p.default) for p in expected]
    assert all(p.kind is p.KEYWORD_ONLY and p.default is not p.empty for p in added)


@pytest.mark.parametrize(
    ("theirs", "ours", "name"), NAMES, ids=lambda x: getattr(x, "__name__", x).split(".")[-1]
)
def test_signature(theirs, ours, name):
    theirs, ours = getattr(theirs, name), getattr(ours, name)
    if inspect.isclass(theirs):
        members = {member for member in vars(theirs) if not member.startswith(("_", "tree_"))}
        fields = (
            {field.name for field in dataclasses.fields(ours)} if dataclasses.is_dataclass(ours) else set()
        )
        assert members <= {*dir(ours), *fields}
    if name != "SplashAttentionKernel":  # Only the makers construct one.
        assert_extends(theirs, ours)


def test_the_names_were_found():
    assert {"make_splash_mha", "ChunkedCausalMask", "SplashAttentionKernel"} <= {name for *_, name in NAMES}


def test_constants():
    theirs, ours = MODULES[1]
    assert ours.DEFAULT_MASK_VALUE == theirs.DEFAULT_MASK_VALUE
    assert {x.name: x.value for x in ours.QKVLayout} == {x.name: x.value for x in theirs.QKVLayout}
    default = dataclasses.asdict(theirs.BlockSizes.get_default())
    assert default.items() <= dataclasses.asdict(ours.BlockSizes.get_default()).items()
