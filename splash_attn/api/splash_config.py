"""tokamax's `SplashConfig`, field for field. Every entry point takes one, or tokamax's own."""

from __future__ import annotations

import dataclasses
from typing import Any

from splash_attn.core.block_sizes import BlockSizes, QKVLayout

_SIZES = tuple(field.name for field in dataclasses.fields(BlockSizes))
_OTHER_USED_FIELDS = (
    *("attn_logits_soft_cap", "dropout_rate", "q_prescaled_log2e"),
    *("fwd_cost_estimate", "bwd_cost_estimate", "residual_checkpoint_name", "interpret"),
)


@dataclasses.dataclass(frozen=True)
class SplashConfig:
    """Block sizes, and what happens to the logits.

    The fields that `BlockSizes` has too, and `_OTHER_USED_FIELDS`, mean what they do in tokamax. The rest are
    speed hints for tokamax's own kernel, and are unused.

    `SplashConfig(None, None, ...)`, which tokamax would refuse, takes the tuned default sizes and layouts.
    """

    block_q: int | None
    block_kv: int | None
    block_kv_compute: int | None = None
    block_q_dkv: int | None = None
    block_kv_dkv: int | None = None
    block_kv_dkv_compute: int | None = None
    block_q_dq: int | None = None
    block_kv_dq: int | None = None
    use_fused_bwd_kernel: bool = True
    num_stacked_q_heads: int = 1
    q_layout: QKVLayout = QKVLayout.HEAD_DIM_MINOR
    k_layout: QKVLayout = QKVLayout.HEAD_DIM_MINOR
    v_layout: QKVLayout = QKVLayout.HEAD_DIM_MINOR
    fwd_cost_estimate: Any = None
    bwd_cost_estimate: Any = None
    residual_checkpoint_name: str | None = None
    attn_logits_soft_cap: float | None = None
    fuse_reciprocal: bool = True
    use_base2_exp: bool = True
    max_logit_const: float | None = None
    interpret: Any = False
    dq_reduction_steps: int | None = None
    use_experimental_scheduler: bool = False
    qk_diag_skip: bool = False
    qk_diag_grid: int | tuple[int, int] = 2
    qk_diag_grid_dkv: int | tuple[int, int] | None = None
    sv_diag_skip: bool = False
    diag_band_skip: bool = False
    dropout_rate: float = 0.0
    dropout_block_q: int | None = None
    dropout_block_kv: int | None = None
    dkv_reuse_scaled_q: bool = False
    q_prescaled_log2e: bool = False
    dkv_q_blocks_are_contiguous: bool = False
    _: dataclasses.KW_ONLY  # MaxText's fork of tokamax adds these.
    ring_scan_unroll: int = 1
    bwd_dkv_megacore: bool = False

    def __post_init__(self) -> None:
        if self.block_kv_compute is None:
            object.__setattr__(self, "block_kv_compute", self.block_kv)
        if self.block_kv_dkv_compute is None:
            object.__setattr__(self, "block_kv_dkv_compute", self.block_kv_dkv)
        if not 0 <= self.dropout_rate < 1:
            raise ValueError(f"dropout_rate must be at least 0 and below 1, but it is {self.dropout_rate}.")
        if self.q_prescaled_log2e and not self.use_base2_exp:
            raise ValueError(
                "q_prescaled_log2e=True says that the logits are base 2: set use_base2_exp=True."
            )

    @classmethod
    def get_default(cls) -> SplashConfig:
        """128 everywhere, as in tokamax. For speed, pass `config=None` and get the tuned defaults."""
        return cls(128, 128, 128, 128, 128, 128, 128, 128)

    @property
    def has_backward_blocks(self) -> bool:
        return None not in (self.block_q_dkv, self.block_kv_dkv, self.block_kv_dkv_compute)

    @property
    def active_dropout_block_q(self) -> int | None:
        return self.dropout_block_q

    @property
    def active_dropout_block_kv(self) -> int | None:
        return self.dropout_block_kv

    @property
    def active_qk_diag_grid_dkv(self) -> int | tuple[int, int]:
        return self.qk_diag_grid if self.qk_diag_grid_dkv is None else self.qk_diag_grid_dkv


def is_config(value: object) -> bool:
    """True for our `SplashConfig`, tokamax's and those of its forks."""
    class_names = [cls.__name__ for cls in type(value).__mro__]
    return "SplashConfig" in class_names and dataclasses.is_dataclass(value)


def adopt(config: Any) -> SplashConfig:
    """Ours for theirs. A field that we do not know might change the result, so it must be at its default."""
    known = {field.name for field in dataclasses.fields(SplashConfig)}
    for name, value in _changed_fields(config).items():
        if name not in known:
            raise ValueError(
                f"SplashConfig's {name}={value!r} has no counterpart here. Leave it at its default."
            )
    return SplashConfig(**{name: getattr(config, name) for name in known if hasattr(config, name)})


def sizes_of(config: SplashConfig) -> BlockSizes | None:
    """None stands for the tuned defaults."""
    sizes = {name: value for name, value in _changed_fields(config).items() if name in _SIZES}
    if sizes == {"block_q": None, "block_kv": None}:
        return None
    return BlockSizes.from_dict({"use_fused_bwd_kernel": True} | sizes)


def only_sizes_of(config: Any) -> BlockSizes | None:
    """For a `block_sizes` argument, which would lose whatever else the config says."""
    config = adopt(config)
    for name, value in _changed_fields(config).items():
        if name in _OTHER_USED_FIELDS:
            raise ValueError(
                f"block_sizes takes only a SplashConfig's sizes, but this one sets {name}={value!r}. "
                "Give that as an argument of its own, or use splash_attn.compat.tokamax."
            )
    return sizes_of(config)


def _changed_fields(config: Any) -> dict[str, Any]:
    """Those that are not at their defaults."""
    fields = dataclasses.fields(config)
    return {field.name: value for field in fields if (value := getattr(config, field.name)) != field.default}
