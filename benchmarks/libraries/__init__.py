"""Programs over libraries that are built on JAX, with and without `tracer.jax.enable()`."""
