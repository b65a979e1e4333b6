"""All that the author of a custom derivative may need."""

from tracer.autodiff.closures import closure_convert, custom_gradient
from tracer.autodiff.custom import CustomVJPPrimal, SymbolicZero, custom_jvp, custom_vjp

__all__ = [
    "CustomVJPPrimal",
    "SymbolicZero",
    "closure_convert",
    "custom_gradient",
    "custom_jvp",
    "custom_vjp",
]
