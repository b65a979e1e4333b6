"""Trace NumPy functions, differentiate and batch them, and compile them to native code."""

from tracer import (
    datasets,
    debug,
    distributed,
    lax,
    nn,
    numpy,
    ops,
    optim,
    random,
    scipy,
    train,
    tree,
)
from tracer.control.checkpoint import checkpoint
from tracer.control.custom import custom_jvp, custom_vjp
from tracer.control.host import pure_callback
from tracer.control.jit import jit
from tracer.control.placement import default_backend, device_get, device_put, devices
from tracer.control.precision import default_matmul_precision
from tracer.control.programs import RetracingWarning
from tracer.core.array import Array
from tracer.core.devices import Device
from tracer.core.errors import (
    ConcretizationError,
    DonatedError,
    DTypeError,
    EscapedTracerError,
    ShapeError,
)
from tracer.core.missing import explain_missing as _explain_missing
from tracer.debug.switches import debug_nans, disable_jit
from tracer.saving import CheckpointError, load, save
from tracer.transforms.batch import vmap
from tracer.transforms.derivatives import grad, jvp, linearize, value_and_grad, vjp
from tracer.transforms.inspection import block_until_ready, make_ir
from tracer.transforms.jacobians import hessian, jacfwd, jacrev
from tracer.transforms.shapes import ShapeDtypeStruct, eval_shape

remat = checkpoint

__all__ = [
    "Array",
    "CheckpointError",
    "ConcretizationError",
    "DTypeError",
    "Device",
    "DonatedError",
    "EscapedTracerError",
    "RetracingWarning",
    "ShapeDtypeStruct",
    "ShapeError",
    "block_until_ready",
    "checkpoint",
    "custom_jvp",
    "custom_vjp",
    "datasets",
    "debug",
    "debug_nans",
    "default_backend",
    "default_matmul_precision",
    "device_get",
    "device_put",
    "devices",
    "disable_jit",
    "distributed",
    "eval_shape",
    "grad",
    "hessian",
    "jacfwd",
    "jacrev",
    "jit",
    "jvp",
    "lax",
    "linearize",
    "load",
    "make_ir",
    "nn",
    "numpy",
    "ops",
    "optim",
    "pure_callback",
    "random",
    "remat",
    "save",
    "scipy",
    "train",
    "tree",
    "value_and_grad",
    "vjp",
    "vmap",
]


_explain_missing(globals())
