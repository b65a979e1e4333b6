"""Trace NumPy functions, differentiate and batch them, and compile them to native code."""

from tracer import datasets, lax, nn, numpy, tree
from tracer.control.jit import jit
from tracer.core.array import Array
from tracer.core.errors import (
    ConcretizationError,
    DonatedError,
    DTypeError,
    EscapedTracerError,
    ShapeError,
)
from tracer.transforms.batch import vmap
from tracer.transforms.derivatives import grad, jvp, value_and_grad, vjp
from tracer.transforms.inspection import block_until_ready, make_ir

__all__ = [
    "Array",
    "ConcretizationError",
    "DTypeError",
    "DonatedError",
    "EscapedTracerError",
    "ShapeError",
    "block_until_ready",
    "datasets",
    "grad",
    "jit",
    "jvp",
    "lax",
    "make_ir",
    "nn",
    "numpy",
    "tree",
    "value_and_grad",
    "vjp",
    "vmap",
]
