"""Array programs beyond the tutorials, each of which leans on another part of a compiler."""

from functools import partial
from itertools import chain

from ..programs import Function, Training, sized
from .layers import (
    digits,
    glorot,
    mlp_loss,
    mlp_parameters,
    normal,
    normalised_conv,
    normalised_filters,
    zeros,
)


@sized(2**20, sweep=(2**12, 2**16, 2**24))
def elementwise(ops, generator, values):
    def function(x, y):
        return ops.gelu(x) + ops.np.log(1 + ops.np.exp(-y * y))

    return Function(function, [normal(generator, values), normal(generator, values)])


@sized(2048, sweep=(8, 128, 32_768))
def layernorm_grad(ops, generator, rows):
    def loss(x, gain, bias):
        return (ops.softmax(ops.layer_norm(x, gain, bias)) ** 2).sum()

    gain, bias = 1 + normal(generator, 512, scale=0.1), normal(generator, 512, scale=0.1)
    return Function(ops.grad(loss), [normal(generator, rows, 512), gain, bias])


@sized(1024, sweep=(64, 256, 4096))
def matmul(ops, generator, side):
    def function(a, b):
        return a @ b

    return Function(function, [normal(generator, side, side), normal(generator, side, side)])


@sized(128, sweep=(8, 2048, 16_384))
def per_example_grads(ops, generator, batch):
    def norms(x, targets, *parameters):
        gradient = ops.grad(partial(mlp_loss, ops))
        gradients = ops.vmap(gradient, in_axes=(None, 0, 0))(list(parameters), x, targets)
        return ops.np.sqrt(sum((g**2).sum(axis=tuple(range(1, g.ndim))) for g in gradients))

    return Function(norms, [*digits(generator, batch), *mlp_parameters(generator)])


@sized(1024, sweep=(64, 256, 4096))
def nbody_grad(ops, generator, points):
    def energy(positions):
        offsets = positions[:, None, :] - positions[None, :, :]
        return -0.5 * (1 / ops.np.sqrt((offsets**2).sum(axis=-1) + 0.01)).sum()

    return Function(ops.grad(energy), [generator.standard_normal((points, 3))])


@sized(8, sweep=(1, 64))
def transformer(ops, generator, batch):
    length, width, heads = 128, 128, 4

    def attend(x, gain, bias, w_query, w_key, w_value, w_out):
        x = ops.layer_norm(x, gain, bias)
        query, key, value = (
            (x @ w).reshape((batch, length, heads, width // heads)).swapaxes(1, 2)
            for w in (w_query, w_key, w_value)
        )
        mixed = ops.attention(query, key, value, scale=(width // heads) ** -0.5)
        return mixed.swapaxes(1, 2).reshape((batch, length, width)) @ w_out

    def feed_forward(x, gain, bias, w_up, b_up, w_down, b_down):
        hidden = ops.gelu(ops.affine(ops.layer_norm(x, gain, bias), w_up, b_up))
        return ops.affine(hidden, w_down, b_down)

    def loss(parameters, x, y):
        x = x + attend(x, *parameters[:6])
        x = x + feed_forward(x, *parameters[6:])
        return ((x - y) ** 2).mean()

    parameters = [
        *(1 + zeros(width), zeros(width)),
        *(glorot(generator, width, width) for _ in range(4)),
        *(1 + zeros(width), zeros(width)),
        *(glorot(generator, width, 4 * width), zeros(4 * width)),
        *(glorot(generator, 4 * width, width), zeros(width)),
    ]
    data = [normal(generator, batch, length, width) for _ in range(2)]
    return Training(loss, parameters, data, rate=0.01)


def _inner_block(block, layers, x, y):
    """A step of a block inside a network, where the gradient by its input is needed too.

    A learnt scale on the input asks for that. It has one value for each place and channel, since
    a batch norm would cancel one for a whole channel, and leave no gradient to check.
    """

    def loss(parameters, x, y):
        scale, *rest = parameters
        triples = [rest[start : start + 3] for start in range(0, len(rest), 3)]
        return ((block(x * scale, *triples) - y) ** 2).mean()

    return Training(loss, [1 + zeros(*x.shape[1:]), *chain(*layers)], [x, y], rate=0.1)


@sized(32, sweep=(2, 256), slack=5)
def residual_block(ops, generator, batch):
    def block(x, first, second, shortcut):
        hidden = ops.relu(normalised_conv(ops, x, *first, stride=2, padding=1))
        hidden = normalised_conv(ops, hidden, *second, padding=1)
        return ops.relu(hidden + normalised_conv(ops, x, *shortcut, stride=2))

    shapes = (3, 64, 128), (3, 128, 128), (1, 64, 128)
    layers = [normalised_filters(ops, generator, *shape) for shape in shapes]
    x, y = normal(generator, batch, 32, 32, 64), normal(generator, batch, 16, 16, 128)
    return _inner_block(block, layers, x, y)


@sized(32, sweep=(2, 256), slack=5)
def depthwise_block(ops, generator, batch):
    def block(x, depthwise, pointwise):
        hidden = ops.relu(normalised_conv(ops, x, *depthwise, padding=1, groups=64))
        return ops.relu(normalised_conv(ops, hidden, *pointwise))

    layers = [normalised_filters(ops, generator, *shape) for shape in [(3, 1, 64), (1, 64, 128)]]
    x, y = normal(generator, batch, 32, 32, 64), normal(generator, batch, 32, 32, 128)
    return _inner_block(block, layers, x, y)
