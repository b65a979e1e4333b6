"""Learning in recommendation, language, graphs and biology."""

import numpy as np

from ...programs import Function, Training, sized
from ..layers import glorot, normal, zeros


@sized(1021)
def two_towers(ops, generator, batch):
    """A step of a retrieval model, for which the other items in the batch are the negatives."""
    xp, hidden, width = ops.np, 128, 48

    def tower(x, w1, b1, w2):
        vectors = ops.silu(ops.affine(x, w1, b1)) @ w2
        return vectors / ops.norm(vectors, keepdims=True)

    def loss(parameters, users, items, log_popularity):
        scores = tower(users, *parameters[:3]) @ tower(items, *parameters[3:]).T / 0.1
        return -xp.diag(ops.log_softmax(scores - log_popularity)).mean()

    parameters, data = [], []
    for features in 93, 157:
        parameters += [glorot(generator, features, hidden), zeros(hidden)]
        parameters += [glorot(generator, hidden, width)]
        data += [normal(generator, batch, features)]
    return Training(loss, parameters, [*data, normal(generator, batch)], rate=0.05)


@sized(1500)
def skip_gram(ops, generator, batch):
    """A step of word2vec with negative sampling, on words that follow Zipf's law."""
    vocabulary, width, negatives = 30_011, 100, 5

    def loss(parameters, centres, contexts, noise):
        inputs, outputs = parameters
        vectors = ops.lookup(inputs, centres)
        real = (vectors * ops.lookup(outputs, contexts)).sum(axis=-1)
        fake = ops.np.einsum("bd,bkd->bk", vectors, ops.lookup(outputs, noise))
        return -(ops.log_sigmoid(real) + ops.log_sigmoid(-fake).sum(axis=1)).mean()

    tables = [normal(generator, vocabulary, width, scale=0.1) for _ in range(2)]
    shapes = batch, batch, (batch, negatives)
    words = [np.int64(vocabulary ** generator.random(shape)) - 1 for shape in shapes]
    return Training(loss, tables, words, rate=1.0, has_lookup=True)


@sized(333)
def mixture_of_experts(ops, generator, tokens):
    """A layer of gated experts, all of them evaluated, and mixed by the router's top two."""
    xp, experts, width, hidden = ops.np, 6, 192, 344

    def layer(x, router, w_gate, w_up, w_down):
        logits = x @ router
        second = xp.sort(logits, axis=-1)[:, -2:-1]
        shares = ops.softmax(xp.where(logits >= second, logits, -1e9))
        gates, ups = xp.einsum("td,edh->teh", x, w_gate), xp.einsum("td,edh->teh", x, w_up)
        outputs = xp.einsum("teh,ehd->ted", ops.silu(gates) * ups, w_down)
        return x + xp.einsum("te,ted->td", shares, outputs)

    w_gate, w_up = normal(generator, 2, experts, width, hidden, scale=width**-0.5)
    w_down = normal(generator, experts, hidden, width, scale=hidden**-0.5)
    x, router = normal(generator, tokens, width), glorot(generator, width, experts)
    return Function(layer, [x, router, w_gate, w_up, w_down])


@sized(50_021)
def page_rank(ops, generator, pages):
    """Twenty power iterations of PageRank, over a list of links."""
    xp, damping = ops.np, 0.85

    def rank(start, sources, targets):
        degrees = ops.segment_sum(xp.ones_like(sources, dtype=start.dtype), sources, pages)

        def iterate(_, ranks):
            passed = ops.segment_sum((ranks / xp.maximum(degrees, 1.0))[sources], targets, pages)
            stranded = xp.where(degrees > 0, 0.0, ranks).sum()
            return damping * (passed + stranded / pages) + (1 - damping) / pages

        return ops.fori_loop(0, 20, iterate, start)

    sources = np.sort(generator.integers(pages, size=7 * pages))
    targets = np.int64(pages * generator.random(7 * pages) ** 3)
    return Function(rank, [np.full(pages, 1 / pages), sources, targets], has_loop=True)


@sized(509)
def gene_counts(ops, generator, cells):
    """A step of a negative binomial factor model of the RNA counted in single cells."""
    xp, genes, factors = ops.np, 1201, 10

    def loss(parameters, counts):
        scores, loadings, baseline, log_dispersion = parameters
        depth = counts.sum(axis=1, keepdims=True)
        means = depth * ops.softmax(ops.affine(scores, loadings, baseline))
        shape = xp.exp(log_dispersion)
        ways = ops.gammaln(counts + shape) - ops.gammaln(shape) - ops.gammaln(counts + 1)
        log_total = xp.log(shape + means)
        chance = shape * (log_dispersion - log_total) + counts * (xp.log(means) - log_total)
        return -(ways + chance).sum(axis=1).mean() + 0.5 * (scores**2).sum(axis=1).mean()

    low_rank = [normal(generator, cells, factors), normal(generator, factors, genes, scale=0.1)]
    counts = np.float32(generator.negative_binomial(2, 0.5, (cells, genes)))
    return Training(loss, [*low_rank, zeros(genes), zeros(genes)], [counts], rate=0.1)


ALL = [two_towers, skip_gram, mixture_of_experts, page_rank, gene_counts]
