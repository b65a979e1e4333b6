"""One small problem for all the tests of training, so that they share its compiled code."""

import numpy as np

from tracer import nn, optim, random, train

COUNT, BATCH, BATCHES = 44, 8, 6
_rng = np.random.default_rng(0)
X = _rng.normal(size=(COUNT, 4)).astype(np.float32)
Y = np.argmax(X[:, :3], axis=1).astype(np.uint8)
HELD_OUT = X[:8] * 0.5, Y[:8]


def linear():
    return nn.Dense(4, 3, key=random.key(0))


def noisy():
    """Its steps depend on the key, on running statistics and on the batch as a whole."""
    return nn.Sequential(nn.BatchNorm(4), nn.Dropout(0.25), lambda x: 2 * x, linear())


def fit(model=None, x=X, y=Y, *, rate=0.1, **options):
    options = {"epochs": 3, "batch_size": BATCH, "metrics": [train.accuracy]} | options
    optimizer = optim.sgd(rate, momentum=0.5)
    return train.fit(model or linear(), nn.cross_entropy, optimizer, x, y, **options)
