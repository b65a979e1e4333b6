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
from tracer.autodiff.api import grad, jvp, linearize, value_and_grad, vjp
from tracer.autodiff.checkpoint import checkpoint
from tracer.autodiff.custom import custom_jvp, custom_vjp
from tracer.autodiff.jacobians import hessian, jacfwd, jacrev
from tracer.control_flow.callbacks import pure_callback
from tracer.core.array import Array
from tracer.core.context import default_matmul_precision
from tracer.core.devices import Device
from tracer.core.errors import (
    ConcretizationError,
    DonatedError,
    DTypeError,
    EscapedTracerError,
    ShapeError,
)
from tracer.core.errors import explain_missing as _explain_missing
from tracer.debug.nans import debug_nans, disable_jit
from tracer.jit.api import jit
from tracer.jit.placement import default_backend, device_get, device_put, devices
from tracer.jit.program_cache import RetracingWarning
from tracer.saving import CheckpointError, load, save
from tracer.transforms.inspection import ShapeDtypeStruct, block_until_ready, eval_shape, make_ir
from tracer.transforms.vmap import vmap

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
