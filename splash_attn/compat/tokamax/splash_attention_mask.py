"""The masks, under the module name that tokamax gives them. They are those of JAX's interface."""

from splash_attn.splash_attention_mask import *  # noqa: F403
from splash_attn.splash_attention_mask import __all__ as __all__
