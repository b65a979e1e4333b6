"""Learning in recommendation, language, graphs and biology."""

import numpy as np

from ...programs import Function, Training, sized
from ..layers import glorot, normal, zeros


@sized(943)
def alternating_squares(ops, generator, users):
    """Half a round of alternating least squares on implicit feedback: a system for each user."""
    xp, items, history, rank = ops.np, 1682, 37, 20

    def factors(table, seen, plays):
        shared = table.T @ table + 0.1 * xp.eye(rank, dtype=table.dtype)

        def user(seen, plays):
            vectors, confidence = table[seen], 1 + 10 * xp.log1p(plays)
            system = shared + vectors.T @ ((confidence - 1)[:, None] * vectors)
            return xp.linalg.solve(system, vectors.T @ confidence)

        return ops.vmap(user, in_axes=(0, 0))(seen, plays)

    seen = generator.integers(items, size=(users, history))
    plays = np.float32(generator.geometric(0.3, (users, history)))
    return Function(factors, [normal(generator, items, rank, scale=0.1), seen, plays])


@sized(3)
def vocabulary_head(ops, generator, batch):
    """A step of a language model's last layer, with smoothed labels and padding masked out."""
    xp, length, width, vocabulary = ops.np, 77, 160, 10_007

    def loss(parameters, states, labels):
        gain, bias, embeddings = parameters
        log_chances = ops.log_softmax(ops.layer_norm(states, gain, bias) @ embeddings.T)
        right = xp.take_along_axis(log_chances, labels[..., None], axis=2)[..., 0]
        losses = -0.9 * right - 0.1 * log_chances.mean(axis=-1)
        is_word = ops.cast(labels > 0, states.dtype)
        return (losses * is_word).sum() / is_word.sum()

    parameters = [1 + zeros(width), zeros(width), normal(generator, vocabulary, width, scale=0.05)]
    labels = generator.integers(1, vocabulary, (batch, length))
    labels *= np.arange(length) < generator.integers(length // 2, length, (batch, 1))
    return Training(loss, parameters, [normal(generator, batch, length, width), labels], rate=0.1)


@sized(211)
def selective_scan(ops, generator, length):
    """A selective state-space layer over a few sequences, with its gate."""
    xp, batch, width, order = ops.np, 2, 192, 16

    def layer(x, gate, w_step, w_in, w_out, log_decay, start):
        def advance(state, token):
            x, step, entry, readout = token
            kept = xp.exp(-step[:, :, None] * xp.exp(log_decay))
            state = kept * state + (step * x)[:, :, None] * entry[:, None, :]
            return state, xp.einsum("bdn,bn->bd", state, readout)

        _, y = ops.scan(advance, start, (x, ops.softplus(x @ w_step - 3), x @ w_in, x @ w_out))
        return (y + x) * ops.silu(gate)

    weights = [glorot(generator, width, columns) for columns in (width, order, order)]
    log_decay = np.log(np.tile(np.arange(1, order + 1, dtype=np.float32), (width, 1)))
    inputs = [*normal(generator, 2, length, batch, width), *weights, log_decay]
    return Function(layer, [*inputs, zeros(batch, width, order)], has_loop=True)


@sized(3327)
def graph_attention(ops, generator, nodes):
    """A layer of graph attention with several heads, whose softmax is over each node's edges."""
    xp, features, heads, depth = ops.np, 50, 4, 12

    def layer(x, w, sending, receiving, senders, receivers):
        h = (x @ w).reshape((nodes, heads, depth))
        scores = (h * sending).sum(axis=-1)[senders] + (h * receiving).sum(axis=-1)[receivers]
        scores = xp.where(scores > 0, scores, 0.2 * scores)
        weights = xp.exp(scores - xp.max(scores))
        weights = weights / ops.segment_sum(weights, receivers, nodes)[receivers]
        mixed = ops.segment_sum(weights[..., None] * h[senders], receivers, nodes)
        return xp.where(mixed > 0, mixed, xp.expm1(mixed)).reshape((nodes, heads * depth))

    weights = [
        glorot(generator, features, heads * depth),
        *normal(generator, 2, heads, depth, scale=0.3),
    ]
    loops = np.tile(np.arange(nodes), (2, 1))
    edges = np.hstack([generator.integers(nodes, size=(2, 9 * nodes)), loops])
    return Function(layer, [normal(generator, nodes, features), *weights, *edges])


@sized(101)
def spiking_neurons(ops, generator, neurons):
    """Ten milliseconds of Hodgkin and Huxley's neurons, each driven by its own current."""
    xp, dt = ops.np, 0.01

    def gated(gate, opening, closing):
        return gate + dt * (opening * (1 - gate) - closing * gate)

    def simulate(currents, start):
        def step(_, state):
            v, m, h, n = state
            ionic = 120 * m**3 * h * (v - 50) + 36 * n**4 * (v + 77) + 0.3 * (v + 54.4)
            m = gated(m, -0.1 * (v + 40) / xp.expm1(-(v + 40) / 10), 4 * xp.exp(-(v + 65) / 18))
            h = gated(h, 0.07 * xp.exp(-(v + 65) / 20), ops.sigmoid((v + 35) / 10))
            n = gated(n, -0.01 * (v + 55) / xp.expm1(-(v + 55) / 10), xp.exp(-(v + 65) / 80) / 8)
            return v + dt * (currents - ionic), m, h, n

        return ops.fori_loop(0, 1000, step, tuple(start[k] for k in range(4)))[0]

    start = np.repeat([[-65], [0.05], [0.6], [0.32]], neurons, axis=1)
    return Function(simulate, [generator.uniform(5, 20, neurons), start], has_loop=True)


ALL = [alternating_squares, vocabulary_head, selective_scan, graph_attention, spiking_neurons]
