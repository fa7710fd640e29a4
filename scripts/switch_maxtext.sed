# Points MaxText's attention at splash-attn. docs/migrating.md names the files to run it on.
s/from jax\.experimental\.pallas\.ops\.tpu\.splash_attention import/from splash_attn import/
s/from tokamax\._src\.ops\.[a-z.]*splash_attention import/from splash_attn.compat.tokamax import/
s/from maxtext\.kernels\.tokamax_splash_attention import/from splash_attn.compat.tokamax import/
