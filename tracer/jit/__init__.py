"""`jit`: signatures, guards and the cache of programs. The name `tracer.jit` is the function."""
