"""Classify MNIST's digits with a convolutional network, and keep the best epoch's model."""

import argparse

import numpy as np

import tracer
from tracer import nn, optim, random, train
from tracer.datasets import mnist

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=20, help="the most to train for")
parser.add_argument("--examples", type=int, default=60_000, help="a sixth of them validate")
parser.add_argument("--plain", action="store_true", help="use the dense layers alone")
options = parser.parse_args()
name = "mnist_plain" if options.plain else "mnist_cnn"
keys = iter(random.split(random.key(0), 6))


def scale(images):
    return images[..., None].astype(np.float32) / 255


def convolution(channels):
    filters = nn.Conv(channels, 32, (5, 5), key=next(keys), bias=False)
    return nn.Sequential(filters, nn.BatchNorm(32, eps=1e-4), nn.relu, nn.MaxPool((2, 2)))


def dense(inputs):
    return nn.Sequential(nn.Dense(inputs, 800, key=next(keys)), nn.relu, nn.Dropout(0.5))


if options.plain:
    front, features = [nn.Dropout(0.2)], 28 * 28
else:
    front, features = [convolution(1), convolution(32)], 4 * 4 * 32
model = nn.Sequential(
    scale, *front, nn.Flatten(), dense(features), dense(800), nn.Dense(800, 10, key=next(keys))
)
print(model)

(images, labels), test = mnist()
result = train.fit(
    model,
    nn.cross_entropy,
    optim.sgd(0.01, momentum=0.9, nesterov=True),
    images[: options.examples],
    labels[: options.examples],
    epochs=options.epochs,
    batch_size=128,
    validation=1 / 6,
    metrics=[train.accuracy],
    key=next(keys),
    patience=4,
    adapt_rate=(1.2, 0.5),
    save_best=f"{name}.safetensors",
    log=f"{name}.csv",
)
print(result.history)
result.history.plot(f"{name}.png")
print(f"Saved {name}.png, {name}.csv, and epoch {result.best_epoch}'s model in {name}.safetensors")

best = tracer.load(f"{name}.safetensors", like=model)
scores = train.evaluate(best, nn.cross_entropy, *test, metrics=[train.accuracy])
print(f"Test accuracy: {scores['accuracy']:.2%}")
