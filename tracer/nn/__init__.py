"""Neural networks: layers that are pytrees, activations, losses and initialisers."""

from tracer.nn import initializers
from tracer.nn.activations import (
    celu,
    elu,
    gelu,
    glu,
    hard_sigmoid,
    hard_silu,
    hard_swish,
    hard_tanh,
    leaky_relu,
    log_sigmoid,
    mish,
    one_hot,
    relu,
    relu6,
    selu,
    sigmoid,
    silu,
    soft_sign,
    softplus,
    swish,
)
from tracer.nn.basic import Dense, Dropout, Embedding, Flatten, Sequential
from tracer.nn.convolution import AvgPool, Conv, ConvTranspose, MaxPool
from tracer.nn.layer import Lambda, Layer
from tracer.nn.losses import (
    binary_cross_entropy,
    cross_entropy,
    huber_loss,
    mean_absolute_error,
    mean_squared_error,
)
from tracer.nn.normalisation import BatchNorm, LayerNorm
from tracer.nn.sequences import GRU, MultiHeadAttention
from tracer.nn.training import State
from tracer.numpy import tanh
from tracer.numpy.normalisers import log_softmax, logsumexp, softmax

__all__ = [
    "GRU",
    "AvgPool",
    "BatchNorm",
    "Conv",
    "ConvTranspose",
    "Dense",
    "Dropout",
    "Embedding",
    "Flatten",
    "Lambda",
    "Layer",
    "LayerNorm",
    "MaxPool",
    "MultiHeadAttention",
    "Sequential",
    "State",
    "binary_cross_entropy",
    "celu",
    "cross_entropy",
    "elu",
    "gelu",
    "glu",
    "hard_sigmoid",
    "hard_silu",
    "hard_swish",
    "hard_tanh",
    "huber_loss",
    "initializers",
    "leaky_relu",
    "log_sigmoid",
    "log_softmax",
    "logsumexp",
    "mean_absolute_error",
    "mean_squared_error",
    "mish",
    "one_hot",
    "relu",
    "relu6",
    "selu",
    "sigmoid",
    "silu",
    "soft_sign",
    "softmax",
    "softplus",
    "swish",
    "tanh",
]
