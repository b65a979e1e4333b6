"""Training a model on a set of examples, and judging it."""

from tracer.train.fitting import STOP, fit
from tracer.train.history import History
from tracer.train.inference import evaluate, predict
from tracer.train.metrics import accuracy
from tracer.train.results import DivergenceError, Result

__all__ = [
    "STOP",
    "DivergenceError",
    "History",
    "Result",
    "accuracy",
    "evaluate",
    "fit",
    "predict",
]
