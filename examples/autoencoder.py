"""Rebuild MNIST's digits from 500 hidden units, with one matrix to encode and to decode."""

import argparse

import matplotlib.pyplot as plt
import numpy as np

from tracer import nn, optim, random, train
from tracer.datasets import mnist

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--examples", type=int, default=50_000)
parser.add_argument("--noise", type=float, default=0.0, help="the share of pixels to blank")
options = parser.parse_args()


def corrupt(x, key):
    return x * random.bernoulli(key, 1 - options.noise, x.shape) if options.noise else x


class Autoencoder(nn.Layer):
    def __init__(self, visible, hidden, key):
        self.encoder = nn.Dense(visible, hidden, key=key, init=nn.initializers.uniform(0.05))
        self.bias = np.zeros(visible, np.float32)

    def encode(self, x):
        return nn.relu(self.encoder(x))

    def __call__(self, x):
        if self.is_training:
            x = corrupt(x, self.next_key())
        return nn.sigmoid(self.encode(x) @ self.encoder.weight.T + self.bias)


def report(result):
    print(f"Epoch {result.epochs:2}: loss {result.history['loss'][-1]:.5f}")


pixels = mnist().train.images.reshape(-1, 784) / np.float32(255)
model_key, training_key, noise_key = random.split(random.key(0), 3)
result = train.fit(  # With no labels, the inputs are the targets.
    Autoencoder(784, 500, model_key),
    nn.mean_squared_error,
    optim.sgd(0.1),
    pixels[: options.examples],
    epochs=options.epochs,
    batch_size=20,
    key=training_key,
    after_epoch=report,
    progress=False,
)

unseen = corrupt(pixels[-10:], noise_key)
weights = np.asarray(result.model.encoder.weight).T
strongest = np.argsort(-np.linalg.norm(weights, axis=1))[:10]
rows = {
    "Inputs": np.reshape(unseen, (10, 28, 28)),
    "Reconstructions": np.reshape(result.model(unseen), (10, 28, 28)),
    "The activities of the 500 hidden units": np.reshape(result.model.encode(unseen), (10, 25, 20)),
    "The weights of the ten strongest hidden units": weights[strongest].reshape(10, 28, 28),
}
figure = plt.figure(figsize=(9, 5), layout="constrained")
for strip, (title, pictures) in zip(figure.subfigures(len(rows)), rows.items(), strict=True):
    strip.suptitle(title)
    for axes, picture in zip(strip.subplots(ncols=10), pictures, strict=True):
        axes.imshow(picture, cmap="gray_r", aspect="auto")
        axes.set(xticks=[], yticks=[])
figure.savefig("autoencoder.png")

print("Saved autoencoder.png")
print("Losses:", *(f"{loss:.5f}" for loss in result.history["loss"]))
