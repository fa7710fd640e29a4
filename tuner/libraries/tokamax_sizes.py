"""The fields of tokamax's `SplashConfig` that set its speed, and MaxText's names for them."""

from __future__ import annotations

import dataclasses
from typing import Any

from splash_attn.core.block_sizes import BlockSizes

_MAXTEXT_NAMES = {"use_experimental_scheduler": "use_splash_scheduler"}
_FOR_ALL_LAYERS = {"dq_reduction_steps": "dq_reduction_steps", "qk_diag_skip": "sa_qk_diag_skip"}
"""MaxText has no second setting of these for its local layers."""
_BEYOND_MAXTEXT = ("num_stacked_q_heads", "diag_band_skip", "qk_diag_grid_dkv")
"""Its attention layer never passes these on to tokamax."""


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class TokamaxSizes(BlockSizes):
    """It prints as the `SplashConfig` that it stands for."""

    use_fused_bwd_kernel: bool = True
    num_stacked_q_heads: int = 1
    dq_reduction_steps: int | None = None
    use_experimental_scheduler: bool = False
    qk_diag_skip: bool = False
    qk_diag_grid_dkv: int | None = None
    diag_band_skip: bool = False

    @property
    def form(self) -> str:
        """Each constrains the blocks in its own way, and so is searched apart."""
        if self.qk_diag_skip:
            return "band skip" if self.diag_band_skip else "diagonal skip"
        return "stacked heads" if self.num_stacked_q_heads > 1 else "plain"

    def keywords(self) -> dict[str, Any]:
        """`SplashConfig`'s, with layouts by name."""
        unused = ("block_q_dq", "block_kv_dq", "use_fused_bwd_kernel")
        return {name: value for name, value in self.to_dict().items() if name not in unused}

    def maxtext_settings(self, is_local: bool = False) -> dict[str, Any] | None:
        """None if MaxText cannot ask for this form. Its sliding-window layers have settings of their own."""
        if self.num_stacked_q_heads > 1 or self.diag_band_skip:
            return None
        values = self.keywords() | {"dq_reduction_steps": self.dq_reduction_steps or 0}
        names = {name: "local_" * is_local + _MAXTEXT_NAMES.get(name, f"sa_{name}") for name in values}
        left_out = _BEYOND_MAXTEXT + ("qk_diag_skip",) * is_local
        settings = {(names | _FOR_ALL_LAYERS)[name]: x for name, x in values.items() if name not in left_out}
        return {"use_tokamax_splash": True} | settings

    def __repr__(self) -> str:
        return super().__repr__().replace(type(self).__name__, "SplashConfig", 1)
