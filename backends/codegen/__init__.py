"""Code generation for every target: the kernel IR, its builder and the LLVM emitter."""
