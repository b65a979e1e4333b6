"""Times tracer beside JAX, PyTorch and PyTensor. See `python -m benchmarks --help`."""
