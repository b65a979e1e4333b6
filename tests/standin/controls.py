"""What tests can ask of the stand-in, beyond CUDA."""

import ctypes
from contextlib import contextmanager


class StandIn:
    def __init__(self):
        self._library = ctypes.CDLL("libcuda.so.1")
        self._library.standin_count.restype = ctypes.c_int64
        self._library.standin_last_fault.restype = ctypes.c_char_p
        self._library.standin_set_backwards.restype = ctypes.c_bool

    def count(self, name):
        """Since `reset_counts`: launches (from the host, outside a capture), graph_launches,
        kernels_run (started so far, those of graphs too), copies_to_device, copies_to_host,
        copies_on_device, memsets, allocations or modules_loaded.

        At present: live_bytes, live_modules, live_graphs or memory_limit.
        """
        count = self._library.standin_count(name.encode())
        if count < 0:
            raise ValueError(f"the stand-in does not count {name}")
        return count

    def reset_counts(self):
        self._library.standin_reset_counts()

    def finish(self):
        """Run all the work that waits, on every device."""
        self._library.standin_finish()

    def take_fault(self):
        """The last fault's line, or an empty string. The devices then work again."""
        fault = self._library.standin_last_fault().decode()
        self._library.standin_clear_fault()
        return fault

    @contextmanager
    def memory_limit(self, size):
        """Let the devices hold `size` bytes between them."""
        former = self.count("memory_limit")
        self._library.standin_set_memory_limit(ctypes.c_size_t(size))
        try:
            yield
        finally:
            self._library.standin_set_memory_limit(ctypes.c_size_t(former))

    @contextmanager
    def backwards(self, enabled=True):
        """Run the blocks and threads of the work given within from the last to the first."""
        self.finish()
        former = self._library.standin_set_backwards(enabled)
        try:
            yield
            self.finish()
        finally:
            self._library.standin_set_backwards(former)
