"""Exchanging arrays with other libraries: mocks of them, and on a card the real ones."""

import ctypes
import gc
import threading
from types import SimpleNamespace

import numpy as np
import pytest

import tracer
import tracer.numpy as tnp
from tests.backends.cuda.runtime.watching import address, assert_on_gpu, first_gpu, on_gpu, runtime
from tests.standin.loading import load_driver
from tracer import jit
from tracer.core.dtypes import SUPPORTED

pytestmark = pytest.mark.gpu

X = np.arange(24.0).reshape(4, 6)
VIEWS = {
    "whole": lambda x: x,
    "rows": lambda x: x[1:3],
    "transposed": lambda x: x.T,
    "stepped": lambda x: x[1:, 1::2],
    "reversed": lambda x: x[::-1, ::-2],
    "repeated": lambda x: np.broadcast_to(x[1, 1:], (3, 5)),
    "scalar": lambda x: x[2, 3, ...],
    "empty": lambda x: x[:0],
}
IMPORTS = [tnp.asarray, tracer.device_put, jit(lambda x: x)]


class Library:
    """Has a stream of its own, whose work the stand-in does only when something waits for it."""

    def __init__(self):
        self.gpu, self.cuda = first_gpu(), runtime("driver").cuda
        self.stream = self.gpu.within(self.cuda.Stream, 1)

    def write(self, place, values):
        self.gpu.within(self.cuda.memcpy_htod_async, int(place), values, self.stream)

    def read(self, place, shape, dtype):
        values = np.empty(shape, dtype)
        self.gpu.within(self.cuda.memcpy_dtoh_async, values, place, self.stream)
        self.gpu.within(self.stream.synchronize)
        return values

    def offer(self, owner, view):
        """An array like `view` of `owner`, with `__cuda_array_interface__`."""
        memory = self.gpu.within(self.cuda.mem_alloc, owner.nbytes + 16)
        self.write(memory, owner)
        start = int(memory) + view.ctypes.data - owner.ctypes.data if view.size else 0
        interface = {
            "version": 3,
            "shape": view.shape,
            "typestr": view.dtype.str,
            "strides": None if view.flags.c_contiguous else view.strides,
            "data": (start, False),
            "stream": self.stream.handle,
        }
        return SimpleNamespace(__cuda_array_interface__=interface, memory=memory)


class Producer:
    """Offers the same by DLPack, with a capsule that NumPy makes."""

    def __init__(self, library, offer):
        self.library, self.offer = library, offer

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream):
        written = self.library.cuda.Event().record(self.library.stream)
        assert stream == self.library.gpu.stream.handle
        self.library.gpu.stream.wait_for_event(written)
        interface = dict(self.offer.__cuda_array_interface__)
        interface["data"] = (interface["data"][0] or int(self.offer.memory), False)
        return np.asarray(SimpleNamespace(__array_interface__=interface)).__dlpack__()


@pytest.fixture
def library():
    return Library()


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("by_dlpack", [False, True])
def test_an_import_waits_for_its_source_and_then_ignores_it(library, view, by_dlpack):
    for convert in IMPORTS + [tnp.from_dlpack] * by_dlpack:
        offer = library.offer(X, VIEWS[view](X))
        x = convert(Producer(library, offer) if by_dlpack else offer)
        library.write(offer.memory, -X)
        library.gpu.within(library.stream.synchronize)
        offer.memory.free()
        assert_on_gpu(x, VIEWS[view](X))


@pytest.mark.parametrize("dtype", SUPPORTED, ids=str)
def test_every_dtype_goes_both_ways(library, dtype):
    values = (X % 3).astype(dtype)
    assert_on_gpu(tnp.asarray(Producer(library, library.offer(values, values.T))), values.T)
    capsule = on_gpu(values).__dlpack__(stream=library.stream.handle)
    place, type, _ = runtime("dlpack").read(capsule)
    np.testing.assert_array_equal(library.read(place, *type), values, strict=True)


def test_a_field_of_packed_records_is_imported(library):
    records = np.array([(1, 1.5), (2, 2.5), (3, 3.5)], [("tag", "u1"), ("value", "f8")])
    assert_on_gpu(
        tnp.asarray(library.offer(records.view("u1"), records["value"])), np.arange(3) + 1.5
    )


def test_what_cannot_be_imported_says_why(library):
    def changed(**fields):
        offer = library.offer(X, X)
        offer.__cuda_array_interface__ |= fields
        return offer

    for offer, message in [
        (changed(typestr="<f2"), "float16"),
        (Producer(library, changed(typestr="<f2")), "got float16"),
        (changed(typestr=">f8"), "byte order"),
        (changed(mask=changed()), "masked"),
    ]:
        with pytest.raises(tracer.DTypeError, match=message):
            tnp.asarray(offer)
    with pytest.raises(ValueError, match="which is on no GPU"):
        tnp.asarray(changed(data=(X.ctypes.data, False)))


@pytest.mark.parametrize(
    ("max_version", "copy"),
    [(None, None), (None, True), *[((1, 0), x) for x in (None, True, False)]],
)
def test_a_dlpack_export_is_ordered_and_outlives_its_array(library, max_version, copy):
    x = on_gpu(X) * 2
    capsule = x.__dlpack__(stream=library.stream.handle, max_version=max_version, copy=copy)
    tensor, versioned = runtime("dlpack")._open(capsule)
    assert (tensor.device_type, tensor.device_id) == x.__dlpack_device__() == (2, 0)
    assert (tensor.data == address(x)) == (copy is False)
    assert (versioned and versioned.flags) == (max_version and (1 if copy is False else 2))
    assert np.array_equal(library.read(tensor.data, X.shape, float), X * 2)
    jit(lambda x: -x, donate_argnums=0)(x)
    on_gpu(X).block_until_ready()
    assert np.array_equal(library.read(tensor.data, X.shape, float), X * 2)


@pytest.mark.parametrize("shape", [(), (0, 3), (1, 1)])
def test_small_shapes_are_exported(library, shape):
    capsule = on_gpu(np.ones(shape)).__dlpack__(stream=library.stream.handle)
    place, type, _ = runtime("dlpack").read(capsule)
    assert type.shape == shape and np.array_equal(library.read(place, *type), np.ones(shape))


def test_a_consumer_may_delete_a_tensor_on_any_thread():
    gpu = first_gpu()
    capsule = on_gpu(X).__dlpack__(max_version=(1, 0))
    _, versioned = runtime("dlpack")._open(capsule)
    used = ctypes.c_char_p(b"used_dltensor_versioned")
    ctypes.pythonapi.PyCapsule_SetName(ctypes.py_object(capsule), used)
    del capsule
    gc.collect()
    gpu.within(gpu.memory.release)
    before = gpu.memory.held_bytes
    deleter = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(versioned.deleter)
    thread = threading.Thread(target=deleter, args=[ctypes.addressof(versioned)])
    thread.start()
    thread.join()
    gpu.within(gpu.memory.release)
    assert gpu.memory.held_bytes == before - X.nbytes


def test_memory_is_not_reused_while_a_consumers_stream_may_read_it(library):
    target = library.gpu.within(library.cuda.mem_alloc, X.nbytes)
    capsule = on_gpu(X).__dlpack__(stream=library.stream.handle)
    copy = library.cuda.memcpy_dtod_async
    library.gpu.within(
        copy, target, runtime("dlpack").read(capsule).address, X.nbytes, library.stream
    )
    del capsule
    tracer.block_until_ready([on_gpu(-X) for _ in range(50)])
    assert np.array_equal(library.read(int(target), X.shape, float), X)


def test_the_interface_shares_memory_that_is_ready_and_stays_valid(library):
    x = (on_gpu(X) * 2).reshape(6, 4)
    interface = x.__cuda_array_interface__
    assert interface == {
        "version": 3,
        "shape": (6, 4),
        "typestr": "<f8",
        "strides": None,
        "data": (address(x), False),
        "stream": first_gpu().stream.handle,
    }
    assert np.array_equal(library.read(address(x), X.shape, float), X * 2)
    jit(lambda x: -x, donate_argnums=0)(x)
    on_gpu(X).block_until_ready()
    assert np.array_equal(library.read(interface["data"][0], X.shape, float), X * 2)
    assert not hasattr(tnp.ones(2), "__cuda_array_interface__")


def test_an_export_to_the_cpu_is_a_copy_and_others_are_refused():
    x = on_gpu(X)
    assert np.array_equal(np.from_dlpack(x, device="cpu"), X)
    capsule = x.__dlpack__(max_version=(1, 0), dl_device=(1, 0))
    assert runtime("dlpack")._open(capsule)[1].flags == 2
    with pytest.raises(BufferError, match="read-only"):
        x.__dlpack__(copy=False)
    for options in ({"dl_device": (1, 0), "copy": False}, {"dl_device": (2, 1)}):
        with pytest.raises(BufferError, match="device_put"):
            x.__dlpack__(**options)
    with pytest.raises(ValueError, match="`stream` must be"):
        x.__dlpack__(stream=-2)


@pytest.fixture
def real_card():
    if load_driver().is_standin:
        pytest.skip("needs a real card, since other libraries cannot run on the stand-in")


def test_exchange_with_pytorch(real_card):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a PyTorch that is built for CUDA")
    for stream in (torch.cuda.default_stream(), torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            for convert in [*IMPORTS, tnp.from_dlpack]:
                t = torch.zeros(4, 6, dtype=torch.float64, device="cuda")
                source = torch.tensor(X, device="cuda")
                torch.cuda._sleep(10**7)  # so that the next write is still to come
                t += source
                whole, strided = convert(t), convert(t.T[1::2])
                t.zero_()
                assert_on_gpu([whole, strided], [X, X.T[1::2]])
            slow = jit(lambda x: tracer.lax.fori_loop(0, 3000, lambda _, x: x + 1, x))
            x = slow(on_gpu(X))
            copied = torch.from_dlpack(x)
            assert copied.is_cuda and np.array_equal(copied.cpu().numpy(), X + 3000)
            copied.zero_()
            shared = torch.as_tensor(x, device="cuda")
            assert shared.data_ptr() == address(x)
            del x
            assert np.array_equal(shared.cpu().numpy(), X + 3000)


def test_exchange_with_cupy(real_card):
    cupy = pytest.importorskip("cupy")
    for stream in (cupy.cuda.Stream.null, cupy.cuda.Stream(non_blocking=True)):
        with stream:
            for convert in [*IMPORTS, tnp.from_dlpack]:
                c = cupy.asarray(X) * 2
                whole, strided = convert(c), convert(c[::-1, 1::2])
                c.fill(0)
                assert_on_gpu([whole, strided], [X * 2, X[::-1, 1::2] * 2])
            x = on_gpu(X) * 3
            copied, shared = cupy.from_dlpack(x), cupy.asarray(x)
            assert copied.data.ptr != shared.data.ptr == address(x)
            del x
            assert np.array_equal(copied.get(), X * 3) and np.array_equal(shared.get(), X * 3)
