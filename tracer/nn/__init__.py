"""Neural networks: layers that are pytrees, activations, losses and initialisers."""

from tracer.nn import initializers
from tracer.nn.activations import log_softmax, logsumexp, one_hot, relu, sigmoid, softmax, softplus
from tracer.nn.basic import Dense, Dropout, Embedding, Flatten, Sequential
from tracer.nn.layer import Lambda, Layer
from tracer.nn.losses import (
    binary_cross_entropy,
    cross_entropy,
    huber_loss,
    mean_absolute_error,
    mean_squared_error,
)
from tracer.nn.normalisation import BatchNorm, LayerNorm
from tracer.nn.training import State

__all__ = [
    "BatchNorm",
    "Dense",
    "Dropout",
    "Embedding",
    "Flatten",
    "Lambda",
    "Layer",
    "LayerNorm",
    "Sequential",
    "State",
    "binary_cross_entropy",
    "cross_entropy",
    "huber_loss",
    "initializers",
    "log_softmax",
    "logsumexp",
    "mean_absolute_error",
    "mean_squared_error",
    "one_hot",
    "relu",
    "sigmoid",
    "softmax",
    "softplus",
]
