"""What is known of a call before it runs, as far as it bears on the choice of back end and block sizes."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

from splash_attn.core.inputs import Inputs
from splash_attn.core.storage import Paged
from splash_attn.pair_functions.program import GeneralProgram, Program
from splash_attn.pair_functions.terms import PairFunction, SampledFunction, TermType
from splash_attn.scoring.scales import Scales
from splash_attn.support.dtypes import eight_bit_name


@dataclasses.dataclass(frozen=True)
class FunctionType:
    """A `PairFunction` without its arrays."""

    program: Program | GeneralProgram
    terms: tuple[TermType, ...]
    live_keys: int | None = None

    @classmethod
    def of(cls, function: PairFunction | None) -> FunctionType | None:
        if function is None:
            return None
        live_keys = function.live_keys if isinstance(function, SampledFunction) else None
        return cls(function.program, tuple(term.type for term in function.terms), live_keys)


class EightBits(NamedTuple):
    """How one of q, k and v is stored in 8 bits."""

    dtype: str
    is_scaled: bool = False
    is_scaled_by_token: bool = False
    """Or by page."""

    @classmethod
    def of(cls, array: Any, scale: Any) -> EightBits | None:
        if (dtype := eight_bit_name(array.dtype)) is None:
            return None
        if isinstance(array, Paged) and array.scale is not None:
            return cls(dtype, True, True)
        return cls(dtype, scale is not None, scale is not None and scale.shape[2] > 1)


@dataclasses.dataclass(frozen=True)
class CallShape:
    """The size of one chip's call."""

    batch: int
    q_len: int
    kv_len: int
    q_heads: int
    kv_heads: int
    head_dim: int
    head_dim_v: int
    dtype: str
    keys_per_query: int
    """The mean, as far as it is known before the call runs."""

    def shape_fields(self) -> dict[str, Any]:
        """Without those that a subclass adds."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(CallShape)}


@dataclasses.dataclass(frozen=True)
class Problem(CallShape):
    has_segments: bool = False
    has_intervals: bool = False
    has_stored_tiles: bool = False
    mask_varies_by_head: bool = False
    has_lengths: bool = False
    """These count among the intervals too."""
    mask_block_shape: tuple[int, int] | None = None
    mask_function: FunctionType | None = None
    score_function: FunctionType | None = None
    has_dropout: bool = False
    returns_max_logit: bool = False
    precision: str = "HIGHEST"
    """A name in `jax.lax.Precision`."""
    page_size: int | None = None
    """None for dense keys."""
    is_latent: bool = False
    """Whether the values are the keys' first columns."""
    is_invariant: bool = False
    eight_bits: tuple[EightBits | None, ...] = (None, None, None)
    """For q, k and v. None is for one that has the call's `dtype`."""

    @property
    def group(self) -> int:
        """The query heads that share each kv head, as in grouped-query attention (GQA)."""
        return self.q_heads // self.kv_heads

    @property
    def masks_beyond_band(self) -> int:
        """How many further tests a partial tile makes, one for each form of mask that the call has."""
        forms = (self.has_segments, self.has_intervals, self.has_stored_tiles)
        return sum(map(bool, (*forms, self.mask_block_shape, self.mask_function)))

    @classmethod
    def of(cls, inputs: Inputs) -> Problem:
        """Reads only shapes, so the arrays may be `jax.ShapeDtypeStruct`s."""
        batch, q_heads, q_len, head_dim = inputs.q.shape
        _, kv_heads, kv_len, head_dim_v = inputs.v.shape
        pattern, scoring = inputs.pattern, inputs.scoring
        paged = inputs.v if isinstance(inputs.v, Paged) else None
        return cls(
            batch=batch,
            q_len=q_len,
            kv_len=kv_len,
            q_heads=q_heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            head_dim_v=head_dim_v,
            dtype=inputs.dtype.name,
            keys_per_query=pattern.keys_per_query(),
            has_segments=pattern.segments is not None,
            has_intervals=pattern.has_intervals,
            has_stored_tiles=pattern.needs_stored_tiles,
            mask_varies_by_head=pattern.varies_by_head,
            has_lengths=pattern.lengths is not None,
            mask_block_shape=None if pattern.blocks is None else pattern.blocks.shape,
            mask_function=FunctionType.of(pattern.function),
            score_function=FunctionType.of(scoring.function),
            has_dropout=scoring.dropout is not None,
            returns_max_logit=scoring.returns_max_logit,
            precision=scoring.precision.name,
            page_size=None if paged is None else paged.page_size,
            is_latent=bool(paged and paged.latent_dim),
            is_invariant=scoring.is_invariant,
            eight_bits=tuple(map(EightBits.of, inputs[:3], scoring.scales or Scales())),
        )
