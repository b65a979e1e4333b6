"""The CPU against the GPU, beside JAX and PyTorch on the same card."""
