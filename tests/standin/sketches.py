"""Runs a few lines of PTX through PyCUDA, for the stand-in's own tests."""

import ctypes

import numpy as np
import pytest

# A body has its thread `%t`, its block `%b`, the argument `%data`, its own word `%own` of that,
# and its own word `%slot` of shared memory.
KERNEL = """
.version 7.8
.target {target}
.address_size 64
.visible .entry sketch(.param .u64 pointer {parameters}) {bounds} {{
    .reg .pred %p;
    .reg .b32 %t, %b, %r<10>;
    .reg .b64 %a, %data, %own, %slot;
    .shared .align 256 .b8 tile[256];
    mov.u32 %t, %tid.x;
    mov.u32 %b, %ctaid.x;
    ld.param.u64 %data, [pointer];
    mad.wide.u32 %own, %t, 4, %data;
    mov.u64 %slot, tile;
    mad.wide.u32 %slot, %t, 4, %slot;
    {body}
    ret;
}}
"""
TRUE_ON_ODD_THREADS = "and.b32 %r9, %t, 1; setp.ne.u32 %p, %r9, 0;"
PROGRAMMATIC_EDGE = bytes([1, 0, 1, 0, 0, 0, 0, 0])


def _call(name, *arguments):
    assert getattr(ctypes.CDLL("libcuda.so.1"), name)(*arguments) == 0, name


class Bench:
    """Keeps a device's context current while it is entered."""

    def __init__(self, standin, device=0):
        self.standin = standin
        self.cuda = pytest.importorskip("pycuda.driver", exc_type=ModuleNotFoundError)
        self.cuda.init()
        self.context = self.cuda.Device(device).retain_primary_context()

    def __enter__(self):
        self.context.push()
        return self

    def __exit__(self, *error):
        self.context.pop()

    def load(self, body="", target="sm_90", parameters="", bounds=""):
        text = KERNEL.format(body=body, target=target, parameters=parameters, bounds=bounds)
        return self.cuda.module_from_buffer(text.encode()).get_function("sketch")

    def launch(self, kernel, address, blocks=1, threads=64, stream=None):
        kernel.prepare("P").prepared_async_call((blocks, 1), (threads, 1, 1), stream, int(address))

    def run(self, body="", blocks=1, threads=64, data=None, **options):
        """What the kernel leaves in `data`, which by default is 256 words of zero."""
        data = np.zeros(256, np.uint32) if data is None else data
        kernel, copy = self.load(body, **options), self.cuda.to_device(data)
        self.launch(kernel, copy, blocks, threads)
        return self.cuda.from_device_like(copy, data)

    def replay(self, bodies, times=1, overlaps=False):
        """What a graph of these kernels leaves in a word that starts at zero."""
        stream, word = self.cuda.Stream(), self.mapped_word()
        kernels = [self.load(body) for body in bodies]
        handle, graph, replay = ctypes.c_void_p(stream.handle), ctypes.c_void_p(), ctypes.c_void_p()
        _call("cuStreamBeginCapture_v2", handle, 0)
        for kernel in kernels:
            self.launch(kernel, word.ctypes.data, stream=stream)
        _call("cuStreamEndCapture", handle, ctypes.byref(graph))
        if overlaps:
            ends, one = [(ctypes.c_void_p * 1)() for _ in range(2)], ctypes.c_size_t(1)
            _call("cuGraphGetEdges_v2", graph, *ends, None, ctypes.byref(one))
            _call("cuGraphRemoveDependencies_v2", graph, *ends, None, one)
            _call("cuGraphAddDependencies_v2", graph, *ends, PROGRAMMATIC_EDGE, one)
        _call("cuGraphInstantiateWithFlags", ctypes.byref(replay), graph, ctypes.c_uint64())
        for _ in range(times):
            _call("cuGraphLaunch", replay, handle)
        _call("cuGraphDestroy", graph)
        _call("cuGraphExecDestroy", replay)
        stream.synchronize()
        return word[0]

    def fault_of(self, function, *arguments, **options):
        with pytest.raises(self.cuda.Error):
            function(*arguments, **options)
        return self.standin.take_fault()

    def mapped_word(self):
        flags = self.cuda.host_alloc_flags.DEVICEMAP
        return self.cuda.pagelocked_zeros(1, np.uint32, mem_flags=flags)
