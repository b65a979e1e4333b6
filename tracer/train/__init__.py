"""Training a model on a set of examples, and judging it."""

from tracer.train.evaluation import accuracy, evaluate, predict
from tracer.train.fitting import STOP, fit
from tracer.train.history import History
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
