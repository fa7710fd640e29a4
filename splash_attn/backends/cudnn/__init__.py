"""NVIDIA's cuDNN attention, through JAX's bindings, for the calls on which it keeps our contract."""

from splash_attn.backends.cudnn.limits import resolve_block_sizes, unsupported, unsupported_operands
from splash_attn.backends.cudnn.passes import backward, forward
