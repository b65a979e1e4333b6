"""Running operations and graphs outside `jit`."""
