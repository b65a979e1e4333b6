"""PyTensor: static shapes, the state in shared variables, and `trust_input`."""

from importlib import import_module

import pytensor
import pytensor.tensor as pt
from pytensor.graph import vectorize_graph

from .base import Framework, repeated


class PyTensor(Framework):
    np = pt
    sigmoid = staticmethod(pt.sigmoid)
    softplus = staticmethod(pt.softplus)
    gammaln = staticmethod(pt.gammaln)

    def __init__(self, device, precision):
        super().__init__(device, precision)
        import_module("pytensor.link.numba.dispatch")  # No first call includes its imports.

    def array(self, value):
        return value.copy()

    def relu(self, x):
        return pt.maximum(x, 0)

    def logsumexp(self, x, axis):
        """The gradient of its own overflows in a scan."""
        peak = pytensor.gradient.disconnected_grad(x.max(axis, keepdims=True))
        return pt.log(pt.exp(x - peak).sum(axis)) + peak.squeeze(axis)

    def log_sigmoid(self, x):
        return -pt.softplus(-x)

    def silu(self, x):
        return x * pt.sigmoid(x)

    def ndtr(self, x):
        return 0.5 * pt.erfc(-x * 0.5**0.5)

    def segment_sum(self, values, segments, count):
        return pt.zeros((count, *tuple(values.shape)[1:]), values.dtype)[segments].inc(values)

    def cho_solve(self, lower, b):
        return pt.linalg.cho_solve((lower, True), b)

    def norm(self, x, keepdims=False):
        """Its own has no gradient."""
        return pt.sqrt((x**2).sum(axis=-1, keepdims=keepdims))

    def cross(self, a, b):
        pairs = (1, 2), (2, 0), (0, 1)
        return pt.stack([a[..., i] * b[..., j] - a[..., j] * b[..., i] for i, j in pairs], axis=-1)

    def convolve(self, signal, kernel):
        return pt.signal.convolve1d(signal, kernel, mode="valid")

    def softmax(self, x):
        return pt.special.softmax(x, axis=-1)

    def log_softmax(self, x):
        return pt.special.log_softmax(x, axis=-1)

    def conv(self, *arguments, **options):
        raise NotImplementedError("it has no layers for convolution or pooling")

    max_pool = conv

    def grad(self, function):
        return lambda first, *others: pt.grad(function(first, *others), first)

    def jacfwd(self, function):
        """Its Jacobians are in reverse mode, so this maps a tangent over the axes of a vector."""

        def jacobian(first, *others):
            tangent = first.type()
            column = pytensor.gradient.pushforward(function(first, *others), first, tangent)
            columns = vectorize_graph(column, {tangent: pt.eye(first.shape[0], dtype=first.dtype)})
            return pt.moveaxis(columns, 0, -1)

        return jacobian

    def hessian(self, function):
        gradient = self.grad(function)
        return lambda first, *others: pt.jacobian(gradient(first, *others), first, vectorize=True)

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
        carries, sequences = _flat(carry), _flat(inputs)

        def step(*values):
            x, state = (
                _like(inputs, values[: len(sequences)]),
                _like(carry, values[len(sequences) :]),
            )
            state, output = body(state, x)
            return _flat(state) + _flat(output)

        # It must be told beforehand how many outputs the body has.
        _, output = body(carry, _like(inputs, [sequence[0] for sequence in sequences]))
        initial = carries + [None] * len(_flat(output))
        stacks = pytensor.scan(step, sequences, initial, return_list=True, return_updates=False)
        last = _like(carry, [stack[-1] for stack in stacks[: len(carries)]])
        return last, None if output is None else stacks[-1]

    def fori_loop(self, start, stop, body, carry):
        return self.scan(lambda state, i: (body(i, state), None), carry, pt.arange(start, stop))[0]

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


def _flat(value):
    if value is None:
        return []
    return list(value) if isinstance(value, tuple) else [value]


def _like(model, values):
    return tuple(values) if isinstance(model, tuple) else values[0]


def _placeholders(arrays):
    return [pt.tensor(dtype=array.dtype.name, shape=array.shape) for array in arrays]


def _shared(arrays):
    return [pytensor.shared(array, shape=array.shape, borrow=True) for array in arrays]


def _constants_like(array):
    """Give Python's floats this array's dtype, so that they do not widen a float32 model."""
    return pytensor.config.change_flags(floatX=array.dtype.name)
