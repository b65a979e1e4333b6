"""PyTorch: eager, with its fused layers and optimiser, and with the whole call compiled."""

from importlib import import_module

import torch
from torch.nn import functional

from .base import LAYER_NORM_EPSILON, Framework, repeated


class PyTorch(Framework):
    np = torch
    grad = staticmethod(torch.func.grad)
    relu = staticmethod(torch.relu)
    sigmoid = staticmethod(torch.sigmoid)

    def array(self, value):
        return torch.tensor(value)

    def to_numpy(self, value):
        return value.detach().numpy().copy()

    def vmap(self, function, in_axes):
        return torch.func.vmap(function, in_dims=in_axes)

    def softmax(self, x):
        return torch.softmax(x, -1)

    def log_softmax(self, x):
        return torch.log_softmax(x, -1)

    def affine(self, x, w, b):
        return torch.addmm(b, x, w) if x.ndim == 2 else x @ w + b

    def gelu(self, x):
        return functional.gelu(x, approximate="tanh")

    def layer_norm(self, x, gain, bias):
        return functional.layer_norm(x, gain.shape, gain, bias, LAYER_NORM_EPSILON)

    def attention(self, query, key, value, scale):
        return functional.scaled_dot_product_attention(query, key, value, scale=scale)

    def set_element(self, x, index, value):
        x[index] = value
        return x


class Eager(PyTorch):
    def __init__(self):
        import_module("torch._dynamo")  # The optimisers and `torch.func` import it on first use.

    def lookup(self, table, rows):
        return functional.embedding(rows, table, sparse=True)

    def scan(self, body, carry, inputs):
        outputs = []
        for x in inputs:
            carry, output = body(carry, x)
            outputs.append(output)
        return carry, torch.stack(outputs)

    def fori_loop(self, start, stop, body, carry):
        carry = carry.clone()  # The body writes in place.
        for index in range(start, stop):
            carry = body(index, carry)
        return carry

    def compile_function(self, program, arguments):
        return repeated(program.function, arguments)

    def compile_training(self, program, parameters, velocities, data):
        for parameter in parameters:
            parameter.requires_grad_()
        # The fused optimiser refuses sparse gradients, which save far more than it does.
        optimiser = torch.optim.SGD(
            parameters, program.rate, program.momentum, fused=not program.has_lookup
        )

        def run(calls):
            for _ in range(calls):
                optimiser.zero_grad()
                loss = program.loss(parameters, *data)
                loss.backward()
                optimiser.step()
            return [loss, *parameters]

        return run


class Compiled(PyTorch):
    supports_loops = False  # It unrolls Python's, and its own `scan` is not yet public.

    def __init__(self):
        import_module("torch._inductor.compile_fx")  # No first call includes its imports.

    def compile_function(self, program, arguments):
        return repeated(torch.compile(program.function, fullgraph=True), arguments)

    def compile_training(self, program, parameters, velocities, data):
        # One graph for the whole step is quicker than a compiled loss under an eager optimiser.
        @torch.compile(fullgraph=True)
        def step(parameters, velocities, *data):
            gradients, loss = torch.func.grad_and_value(program.loss)(parameters, *data)
            new_parameters, new_velocities = program.descend(parameters, velocities, gradients)
            # When compiled, `copy_` on each in turn loses the update of a float64 scalar.
            torch._foreach_copy_(parameters + velocities, new_parameters + new_velocities)
            return loss

        steps = repeated(step, [parameters, velocities, *data])
        return lambda calls: [*steps(calls), *parameters]
