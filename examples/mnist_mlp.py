"""Classify MNIST's digits with a 784-50-50-10 network, trained by SGD with momentum."""

import numpy as np

from tracer import nn, optim, random, train
from tracer.datasets import mnist

(images, labels), test = mnist()

keys = random.split(random.key(0), 4)
small = nn.initializers.uniform(0.05)
model = nn.Sequential(
    nn.Flatten(),  # The pixels go in as they are, from 0 to 255.
    nn.Dense(784, 50, key=keys[0], init=small),
    np.tanh,
    nn.Dense(50, 50, key=keys[1], init=small),
    np.tanh,
    nn.Dense(50, 10, key=keys[2], init=small),  # The loss applies the softmax.
)
print(model)

result = train.fit(
    model,
    nn.cross_entropy,
    optim.sgd(0.001, momentum=0.9, decay=1e-7),
    images,
    labels,
    epochs=50,
    batch_size=300,
    validation=0.1,
    metrics=[train.accuracy],
    key=keys[3],
)

scores = train.evaluate(result.model, nn.cross_entropy, *test, metrics=[train.accuracy])
print(f"Test accuracy: {scores['accuracy']:.2%}")
