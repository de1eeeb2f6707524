"""Tell 3 from 8 by a network's features, when a share of the images is typed.

``python -m benchmarks.reproduce.digits``

All training sets are drawn from one pool of images, so each is a set of weights on its rows, and
the repeats are fitted together.
"""

from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import log_expit, log_softmax, logsumexp

import vovkjax as vj
from benchmarks.reproduce import network
from benchmarks.reproduce.fitting import logistic, logistic_fits, radii, require_close
from benchmarks.reproduce.reporting import curves, markdown, panels, publish, summarise, with_error

SIZES, TAUS = (20, 50, 100, 200), (0.0, 0.05, 0.2)
REPEATS, SUBSETS, EPOCHS = 40, 10, 15
CLASSES, TYPED_POOL, TYPED_TEST = (3, 8), 300, 2000
METHODS = ("Maximum likelihood", "AHA")


class Images(NamedTuple):
    """Features with a leading 1, classes, and whether each image is typed."""

    X: np.ndarray
    y: np.ndarray
    typed: np.ndarray

    def log_chances(self, theta):
        """The log probability of each image's class, as … × images."""
        return log_expit(theta @ self.X.T * (2 * self.y - 1))


def prepare(epochs, rng):
    """The pool to train on, further typed images to test on, and the network's own accuracy."""
    layers = network.train(vj.datasets.handwritten_digits(part="network"), epochs, rng)
    unseen = vj.datasets.handwritten_digits(part="experiment")
    accuracy = np.mean(np.argmax(network.logits(layers, unseen.images), axis=1) == unseen.y)

    def encoded(*parts):
        fields = ([getattr(part, name) for part in parts] for name in ("images", "y", "typed"))
        images, y, typed = map(np.concatenate, fields)
        return Images(
            np.column_stack([np.ones(len(y)), network.features(layers, images)]), y, typed
        )

    pool, test = (
        vj.datasets.typed_digits(n, classes=CLASSES, seed=rng) for n in (TYPED_POOL, TYPED_TEST)
    )
    written = vj.datasets.handwritten_digits(classes=CLASSES, part="experiment")
    return encoded(written, pool), encoded(test), accuracy


def draw(among, size, rng):
    """A random ``size`` of the true entries of ``among``, as a mask."""
    mask = np.zeros(len(among), bool)
    mask[rng.choice(np.flatnonzero(among), size, replace=False)] = True
    return mask


def training_set(pool, n, tau, rng):
    typed = rng.binomial(n, tau)
    return draw(pool.typed, typed, rng) | draw(~pool.typed, n - typed, rng)


def aha(pool, train, subsets, radius):
    """Each repeat's fits and log weights, from masks of shape repeats × subsets × pool."""
    fits = logistic_fits(pool.X, pool.y, subsets.reshape(-1, len(pool.y)), radius)
    fits = fits.reshape(*subsets.shape[:2], -1)
    return fits, log_softmax((pool.log_chances(fits) * train[:, None]).sum(axis=2), axis=1)


def mixed(images, fits, log_weights):
    return logsumexp(images.log_chances(fits) + log_weights[..., None], axis=1)


def cell(pool, test, n, tau, repeats, rng):
    """The records of one setting, at the radius that is best for maximum likelihood."""
    train = np.array([training_set(pool, n, tau, rng) for _ in range(repeats)])
    held_out = ~train & ~pool.typed

    def risks(fits, log_weights):
        """Log loss and error rate, on the typed test images and the unused handwritten ones."""
        written, typed = (mixed(images, fits, log_weights) for images in (pool, test))
        return [
            (1 - tau) * loss(written).mean(axis=1, where=held_out) + tau * loss(typed).mean(axis=1)
            for loss in (np.negative, lambda log_chance: log_chance < np.log(0.5))
        ]

    theta, by_radius = None, {}
    for radius in radii(n):
        theta = logistic_fits(pool.X, pool.y, train, radius, start=theta)
        by_radius[radius] = risks(theta[:, None], np.zeros((repeats, 1)))
    radius = min(by_radius, key=lambda radius: by_radius[radius][0].mean())
    subsets = np.array([[draw(rows, 2 * n // 3, rng) for _ in range(SUBSETS)] for rows in train])
    losses, errors = zip(by_radius[radius], risks(*aha(pool, train, subsets, radius)), strict=True)
    outcomes = dict(zip(METHODS, losses, strict=True)) | {"AHA's gain": losses[0] - losses[1]}
    outcomes |= {f"{name}, % wrong": 100 * e for name, e in zip(METHODS, errors, strict=True)}
    return summarise(outcomes, n=n, tau=tau, radius=radius)


def check(pool, test, n, tau, radius, rng):
    """Compare with the library's public calls, on one training set."""
    train, model = training_set(pool, n, tau, rng), logistic(radius)
    data = {"X": pool.X[train], "y": pool.y[train]}
    best = logistic_fits(pool.X, pool.y, train[None], radius)[0]
    require_close("erm", best, vj.erm(model, data).params["theta"], 1e-4)
    public = vj.aha(model, data, subsets=SUBSETS, seed=rng)
    subsets = np.zeros((1, SUBSETS, len(train)), bool)
    subsets[0][:, train] = public.rows
    batched = mixed(test, *aha(pool, train[None], subsets, radius))[0]
    require_close("aha", batched, public.predict({"X": test.X}).log_prob(test.y), 2e-3)


def run(sizes=SIZES, taus=TAUS, repeats=REPEATS, epochs=EPOCHS, seed=0):
    """The results, and the network's accuracy on all ten digits."""
    rng = np.random.default_rng(seed)
    pool, test, accuracy = prepare(epochs, rng)
    records = []
    for n, tau in product(sizes, taus):
        records += cell(pool, test, n, tau, repeats, rng)
        if n == sizes[len(sizes) // 2]:
            check(pool, test, n, tau, records[-1]["radius"], rng)
    return pd.DataFrame(records), accuracy


def table(results, accuracy):
    rows = [
        {"Typed": f"{tau:.0%}", "n": n, "Radius": f"{radius:.2f}"}
        | {
            r["method"]: with_error(r, 1 if "%" in r["method"] else 4)
            for r in part.to_dict("records")
        }
        for (tau, n, radius), part in results.groupby(["tau", "n", "radius"])
    ]
    return f"{markdown(rows)}\n\nThe network gets {accuracy:.1%} of unseen digits, 0 to 9, right."


def figure(results):
    drawing, axes = panels(results["tau"].nunique(), sharey=True)
    for one, (tau, part) in zip(axes, results.groupby("tau"), strict=True):
        curves(one, part, METHODS)
        one.set_title(f"{tau:.0%} typed")
    axes[0].set(ylabel="Test log loss", ylim=(0, None))
    axes[0].legend(frameon=False)
    return drawing


def main():
    results, accuracy = run()
    publish("digits", results, table(results, accuracy), figure(results))


if __name__ == "__main__":
    main()
