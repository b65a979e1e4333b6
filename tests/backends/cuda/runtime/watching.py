"""Seeing what the runtime does, on a card as well as on the stand-in."""

import importlib

import numpy as np

import tracer


def runtime(name):
    """A module of the runtime, which only a test that has a GPU can import."""
    return importlib.import_module(f"tracer.backends.cuda.runtime.{name}")


def first_gpu():
    return runtime("gpu").gpu_of(tracer.devices("gpu")[0])


def on_gpu(values):
    return tracer.device_put(values, "gpu")


def address(x):
    return x.value.address


def assert_on_gpu(actual, expected):
    """The same tree, with equal types and close values, all on the first GPU."""
    leaves = tracer.tree.leaves
    for got, wanted in zip(leaves(actual), leaves(expected), strict=True):
        assert got.device == tracer.Device("gpu", 0)
        assert (got.shape, got.dtype) == (np.shape(wanted), np.asarray(wanted).dtype)
        np.testing.assert_allclose(np.asarray(got), np.asarray(wanted), rtol=1e-6, atol=1e-12)


def _watch(monkeypatch, owner, name, note):
    seen, original = [], getattr(owner, name)

    def watched(*arguments):
        seen.append(note(*arguments))
        return original(*arguments)

    monkeypatch.setattr(owner, name, watched)
    return seen


def downloads(monkeypatch):
    """A list that grows by the bytes of each copy to the host."""
    return _watch(monkeypatch, runtime("gpu").Gpu, "read", lambda gpu, address, type: type.nbytes)


def uploads(monkeypatch):
    """Likewise for each array that is copied to the GPU apart from a call's table."""
    return _watch(monkeypatch, runtime("gpu").Gpu, "write", lambda gpu, address, x: x.nbytes)


def compilations(monkeypatch):
    compiler = importlib.import_module("tracer.backends.cuda.pipeline")
    return _watch(monkeypatch, compiler, "compile_graph", lambda graph, *options: graph)
