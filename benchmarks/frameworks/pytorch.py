"""PyTorch: eager with its fused layers and optimiser, replayed as a CUDA graph, and compiled."""

from importlib import import_module

import torch
from torch.nn import functional

from .base import BATCH_NORM_EPSILON, LAYER_NORM_EPSILON, Framework, repeated
from .torch_numpy import NUMPY


class PyTorch(Framework):
    np = NUMPY
    grad = staticmethod(torch.func.grad)
    jacfwd = staticmethod(torch.func.jacfwd)
    hessian = staticmethod(torch.func.hessian)
    relu = staticmethod(torch.relu)
    sigmoid = staticmethod(torch.sigmoid)
    log_sigmoid = staticmethod(functional.logsigmoid)
    softplus = staticmethod(functional.softplus)
    silu = staticmethod(functional.silu)
    gammaln = staticmethod(torch.lgamma)
    ndtr = staticmethod(torch.special.ndtr)

    def array(self, value):
        if self.device == "cpu":
            return torch.tensor(value)
        if not torch.cuda.is_available():
            raise NotImplementedError(f"PyTorch {torch.__version__} finds no GPU")
        torch.backends.cudnn.benchmark = True
        return torch.from_numpy(value).cuda()

    def to_numpy(self, value):
        return value.detach().to("cpu", copy=True).numpy()

    def vmap(self, function, in_axes):
        return torch.func.vmap(function, in_dims=in_axes)

    def softmax(self, x):
        return torch.softmax(x, -1)

    def log_softmax(self, x):
        return torch.log_softmax(x, -1)

    def logsumexp(self, x, axis):
        return torch.logsumexp(x, axis)

    def cast(self, x, dtype):
        return x.to(dtype)

    def to_index(self, x):
        return x.long()

    def segment_sum(self, values, segments, count):
        return values.new_zeros((count, *values.shape[1:])).index_add_(0, segments, values)

    def cho_solve(self, lower, b):
        return torch.cholesky_solve(b, lower)

    def cross(self, a, b):
        return torch.linalg.cross(a, b)

    def convolve(self, signal, kernel):
        return functional.conv1d(signal[None, None], kernel.flip(0)[None, None])[0, 0]

    def affine(self, x, w, b):
        return torch.addmm(b, x, w) if x.ndim == 2 else x @ w + b

    def gelu(self, x):
        return functional.gelu(x, approximate="tanh")

    def layer_norm(self, x, gain, bias):
        return functional.layer_norm(x, gain.shape, gain, bias, LAYER_NORM_EPSILON)

    def laid_out(self, filters):
        """`channels_last` filters lie as OHWI. Tensors, gradients and velocities keep the order."""
        return filters.transpose(3, 0, 1, 2).copy().transpose(1, 2, 3, 0)

    def conv(self, x, w, stride=1, padding=0, groups=1):
        return _on_images(
            functional.conv2d, x, w.permute(3, 2, 0, 1), None, stride, padding, 1, groups
        )

    def max_pool(self, x):
        return _on_images(functional.max_pool2d, x, 2)

    def batch_norm(self, x, gain, bias):
        options = {"training": True, "eps": BATCH_NORM_EPSILON}
        return _on_images(functional.batch_norm, x, None, None, gain, bias, **options)

    def attention(self, query, key, value, scale):
        return functional.scaled_dot_product_attention(query, key, value, scale=scale)

    def cached_attention(self, query, keys, values, is_filled, scale):
        caches = keys.transpose(1, 2), values.transpose(1, 2)
        mask = is_filled[:, None, None, :]
        return functional.scaled_dot_product_attention(query, *caches, mask, scale=scale)

    def power_spectrum(self, frames, cosines, sines):
        spectrum = torch.fft.rfft(frames)
        return spectrum.real**2 + spectrum.imag**2

    def set_element(self, x, index, value):
        x[index] = value
        return x

    def transposed(self, x):
        return x.T.contiguous()

    def copy_into(self, target, source):
        return target.copy_(source)

    def finishing(self, launch):
        """The run that makes the calls of `launch` at this precision, and waits for them."""

        def run(calls):
            torch.backends.cuda.matmul.allow_tf32 = self.precision == "tensorfloat32"
            torch.backends.cudnn.allow_tf32 = self.precision != "float32"
            results = launch(calls)
            if self.device == "gpu":
                torch.cuda.synchronize()
            return results

        return run


def _on_images(layer, x, *arguments, **options):
    """Seen as NCHW, an NHWC tensor is `channels_last`, so neither view copies."""
    return layer(x.permute(0, 3, 1, 2), *arguments, **options).permute(0, 2, 3, 1)


class Eager(PyTorch):
    has_sparse_gradients = True

    def __init__(self, device, precision):
        super().__init__(device, precision)
        import_module("torch._dynamo")  # The optimisers and `torch.func` import it on first use.

    def lookup(self, table, rows):
        return functional.embedding(rows, table, sparse=self.has_sparse_gradients)

    def gru(self, width, start, inputs, w_input, w_state, bias):
        """Call the fused layer behind `torch.nn.GRU`, in training, with no dropout."""
        weights = [w_input.T.contiguous(), w_state.T.contiguous(), bias, torch.zeros_like(bias)]
        return torch.gru(inputs, start[None], weights, True, 1, 0.0, True, False, False)[0]

    def scan(self, body, carry, inputs):
        outputs = []
        for x in zip(*inputs, strict=True) if isinstance(inputs, tuple) else inputs:
            carry, output = body(carry, x)
            outputs.append(output)
        return carry, None if output is None else torch.stack(outputs)

    def fori_loop(self, start, stop, body, carry):
        if isinstance(carry, torch.Tensor):
            carry = carry.clone()  # The body may write in place.
        for index in range(start, stop):
            carry = body(index, carry)
        return carry

    def compile_function(self, program, arguments):
        return self.finishing(repeated(program.function, arguments))

    def compile_training(self, program, parameters, velocities, data):
        steps, _ = self.steps_and_optimiser(program, parameters, data)
        return self.finishing(steps)

    def steps_and_optimiser(self, program, parameters, data):
        for parameter in parameters:
            parameter.requires_grad_()
        # The fused optimiser refuses sparse gradients, which save far more than it does.
        is_sparse = program.has_lookup and self.has_sparse_gradients
        optimiser = torch.optim.SGD(
            parameters,
            program.rate,
            program.momentum,
            nesterov=program.nesterov,
            fused=not is_sparse,
        )

        def steps(calls):
            for _ in range(calls):
                optimiser.zero_grad()
                loss = program.loss(parameters, *data)
                loss.backward()
                optimiser.step()
            return [loss, *parameters]

        return steps, optimiser


class Graphed(Eager):
    """The kernels of one eager call, captured once and replayed with no Python between them."""

    has_sparse_gradients = False  # Sparse tensors may wait for the device, which ends a capture.

    def __init__(self, device, precision):
        if device != "gpu":
            raise NotImplementedError("a CUDA graph needs a GPU")
        super().__init__(device, precision)

    def compile_function(self, program, arguments):
        return self._captured(repeated(program.function, arguments))

    def compile_training(self, program, parameters, velocities, data):
        steps, optimiser = self.steps_and_optimiser(program, parameters, data)
        run = self._captured(steps)
        with torch.no_grad():  # Take back the step that warmed up.
            for parameter, initial in zip(parameters, program.parameters, strict=True):
                parameter.copy_(self.array(initial))
                if program.momentum:
                    optimiser.state[parameter]["momentum_buffer"].zero_()
        return run

    def _captured(self, launch):
        # Libraries must have made their handles, and the optimiser its state, before a capture.
        torch.cuda.synchronize()
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        with torch.cuda.stream(stream):
            self.finishing(launch)(1)
        with torch.cuda.graph(graph, stream=stream):
            results = launch(1)

        def replay(calls):
            for _ in range(calls):
                graph.replay()
            return results

        replay.launch = launch  # A graph does not keep alive the tensors that it reads.
        return self.finishing(replay)


class Compiled(Eager):
    """It would unroll a loop, and its own `scan` is not yet public. So in a program with a loop,
    the body is compiled, and the rest is eager."""

    has_sparse_gradients = False
    gru = Framework.gru

    def __init__(self, device, precision):
        super().__init__(device, precision)
        import_module("torch._inductor.compile_fx")  # No first call includes its imports.

    def lookup(self, table, rows):
        return table[rows]

    def grad(self, function):
        def gradient(x, *rest):
            if torch.compiler.is_compiling():
                return torch.func.grad(function)(x, *rest)
            x = x.detach().requires_grad_()  # `torch.func` cannot see into a compiled body.
            return torch.autograd.grad(function(x, *rest), x)[0]

        return gradient

    def scan(self, body, carry, inputs):
        return super().scan(_compiled(body), carry, inputs)

    def fori_loop(self, start, stop, body, carry):
        # An index that the body uses becomes a variable once it has changed.
        return super().fori_loop(start, stop, _compiled(body, dynamic=None), carry)

    def compile_function(self, program, arguments):
        function = program.function if program.has_loop else _compiled(program.function)
        return self.finishing(repeated(function, arguments))

    def compile_training(self, program, parameters, velocities, data):
        if program.has_loop:
            return super().compile_training(program, parameters, velocities, data)

        # One graph for the whole step is quicker than a compiled loss under an eager optimiser.
        @_compiled
        def step(parameters, velocities, *data):
            gradients, loss = torch.func.grad_and_value(program.loss)(parameters, *data)
            new_parameters, new_velocities = program.descend(parameters, velocities, gradients)
            # When compiled, `copy_` on each in turn loses the update of a float64 scalar.
            torch._foreach_copy_(parameters + velocities, new_parameters + new_velocities)
            return loss

        steps = repeated(step, [parameters, velocities, *data])
        return self.finishing(lambda calls: [*steps(calls), *parameters])


def _compiled(function, dynamic=False):
    # One process may see a function at many sizes, and each is to have a static program.
    torch._dynamo.config.recompile_limit = 256
    return torch.compile(function, fullgraph=True, dynamic=dynamic)
