"""tracer and JAX, which share an API and so an adaptor: `jit`, with the state donated."""

import math
import pkgutil
from importlib import import_module

from .base import Framework, repeated


class Functional(Framework):
    def __init__(self, package, device, precision):
        super().__init__(device, precision)
        self.api = import_module(package)
        self.np = import_module(f"{package}.numpy")
        self.grad, self.vmap = self.api.grad, self.api.vmap

        nn = import_module(f"{package}.nn")
        self.relu, self.sigmoid = nn.relu, nn.sigmoid
        self.softmax, self.log_softmax = nn.softmax, nn.log_softmax
        self.logsumexp, self.softplus = nn.logsumexp, nn.softplus
        self.silu, self.log_sigmoid = nn.silu, nn.log_sigmoid

        special = import_module(f"{package}.scipy.special")
        self.gammaln, self.ndtr = special.gammaln, special.ndtr
        self.linalg = import_module(f"{package}.scipy.linalg")
        self.jacfwd, self.hessian = self.api.jacfwd, self.api.hessian
        self.segment_sum = self.api.ops.segment_sum

    def array(self, value):
        if self.device == "cpu":
            return self.np.asarray(value.copy())
        try:
            card = self.api.devices(self.device)[0]
        except (RuntimeError, ImportError) as error:
            raise NotImplementedError(str(error)) from error
        return self.api.block_until_ready(self.api.device_put(value, card))

    def scan(self, body, carry, inputs):
        return self.api.lax.scan(body, carry, inputs)

    def fori_loop(self, start, stop, body, carry):
        return self.api.lax.fori_loop(start, stop, body, carry)

    def set_element(self, x, index, value):
        return x.at[index].set(value)

    def cho_solve(self, lower, b):
        return self.linalg.cho_solve((lower, True), b)

    def conv(self, x, w, stride=1, padding=0, groups=1):
        return self.api.lax.conv_general_dilated(
            x,
            w,
            (stride, stride),
            [(padding, padding)] * 2,
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            feature_group_count=groups,
        )

    def max_pool(self, x):
        lax, window = self.api.lax, (1, 2, 2, 1)
        return lax.reduce_window(x, -math.inf, lax.max, window, window, "VALID")

    def compile_function(self, program, arguments):
        function = self.api.jit(self._with_precision(program.function))
        if self.device == "cpu":
            # Waiting for each call keeps independent ones from overlapping, as a stream does.
            return repeated(lambda: self.api.block_until_ready(function(*arguments)), [])
        launch = repeated(function, arguments)
        return lambda calls: self.api.block_until_ready(launch(calls))

    def training_step(self, program):
        value_and_grad = self.api.value_and_grad(program.loss)

        def step(parameters, velocities, *data):
            loss, gradients = value_and_grad(parameters, *data)
            return loss, *program.descend(parameters, velocities, gradients)

        return step

    def compile_training(self, program, parameters, velocities, data):
        step = self._with_precision(self.training_step(program))
        compiled = self.api.jit(step, donate_argnums=(0, 1))

        def run(calls):
            nonlocal parameters, velocities
            for _ in range(calls):
                loss, parameters, velocities = compiled(parameters, velocities, *data)
            return self.api.block_until_ready([loss, *parameters])

        return run

    def _with_precision(self, function):
        """The setting is made while tracing, so that no call pays for it."""
        if self.precision is None:
            return function
        context, precision = self.api.default_matmul_precision, self.precision

        def precise(*arguments):
            with context(precision):
                return function(*arguments)

        return precise

    def power_spectrum(self, frames, cosines, sines):
        spectrum = self.np.fft.rfft(frames)
        return spectrum.real**2 + spectrum.imag**2


class Tracer(Functional):
    def __init__(self, device, precision):
        super().__init__("tracer", device, precision)
        cpu = import_module("tracer.backends.cpu")  # No first call includes its imports.
        for module in pkgutil.walk_packages(cpu.__path__, f"{cpu.__name__}."):
            import_module(module.name)


class Jax(Functional):
    def __init__(self, device, precision):
        super().__init__("jax", device, precision)
        self.api.config.update("jax_enable_x64", True)
        if device == "cpu":
            self.api.config.update("jax_platforms", "cpu")


class UnrolledJax(Jax):
    """JAX with its loops unrolled, which makes some quicker and others slower."""

    unroll = 4

    def scan(self, body, carry, inputs):
        return self.api.lax.scan(body, carry, inputs, unroll=self.unroll)

    def fori_loop(self, start, stop, body, carry):
        return self.api.lax.fori_loop(start, stop, body, carry, unroll=self.unroll)

    def compile_function(self, program, *inputs):
        return super().compile_function(_with_loop(program), *inputs)

    def compile_training(self, program, *inputs):
        return super().compile_training(_with_loop(program), *inputs)


def _with_loop(program):
    if not program.has_loop:
        raise NotImplementedError("there is no loop to unroll")
    return program
