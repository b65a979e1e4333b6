"""Tracing a user's function, and the transforms other than derivatives: `vmap` and `eval_shape`."""
