"""The interface of `jax.experimental.pallas.ops.tpu.splash_attention`."""
