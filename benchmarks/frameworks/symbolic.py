"""PyTensor: static shapes, the state in shared variables, and `trust_input`."""

from importlib import import_module

import pytensor
import pytensor.tensor as pt
from pytensor.graph import vectorize_graph

from .base import Framework, repeated


class PyTensor(Framework):
    np = pt
    sigmoid = staticmethod(pt.sigmoid)

    def __init__(self, device, precision):
        super().__init__(device, precision)
        import_module("pytensor.link.numba.dispatch")  # No first call includes its imports.

    def array(self, value):
        return value.copy()

    def relu(self, x):
        return pt.maximum(x, 0)

    def softmax(self, x):
        return pt.special.softmax(x, axis=-1)

    def log_softmax(self, x):
        return pt.special.log_softmax(x, axis=-1)

    def conv(self, *arguments, **options):
        raise NotImplementedError("it has no layers for convolution or pooling")

    max_pool = conv

    def grad(self, function):
        return lambda first, *others: pt.grad(function(first, *others), first)

    def vmap(self, function, in_axes):
        def batched(*arguments):
            examples = [
                argument if axis is None else argument[0].type()
                for argument, axis in zip(arguments, in_axes, strict=True)
            ]
            batches = zip(examples, arguments, strict=True)
            replacements = {example: batch for example, batch in batches if example is not batch}
            return vectorize_graph(function(*examples), replacements)

        return batched

    def scan(self, body, carry, inputs):
        carries, outputs = pytensor.scan(
            lambda x, carry: body(carry, x), [inputs], [carry, None], return_updates=False
        )
        return carries[-1], outputs

    def fori_loop(self, start, stop, body, carry):
        return pytensor.scan(body, [pt.arange(start, stop)], [carry], return_updates=False)[-1]

    def set_element(self, x, index, value):
        return x[index].set(value)

    def compile_function(self, program, arguments):
        inputs = _placeholders(arguments)
        with _constants_like(arguments[0]):
            function = pytensor.function(inputs, program.function(*inputs), trust_input=True)
        return repeated(function, arguments)

    def compile_training(self, program, parameters, velocities, data):
        inputs = _placeholders(data)
        with _constants_like(parameters[0]):
            parameters, velocities = _shared(parameters), _shared(velocities)
            loss = program.loss(parameters, *inputs)
            new_parameters, new_velocities = program.descend(
                parameters, velocities, pt.grad(loss, parameters)
            )
            updates = zip(parameters + velocities, new_parameters + new_velocities, strict=True)
            step = pytensor.function(inputs, loss, updates=list(updates), trust_input=True)

        steps = repeated(step, data)
        return lambda calls: [*steps(calls), *(p.get_value(borrow=True) for p in parameters)]


def _placeholders(arrays):
    return [pt.tensor(dtype=array.dtype.name, shape=array.shape) for array in arrays]


def _shared(arrays):
    return [pytensor.shared(array, shape=array.shape, borrow=True) for array in arrays]


def _constants_like(array):
    """Give Python's floats this array's dtype, so that they do not widen a float32 model."""
    return pytensor.config.change_flags(floatX=array.dtype.name)
