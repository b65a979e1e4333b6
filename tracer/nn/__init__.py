"""Neural networks: layers that are pytrees, activations, losses and initialisers."""

# ruff: noqa: F403

from tracer.nn import activations, functional, initializers, losses
from tracer.nn.activations import *
from tracer.nn.basic import Dense, Dropout, Embedding, Flatten, Sequential
from tracer.nn.convolution import AvgPool, Conv, ConvTranspose, MaxPool
from tracer.nn.functional import *
from tracer.nn.layer import Lambda, Layer
from tracer.nn.losses import *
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
    "initializers",
    "log_softmax",
    "logsumexp",
    "softmax",
    "tanh",
]
__all__ += activations.__all__
__all__ += functional.__all__
__all__ += losses.__all__
