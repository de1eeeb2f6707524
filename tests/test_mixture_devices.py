"""Predictions on several devices, and by an accelerator's route, equal those of the host."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from test_mixture_host import X, Z, predictor, regression

import vovkjax as vj
from vovkjax import memory
from vovkjax.results.mixture import blocks
from vovkjax.results.mixture.kernels import Stack
from vovkjax.target import devices, forecast

Y = np.arange(len(X)) % 2
CALLS = [
    lambda f: f.mean,
    lambda f: f.variance,
    lambda f: f.log_prob(Y),
    lambda f: f.credible_interval(0.9),
    lambda f: f.sample(3, 0),
    lambda f: f.sample(300, 0),
    lambda f: f.interval(0.9),
    lambda f: f.score(Y, "crps"),
]
FORECASTS = {
    "normal": dist.Normal,
    "logistic": lambda t, s: dist.Bernoulli(logits=t),
    "poisson": lambda t, s: dist.Poisson(jnp.exp(t)),
}


def watch(monkeypatch):
    """A list that gains the length and the device of each compiled block of several rows."""
    seen, block = [], forecast.Forecasts.block

    def spy(self, index):
        made = block(self, index)
        if len(index) > 1 and isinstance(leaf := jax.tree.leaves(made)[0], jax.Array):
            seen.append((len(index), *leaf.devices()))
        return made

    monkeypatch.setattr(forecast.Forecasts, "block", spy)
    return seen


def pretend(monkeypatch, platform):
    """JAX's arrays then count as lying on an accelerator."""

    def on_host(stack):
        return not any(isinstance(leaf, jax.Array) for leaf in stack.leaves)

    monkeypatch.setattr(devices, "platform", lambda: platform)
    monkeypatch.setattr(forecast, "platform", lambda: platform)
    monkeypatch.setattr(forecast, "_LARGE", len(Z) * len(X))
    monkeypatch.setattr(Stack, "on_host", property(on_host))


@pytest.mark.parametrize(
    "name", ["normal", "logistic", pytest.param("poisson", marks=pytest.mark.slow)]
)
def test_an_accelerator_takes_large_predictions_in_larger_blocks(name, monkeypatch):
    fitted, seen = predictor(regression(FORECASTS[name])), watch(monkeypatch)
    monkeypatch.setattr(blocks, "BUDGET", 8 * 2048 * 16)
    expected = [call(fitted.predict({"X": X})) for call in CALLS]
    pretend(monkeypatch, "gpu")
    fitted.predict({"X": X[:-1]}).log_prob(0)
    assert not seen
    for call, values in zip(CALLS, expected, strict=True):
        np.testing.assert_allclose(call(fitted.predict({"X": X})), values, rtol=1e-6, atol=1e-9)
    assert {length for length, _ in seen} == {16 * devices.fill()}


def test_a_tpu_leaves_predictions_to_numpy(monkeypatch):
    fitted, seen = predictor(regression(dist.Normal)), watch(monkeypatch)
    pretend(monkeypatch, "tpu")
    fitted.predict({"X": X}, mesh=jax.devices()).log_prob(0)
    assert not seen


@pytest.mark.slow
def test_four_devices(monkeypatch, request):
    if jax.device_count() < 4:
        flags = {"XLA_FLAGS": "--xla_force_host_platform_device_count=4", "JAX_PLATFORMS": "cpu"}
        command = [sys.executable, "-m", "pytest", "-q", f"{__file__}::{request.node.name}"]
        subprocess.run(command, env=os.environ | flags, check=True, timeout=600)
        return
    model = regression(lambda t, s: dist.Laplace(jnp.arctan(t), s))  # which NumPy cannot run
    four, seen = jax.devices()[:4], watch(monkeypatch)
    post = vj.fit(model, {"X": X[:40], "y": X[:40, 0] + Y[:40]}, seed=0, mesh=four[2:])
    monkeypatch.setattr(blocks, "BUDGET", 8 * post.draws["s"].size * 128)

    def results(mesh, used):
        seen.clear()
        found = [call(post.predict({"X": X}, mesh=mesh)) for call in CALLS[2:5]]
        assert {device for _, device in seen} == set(used)
        return found

    expected = results(four[:1], four[:1])
    square = jax.sharding.Mesh(np.reshape(four, (2, 2)), ("a", "b"))
    for mesh, used in [(None, four[2:]), (four[1:], four[1:]), (square, four)]:
        np.testing.assert_equal(results(mesh, used), expected)


def test_refusals(monkeypatch):
    post = vj.fit(vj.glm("y ~ x", "normal"), {"x": X[:, 0], "y": X[:, 1]}, seed=0)
    with pytest.raises(ValueError, match="mesh must be"):
        post.predict({"x": X[:, 0]}, mesh=4)
    monkeypatch.setattr(memory, "BUDGET", 2**20)
    with pytest.raises(ValueError, match="every draw and row.*VOVKJAX_MEMORY"):
        post.to_arviz(loss=True)
