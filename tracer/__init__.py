"""Trace NumPy functions, differentiate and batch them, and compile them to native code."""

from tracer import (
    checkpoint_policies,
    config,
    custom_derivatives,
    datasets,
    debug,
    distributed,
    experimental,
    flatten_util,
    image,
    lax,
    nn,
    numpy,
    ops,
    optim,
    random,
    scipy,
    test_util,
    train,
    tree,
    tree_util,
    typing,
)
from tracer import jax as jax  # It is not in `__all__`, where it could hide JAX itself.
from tracer.autodiff.api import grad, jvp, linearize, value_and_grad, vjp
from tracer.autodiff.checkpoint import checkpoint
from tracer.autodiff.closures import closure_convert, custom_gradient, linear_transpose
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
from tracer.jit.placement import default_backend, device_count, device_get, device_put, devices
from tracer.jit.program_cache import RetracingWarning
from tracer.saving import CheckpointError, load, save
from tracer.transforms.inspection import (
    ShapeDtypeStruct,
    block_until_ready,
    ensure_compile_time_eval,
    eval_shape,
    make_ir,
    named_call,
    named_scope,
)
from tracer.transforms.vmap import vmap

jacobian, make_jaxpr, remat = jacrev, make_ir, checkpoint
local_devices, local_device_count = devices, device_count

__all__ = [
    "Array", "CheckpointError", "ConcretizationError", "DTypeError", "Device", "DonatedError",
    "EscapedTracerError", "RetracingWarning", "ShapeDtypeStruct", "ShapeError", "block_until_ready",
    "checkpoint", "checkpoint_policies", "closure_convert", "config", "custom_derivatives",
    "custom_gradient", "custom_jvp", "custom_vjp", "datasets", "debug", "debug_nans",
    "default_backend", "default_matmul_precision", "device_count", "device_get", "device_put",
    "devices", "disable_jit", "distributed", "ensure_compile_time_eval", "eval_shape",
    "experimental", "flatten_util", "grad", "hessian", "image", "jacfwd", "jacobian", "jacrev",
    "jit", "jvp", "lax", "linear_transpose", "linearize", "load", "local_device_count",
    "local_devices", "make_ir", "make_jaxpr", "named_call", "named_scope", "nn", "numpy", "ops",
    "optim", "pure_callback", "random", "remat", "save", "scipy", "test_util", "train", "tree",
    "tree_util", "typing", "value_and_grad", "vjp", "vmap",
]  # fmt: skip


_explain_missing(globals())
