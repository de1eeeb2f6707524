"""The problems behind the files in this folder.

The files stand for those that users hold, so they are never written again. A new format adds
files of its own, from ``python tests/saved/problems.py``, which leaves existing ones alone.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

import vovkjax as vj
from vovkjax.engines.sample import diagnosed

FOLDER = Path(__file__).parent
ROWS, PLAYED = 40, 30
_t = np.arange(ROWS)
_noise = np.sqrt(2) * np.sin(7.0 * _t**2)  # Formulas, since a generator's stream may change.

FRAME = pd.DataFrame({"x": 10 + 3 * np.cos(_t), "g": np.where(_t % 3, "a/b", "é")})
FRAME["y"] = FRAME.x / 2 + (FRAME.g == "é") + _noise
STREAM = {"X": np.c_[np.ones(ROWS), np.cos(_t)], "y": 1 - np.cos(_t) + _noise}
COUNTS = {"y": (3 + 2 * _noise).round().astype(int)}
ADVICE = pd.DataFrame({"low": 0.3 + 0.2 * np.cos(_t), "high": 0.7 + 0.2 * np.sin(_t)})
OUTCOMES = (_noise > -0.7).astype(int)
TEXT = "abracadabra" * 4


def line():
    return vj.glm("y ~ scale(x) + g", "normal", prior={"sigma": 1.0})


def counts(y=None):
    numpyro.sample("y", dist.Poisson(numpyro.sample("rate", dist.Gamma(2.0, 1.0))), obs=y)


def regression(X, y=None):
    beta = numpyro.sample("beta", dist.Normal(0, 3.0).expand([X.shape[1]]).to_event(1))
    numpyro.sample("y", dist.Normal(X @ beta), obs=y)


def _played(learner, *inputs):
    learner.update(*inputs)
    return learner


def _small(model, data):
    """A learner's posterior has as few draws as the learner has particles."""
    return _played(vj.Aggregator(model, particles=1024, seed=0), data).posterior()


def _thinned(sample):
    index = np.s_[:8, np.linspace(0, sample.z.shape[1] - 1, 60).astype(int)]
    statistics = {name: values[index] for name, values in sample.statistics.items()}
    few = diagnosed(sample.target, sample.z[index], statistics, sample.shape, sample.sampler, 100)
    return vj.Posterior(replace(few, modes=sample.modes, notes=sample.notes), seed=0)


MAKERS = {
    "glm": lambda: _thinned(vj.fit(line(), FRAME, seed=0)._sample),
    "posterior": lambda: _small(counts, COUNTS),
    "aggregator": lambda: _played(
        vj.Aggregator(regression, particles=256, keep=32, seed=0),
        {name: column[:PLAYED] for name, column in STREAM.items()},
    ),
    "experts": lambda: _played(vj.Experts(loss="log", delay=2), ADVICE[:PLAYED], OUTCOMES[:PLAYED]),
    "markov": lambda: _played(vj.Markov("abcdr", 1), TEXT[:PLAYED]),
}

if __name__ == "__main__":
    from vovkjax.results.storage.archive import FORMAT

    for name, make in MAKERS.items():
        if not (path := FOLDER / f"{name}_{FORMAT}.nc").exists():
            make().save(path)
