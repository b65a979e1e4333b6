"""Training networks of Flax's and Equinox's with Optax. A call gives the loss and the new state."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from flax import linen


def _drawn(*shape):
    return jax.random.normal(jax.random.key(len(shape)), shape)


def _training(loss, parameters, *data, steps=None):
    optimiser = optax.adamw(1e-3)

    def step(carry, *data):
        parameters, state = carry
        value, slopes = jax.value_and_grad(loss)(parameters, *data)
        moves, state = optimiser.update(slopes, state, parameters)
        return value, (optax.apply_updates(parameters, moves), state)

    def several(carry, *data):
        return jax.lax.scan(lambda carry, _: step(carry, *data)[::-1], carry, length=steps)[::-1]

    return jax.jit(several if steps else step), (parameters, optimiser.init(parameters)), *data


def _classifier(model, x, labels):
    def loss(parameters, x, labels):
        logits = model.apply(parameters, x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    return _training(loss, model.init(jax.random.key(0), x), x, labels)


class _Transformer(linen.Module):
    @linen.compact
    def __call__(self, tokens):
        x, mask = linen.Embed(256, 64)(tokens), linen.make_causal_mask(tokens)
        for _ in range(2):
            x += linen.MultiHeadDotProductAttention(4)(linen.LayerNorm()(x), mask=mask)
            x += linen.Dense(64)(linen.gelu(linen.Dense(256)(linen.LayerNorm()(x))))
        return linen.Dense(256)(x)


class _Convolutional(linen.Module):
    @linen.compact
    def __call__(self, x):
        for features in 16, 32:
            x = linen.max_pool(linen.relu(linen.Conv(features, (3, 3))(x)), (2, 2), (2, 2))
        return linen.Dense(10)(x.reshape(len(x), -1))


def flax_transformer():
    tokens = jax.random.randint(jax.random.key(0), (8, 65), 0, 256)
    return _classifier(_Transformer(), tokens[:, :-1], tokens[:, 1:])


def flax_convolutions():
    return _classifier(_Convolutional(), _drawn(32, 28, 28, 1), jnp.arange(32) % 10)


def flax_lstm():
    model = linen.Sequential([linen.RNN(linen.OptimizedLSTMCell(32)), linen.Dense(10)])
    return _classifier(model, _drawn(8, 100, 6), jnp.arange(800).reshape(8, 100) % 10)


def _of_equinox(loss, model, *data, steps=None):
    arrays, rest = eqx.partition(model, eqx.is_array)
    return _training(lambda x, *data: loss(eqx.combine(x, rest), *data), arrays, *data, steps=steps)


def equinox_regression():
    def loss(model, x):
        return jnp.mean((jax.vmap(model)(x)[:, 0] - jnp.sin(x.sum(1))) ** 2)

    model = eqx.nn.MLP(3, 1, 32, 2, key=jax.random.key(0))
    return _of_equinox(loss, model, _drawn(64, 3), steps=200)


def equinox_physics():
    def loss(model, points):
        curvature = jax.vmap(lambda p: jnp.trace(jax.hessian(model)(p)))(points)
        return jnp.mean((curvature + jnp.sin(points).prod(1)) ** 2)

    model = eqx.nn.MLP(2, "scalar", 32, 3, jnp.tanh, key=jax.random.key(0))
    return _of_equinox(loss, model, _drawn(500, 2))


ALL = [flax_transformer, flax_convolutions, flax_lstm, equinox_regression, equinox_physics]
