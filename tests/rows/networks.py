"""Rows for activations and losses. Several share a row, since each row is compiled many times."""

import numpy as np
import scipy.special

from tests.operations import PAIRS, REFERENCE, SUMS, UNARY, row
from tests.rows.special import widely


def _elu(x, alpha=1.0, width=1.0):
    return np.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0) / width))


def _hard_sigmoid(x):
    return np.clip(x / 6 + 0.5, 0, 1)


def _gelu(x, approximate=True):
    if approximate:
        return x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2
    return x * scipy.special.ndtr(x)


def _glu(x, axis=-1):
    linear, gate = np.split(x, 2, axis)
    return linear * scipy.special.expit(gate)


def _cross_entropy(logits, labels):
    logs = scipy.special.log_softmax(logits, -1)
    targets = labels if labels.ndim == logits.ndim else np.eye(logits.shape[-1])[labels.astype(int)]
    return -(targets * logs).sum(-1).mean()


def _attention(q, k, v):
    return np.einsum(
        "hts,shd->thd", scipy.special.softmax(np.einsum("thd,shd->hts", q, k) / 2, -1), v
    )


FORMULAS = {
    "dot_product_attention": _attention,
    "identity": lambda x: x,
    "log1mexp": lambda x: np.log(-np.expm1(-x)),
    "logmeanexp": lambda x: np.log(np.exp(x).mean()),
    "sparse_plus": lambda x: np.where(abs(x) < 1, (x + 1) ** 2 / 4, np.maximum(x, 0)),
    "sparse_sigmoid": lambda x: np.clip(x + 1, 0, 2) / 2,
    "squareplus": lambda x: (x + np.sqrt(x * x + 4)) / 2,
    "standardize": lambda x: (
        (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    ),
    "celu": lambda x, alpha: _elu(x, alpha, alpha),
    "elu": _elu,
    "gelu": _gelu,
    "glu": _glu,
    "hard_sigmoid": _hard_sigmoid,
    "hard_silu": lambda x: x * _hard_sigmoid(x),
    "hard_tanh": lambda x: np.clip(x, -1, 1),
    "leaky_relu": lambda x, slope: np.maximum(x, slope * x),
    "log_sigmoid": scipy.special.log_expit,
    "mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "relu6": lambda x: np.clip(x, 0, 6),
    "selu": lambda x: 1.0507009873554805 * _elu(x, 1.6732632423543772),
    "silu": lambda x: x * scipy.special.expit(x),
    "soft_sign": lambda x: x / (1 + abs(x)),
    "binary_cross_entropy": lambda x, labels: np.mean(np.logaddexp(x, 0) - x * labels),
    "huber_loss": lambda y, t, delta: scipy.special.huber(delta, y - t).mean(),
    "mean_absolute_error": lambda y, t: abs(y - t).mean(),
    "mean_squared_error": lambda y, t: np.square(y - t).mean(),
}
vars(REFERENCE.nn).update({name: widely(formula) for name, formula in FORMULAS.items()})
REFERENCE.nn.cross_entropy = lambda x, labels: _cross_entropy(x, labels).astype(x.dtype)


def _piecewise(xp, x):
    nn = xp.nn
    lines = nn.relu6(x), nn.hard_tanh(x), nn.hard_sigmoid(x), nn.hard_silu(x), nn.leaky_relu(x, 0.2)
    return *lines, nn.soft_sign(x), nn.elu(x, 0.5), nn.celu(x, 2.0), nn.selu(x)


def _smooth(xp, x):
    nn = xp.nn
    gelus = nn.gelu(x), nn.gelu(x, approximate=False)
    return *gelus, nn.silu(x), nn.mish(x), nn.log_sigmoid(x), nn.glu(xp.stack([x, 1 - x]), 0)


def _rarer(xp, x):
    nn = xp.nn
    each = nn.identity(x), nn.log1mexp(1 + x * x), nn.sparse_plus(x), nn.sparse_sigmoid(x)
    totals = nn.logmeanexp(x), nn.standardize(x), nn.dot_product_attention(x, x[1:], x[:-1])
    return *each, nn.squareplus(x), *totals


def _errors(xp, y, t):
    nn = xp.nn
    return nn.mean_squared_error(y, t), nn.mean_absolute_error(y, t), nn.huber_loss(y, t, 1.5)


def _entropies(xp, x, t):
    nn = xp.nn
    hard, soft = nn.cross_entropy(x, t.argmax(-1)), nn.cross_entropy(x, nn.softmax(t))
    return hard, soft, nn.binary_cross_entropy(x, nn.sigmoid(t))


_OPTIONS = {"kinds": "f", "special": False, "least": None, **SUMS}
row("nn-piecewise-activations", _piecewise, UNARY[:1], domain=(-7.0, 7.0), **_OPTIONS)
row("nn-smooth-activations", _smooth, UNARY[:1], **_OPTIONS)
row("nn-rarer-functions", _rarer, (((3, 2, 4),),), **_OPTIONS)
row("nn-errors", _errors, PAIRS[:1], **_OPTIONS)
row("nn-entropies", _entropies, PAIRS[:1], **_OPTIONS)
