"""Reading compiled HLO, and the copies in it."""

import jax
import jax.numpy as jnp
import pytest

from tuner.programs import copies, hlo
from tuner.support.errors import HloError


@pytest.fixture(scope="module")
def text():
    def function(x):
        return jax.lax.scan(lambda carry, row: (carry + jnp.sort(row), carry.sum()), x[0], x.T @ x)

    return jax.jit(function).lower(jnp.ones((8, 8))).compile().as_text()


def test_every_instruction_that_the_compiler_prints_is_read(text):
    module = hlo.parse(text)
    printed = [line for line in text.splitlines() if line.startswith(("  %", "  ROOT %"))]
    assert sum(map(len, module.computations.values())) == len(printed) > 20


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (" parameter(0)", " parameter<0>", "not understood"),
        ("ENTRY ", "", "no entry"),
        ("\n  %x", "\n  x", "HLO"),
    ],
)
def test_a_new_form_of_text_is_refused(text, old, new, message):
    with pytest.raises(HloError, match=message):
        hlo.parse(text.replace(old, new))


def test_a_weights_gradient_is_not_taken_for_an_activations():
    module = hlo.parse(r"""ENTRY %main (w: bf16[512,2,128], x: bf16[2,640,512]) -> bf16[512,2,128] {
  %w = bf16[512,2,128]{2,1,0} parameter(0), metadata={op_name="arrays[\'w_q\']"}
  %x = bf16[2,640,512]{2,1,0} parameter(1), metadata={op_name="arrays[\'x\']"}
  %dq = bf16[2,640,2,128]{3,2,1,0} convolution(%x, %w), metadata={op_name="jit(f)/transpose(jvp(q))/dot"}
  %moved = bf16[2,640,2,128]{3,1,2,0} copy(%dq)
  %dw = bf16[512,2,128]{2,0,1} convolution(%x, %moved), metadata={op_name="jit(f)/transpose(jvp(q))/dot"}
  ROOT %result = bf16[512,2,128]{2,1,0} copy(%dw)
}""")
    assert [copy["tensor"] for copy in copies.find(module, {})] == ["d_q", "weights"]
