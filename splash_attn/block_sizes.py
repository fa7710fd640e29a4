"""Speed settings for every kernel. None of them changes what is computed."""

from __future__ import annotations

import dataclasses
import enum


class QKVLayout(enum.IntEnum):
    """Which of an operand's last two axes is contiguous in the memory that a TPU kernel reads."""

    HEAD_DIM_MINOR = 1
    SEQ_MINOR = 2


@dataclasses.dataclass(frozen=True)
class BlockSizes:
    """Tile sizes and layouts. A size left out gets its tuned default."""

    block_q: int
    block_kv: int
    block_kv_compute: int | None = None
    block_q_dkv: int | None = None
    block_kv_dkv: int | None = None
    block_kv_dkv_compute: int | None = None
    block_q_dq: int | None = None
    block_kv_dq: int | None = None
    use_fused_bwd_kernel: bool = False
    q_layout: QKVLayout = QKVLayout.HEAD_DIM_MINOR
    k_layout: QKVLayout = QKVLayout.HEAD_DIM_MINOR
    v_layout: QKVLayout = QKVLayout.HEAD_DIM_MINOR
    _: dataclasses.KW_ONLY
    block_q_compute: int | None = None
    block_q_dkv_compute: int | None = None
    heads_per_step: int | None = None
    heads_per_step_bwd: int | None = None
    pipeline_stages: int | None = None
    pipeline_stages_bwd: int | None = None
