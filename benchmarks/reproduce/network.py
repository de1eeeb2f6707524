"""A small convolutional network, whose last hidden layer gives the digits their features."""

import jax
import numpy as np
import optax

SHAPES = ((5, 5, 1, 16), (5, 5, 16, 32), (7 * 7 * 32, 32), (32, 10))
BATCH = 50


def features(layers, images):
    x = images[..., None]
    for kernel, bias in layers[:2]:
        x = jax.lax.conv_general_dilated(
            x, kernel, (2, 2), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        x = jax.nn.relu(x + bias)
    return jax.nn.relu(x.reshape(len(x), -1) @ layers[2][0] + layers[2][1])


def logits(layers, images):
    return features(layers, images) @ layers[3][0] + layers[3][1]


def train(digits, epochs, rng):
    """The layers, after Adam on the log loss. Each batch is shifted by up to two pixels."""
    layers = [
        (rng.normal(0, np.sqrt(2 / np.prod(shape[:-1])), shape), np.zeros(shape[-1]))
        for shape in SHAPES
    ]
    batches = len(digits.y) // BATCH
    optimiser = optax.adam(optax.cosine_decay_schedule(3e-3, epochs * batches))

    def loss(layers, images, y):
        return optax.softmax_cross_entropy_with_integer_labels(logits(layers, images), y).mean()

    @jax.jit
    def step(layers, state, images, y):
        updates, state = optimiser.update(jax.grad(loss)(layers, images, y), state)
        return optax.apply_updates(layers, updates), state

    state = optimiser.init(layers)
    for _ in range(epochs):
        for rows in rng.permutation(len(digits.y))[: batches * BATCH].reshape(batches, BATCH):
            images = np.roll(digits.images[rows], rng.integers(-2, 3, 2), (1, 2))
            layers, state = step(layers, state, images, digits.y[rows])
    return layers
