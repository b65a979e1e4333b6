"""Learning in recommendation, language, graphs and biology."""

import numpy as np

from ...programs import Function, Training, sized
from ..layers import cross_entropy, glorot, normal, one_hot, zeros


@sized(4099)
def matrix_factorisation(ops, generator, batch):
    """A step of a model of film ratings, with factors and a bias for each user and film."""
    users, films, rank = 6040, 3706, 50

    def loss(parameters, user, film, ratings):
        user_factors, film_factors, user_bias, film_bias = parameters
        p, q = ops.lookup(user_factors, user), ops.lookup(film_factors, film)
        predicted = 3.5 + user_bias[user] + film_bias[film] + (p * q).sum(axis=1)
        return ((predicted - ratings) ** 2).mean() + 0.02 * (p**2 + q**2).sum(axis=1).mean()

    factors = [normal(generator, count, rank, scale=0.1) for count in (users, films)]
    pairs = [generator.integers(count, size=batch) for count in (users, films)]
    data = [*pairs, generator.integers(1, 6, batch).astype(np.float32)]
    return Training(loss, [*factors, zeros(users), zeros(films)], data, rate=1.0, has_lookup=True)


@sized(1531)
def decode_attention(ops, generator, context):
    """Grouped-query attention of one new token in each sequence, over caches of several lengths."""
    xp, batch, groups, heads, depth = ops.np, 3, 4, 3, 64
    width = groups * heads * depth

    def attend(x, gain, w_query, w_out, keys, values, frequencies, lengths):
        hidden = x / xp.sqrt((x**2).mean(axis=-1, keepdims=True) + 1e-6) * gain
        query = (hidden @ w_query).reshape((batch, groups, heads, depth))
        angles = (ops.cast(lengths, x.dtype)[:, None] * frequencies)[:, None, None, :]
        cos, sin = xp.cos(angles), xp.sin(angles)
        a, b = query[..., : depth // 2], query[..., depth // 2 :]
        query = xp.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1)
        is_filled = xp.arange(context) < lengths[:, None]
        mixed = ops.cached_attention(query, keys, values, is_filled, depth**-0.5)
        return x + mixed.reshape((batch, width)) @ w_out

    layer = [1 + zeros(width), glorot(generator, width, width), glorot(generator, width, width)]
    caches = normal(generator, 2, batch, context, groups, depth)
    frequencies = np.float32(1e4 ** -np.linspace(0, 1, depth // 2, endpoint=False))
    lengths = generator.integers(context // 2, context, batch)
    return Function(
        attend, [normal(generator, batch, width), *layer, *caches, frequencies, lengths]
    )


@sized(32)
def crf_tagger(ops, generator, batch):
    """A step of a linear-chain conditional random field, by the forward algorithm."""
    xp, length, features, tags = ops.np, 47, 100, 17

    def loss(parameters, x, labels):
        w, transitions = parameters
        emissions = x @ w

        def forward(scores, emission):
            return ops.logsumexp(scores[:, :, None] + transitions, axis=1) + emission, None

        scores, _ = ops.scan(forward, emissions[0], emissions[1:])
        emitted = xp.take_along_axis(emissions, labels[..., None], axis=2).sum()
        moved = transitions[labels[:-1], labels[1:]].sum()
        return (ops.logsumexp(scores, axis=1).sum() - emitted - moved) / batch

    parameters = [glorot(generator, features, tags), glorot(generator, tags, tags)]
    x, labels = (
        normal(generator, length, batch, features),
        generator.integers(tags, size=(length, batch)),
    )
    return Training(loss, parameters, [x, labels], rate=0.01, has_loop=True)


@sized(2708, slack=5)
def graph_convolution(ops, generator, nodes):
    """A step of a graph convolutional network of two layers, on a graph of citations."""
    xp, features, hidden, classes = ops.np, 1433, 16, 7

    def loss(parameters, x, senders, receivers, targets):
        w1, b1, w2, b2 = parameters
        degrees = 1 + ops.segment_sum(xp.ones_like(senders, dtype=x.dtype), receivers, nodes)
        scale = (degrees**-0.5)[:, None]

        def propagate(h):
            h = h * scale
            return (h + ops.segment_sum(h[senders], receivers, nodes)) * scale

        h = ops.relu(propagate(x @ w1) + b1)
        return cross_entropy(ops, propagate(h @ w2) + b2, targets)

    first = [glorot(generator, features, hidden), zeros(hidden)]
    second = [glorot(generator, hidden, classes), zeros(classes)]
    words = np.float32(generator.random((nodes, features)) < 0.013)
    data = [
        words,
        *generator.integers(nodes, size=(2, 4 * nodes)),
        one_hot(generator, classes, nodes),
    ]
    return Training(loss, first + second, data, rate=0.5)


@sized(257)
def potts_couplings(ops, generator, sequences):
    """A step of a Potts model of a protein family, by pseudo-likelihood."""
    xp, sites, letters = ops.np, 53, 21

    def loss(parameters, x):
        fields, couplings = parameters
        symmetric = 0.5 * (couplings + xp.transpose(couplings, (2, 3, 0, 1)))
        between = symmetric * (1 - xp.eye(sites, dtype=x.dtype))[:, None, :, None]
        logits = fields + xp.einsum("nia,iajb->njb", x, between)
        penalty = 0.01 * (fields**2).sum() + 0.05 * (couplings**2).sum()
        return sites * cross_entropy(ops, logits, x) + penalty

    couplings = normal(generator, sites, letters, sites, letters, scale=0.01)
    alignment = one_hot(generator, letters, sequences, sites)
    return Training(loss, [zeros(sites, letters), couplings], [alignment], rate=0.1)


ALL = [matrix_factorisation, decode_attention, crf_tagger, graph_convolution, potts_couplings]
