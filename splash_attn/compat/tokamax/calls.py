"""What tokamax's plain and ring kernels share: their settings, and the form of their results."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from splash_attn.api import arguments, splash_config
from splash_attn.api.splash_config import SplashConfig
from splash_attn.compat.jax_splash import calls
from splash_attn.core.backend import Inputs, Outputs
from splash_attn.core.options import Options
from splash_attn.masks.pattern import Pattern
from splash_attn.scoring.scales import Unrounded
from splash_attn.scoring.scoring import Scoring
from splash_attn.support import checks

type SplashCustomReturnType = jax.Array | tuple[jax.Array, dict[str, jax.Array]]


@dataclasses.dataclass(frozen=True)
class KernelSettings:
    """A maker's arguments, apart from the mask. As in tokamax, a call may override any of them."""

    config: SplashConfig
    is_mqa: bool
    save_residuals: bool
    mask_value: float
    implementation: str | None
    invariant: bool

    @classmethod
    def of(
        cls,
        config: Any,
        is_mqa: Any,
        save_residuals: Any,
        mask_value: Any,
        implementation: Any,
        invariant: Any = False,
    ) -> Self:
        calls.check_mask_value(mask_value)
        flags = checks.flag("is_mqa", is_mqa), checks.flag("save_residuals", save_residuals)
        settings = cls(
            _as_config(config), *flags, float(mask_value), implementation, checks.flag("invariant", invariant)
        )
        settings.scoring(), settings.options()  # So that the maker refuses a bad config, and not the call.
        return settings

    def overridden(self, overrides: dict[str, Any]) -> KernelSettings:
        if unknown := sorted(overrides.keys() - vars(self).keys()):
            raise TypeError(
                f"A kernel's call takes no {unknown[0]}. It may override {', '.join(vars(self))}."
            )
        return self.of(**vars(self) | overrides) if overrides else self

    def scoring(self) -> Scoring:
        return Scoring(
            scale=math.log(2) if self.config.q_prescaled_log2e else 1.0,
            soft_cap=arguments.soft_cap("attn_logits_soft_cap", self.config.attn_logits_soft_cap),
            returns_max_logit=self.save_residuals,
            is_invariant=self.invariant,
        )

    def options(self) -> Options:
        config = self.config
        return dataclasses.replace(
            arguments.options(splash_config.sizes_of(config), self.implementation, config.interpret),
            residual_checkpoint_name=calls.checkpoint_name(config.residual_checkpoint_name),
            cost_estimates=(_cost(config, "fwd_cost_estimate"), _cost(config, "bwd_cost_estimate")),
        )

    def inputs(self, q: Any, k: Any, v: Any, segment_ids: Any, sinks: Any, split_over: Any = ()) -> Inputs:
        inputs = calls.splash_inputs(
            q, k, v, segment_ids, sinks, self.scoring(), is_mqa=self.is_mqa, split_over=split_over
        )
        return _with_bfloat16_gradients(inputs)

    def result(self, inputs: Inputs, outputs: Outputs) -> SplashCustomReturnType:
        """tokamax's statistics count the sink, have no gradient, and stay finite for an empty row."""
        out, sinks = outputs.out.squeeze(0), inputs.scoring.sinks
        if not self.save_residuals:
            return out
        row_max = outputs.max_logit if sinks is None else jnp.maximum(outputs.max_logit, sinks[..., None])
        stats = jax.lax.stop_gradient({"logsumexp": outputs.logsumexp, "max_logits": row_max})
        return out, jax.tree.map(lambda x: jnp.where(x == -jnp.inf, self.mask_value, x).squeeze(0), stats)


def lower_mask(mask: Any) -> tuple[Pattern, jax.Array | None]:
    advice = "One mask serves every head. For one each, use splash_attn.make_splash_mha."
    return calls.lower_mask(mask, ("q_len", "kv_len"), advice)


def _with_bfloat16_gradients(inputs: Inputs) -> Inputs:
    """tokamax gives an e4m3 array a bfloat16 gradient, and MaxText's fp8 flags rely on that.

    A model's gradients are mostly too small for e4m3, so its queries and keys would otherwise learn nothing.
    """
    wide = Unrounded(*(_in_bfloat16(x) if x.dtype == jnp.float8_e4m3fn else None for x in inputs[:3]))
    if not jax.tree.leaves(wide):
        return inputs
    q, k, v = (
        x if own is None else jax.lax.stop_gradient(x) for x, own in zip(inputs[:3], wide, strict=True)
    )
    return inputs._replace(q=q, k=k, v=v).with_scoring(unrounded=wide)


@jax.custom_vjp
def _in_bfloat16(array: jax.Array) -> jax.Array:
    return array.astype(jnp.bfloat16)


# Only a custom VJP may return a cotangent that is wider than its primal.
_in_bfloat16.defvjp(lambda array: (_in_bfloat16(array), None), lambda _, cotangent: (cotangent,))


def _as_config(config: Any) -> SplashConfig:
    if config is None:
        return SplashConfig(None, None)
    if not splash_config.is_config(config):
        raise TypeError(f"config must be a SplashConfig or None, but it is {config!r}.")
    return splash_config.adopt(config)


def _cost(config: SplashConfig, name: str) -> pl.CostEstimate | None:
    if not isinstance(estimate := getattr(config, name), pl.CostEstimate | None):
        raise TypeError(f"{name} must be a pallas.CostEstimate or None, but it is {estimate!r}.")
    return estimate
