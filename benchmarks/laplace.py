"""Time the Gaussian check and calibration by coverage: ``python -m benchmarks.laplace``."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer.hmc import hmc
from scipy import special

import vovkjax as vj
from benchmarks import published
from benchmarks.problems import PROBLEMS, simulated

BOOTSTRAPS = 200


def timed(call, *arguments, **options):
    start = time.perf_counter()
    result = call(*arguments, **options)
    return time.perf_counter() - start, result


def check_against_fit(name, model, data, **options):
    """Both at their defaults. The check includes its normaliser, sandwich and Pareto k."""
    seconds = []
    for seed in range(8):
        fitting, post = timed(vj.fit, model, data, seed=seed, progress=False, **options)
        checking, _ = timed(lambda post: vj.laplace.check(post).pareto_k, post)
        seconds.append((fitting, checking))
    fit, check = np.median(seconds[1:], axis=0)
    print(
        f"check, {name}: fit {fit:.3f} s, check {check:.3f} s; {check / fit:.2f} of the fit "
        f"(target at most 1); first calls {seconds[0][0]:.1f} s and {seconds[0][1]:.1f} s",
        flush=True,
    )


def refits(X, y, estimate, scale):
    """Calibration as a NumPyro user would write it: dense NUTS on every bootstrap at each eta.

    The whole run is compiled once, in float32, and the cores share the bootstraps. It starts at the
    estimate, and the search in log eta is the one that needs fewest steps.
    """
    X, y = jnp.asarray(X), jnp.asarray(y)

    def potential(weights):
        return lambda beta: weights @ jnp.abs(y - X @ beta) + ((beta / scale) ** 2).sum() / 2

    start, step = hmc(potential_fn_gen=potential, algo="NUTS")

    def below(key, weights):
        state = start(
            jnp.asarray(estimate), 150, dense_mass=True, model_args=(weights,), rng_key=key
        )
        advance = lambda state, _: (state := step(state, model_args=(weights,)), state.z)  # noqa: E731
        return (jax.lax.scan(advance, state, length=150 + 500)[1][150:] < estimate).mean(axis=0)

    programs = {
        "in turn": jax.jit(lambda *batch: jax.lax.map(lambda one: below(*one), batch)),
        "vectorised": jax.jit(jax.vmap(below)),
    }

    def calibrate(seed, how):
        counts = np.random.default_rng(seed).multinomial(len(y), [1 / len(y)] * len(y), BOOTSTRAPS)
        keys, eta = jax.random.split(jax.random.key(seed), BOOTSTRAPS), 1.0
        parts = np.array_split(np.arange(BOOTSTRAPS), os.cpu_count())
        for _ in range(10):
            with ThreadPoolExecutor() as pool:
                run = lambda i, eta=eta: np.asarray(programs[how](keys[i], eta * counts[i]))  # noqa: E731
                shares = np.concatenate(list(pool.map(run, parts)))
            scores = np.abs(special.ndtri(np.clip(shares, 1e-3, 1 - 1e-3)))
            factor = (1.96 / np.quantile(scores, 0.95, axis=0, method="weibull").max()) ** 2
            eta *= factor
            if abs(np.log(factor)) < 0.15:
                break
        return eta

    for how in programs:
        calibrate(100, how)
    best = min(programs, key=lambda how: timed(calibrate, 101, how)[0])
    return lambda seed: calibrate(seed, best)


def coverage_against_refits(n, d, repeats):
    import numpyro
    import numpyro.distributions as dist

    def line(X, y=None):
        beta = numpyro.sample("beta", dist.Normal(0, 10).expand([d]).to_event(1))
        numpyro.sample("y", dist.Delta(X @ beta), obs=y)

    X = simulated(n, d)["X"]
    data = {"X": X, "y": X.sum(axis=1) + 3 * np.random.default_rng(1).standard_normal(n)}
    options = {"loss": "absolute", "method": "coverage", "bootstraps": BOOTSTRAPS}
    first = timed(vj.calibrate, line, data, seed=100, progress=False, **options)[0]
    runs = [
        lambda seed: vj.calibrate(line, data, seed=seed, progress=False, **options).eta,
        refits(X, data["y"], vj.laplace.limit(line, data, loss="absolute", eta=1).mean, 10),
    ]
    results = np.array([[timed(run, seed) for run in runs] for seed in range(repeats)])
    ours, peer = np.median(results[..., 0], axis=0)
    etas = (f"{r.mean():.3f} ± {r.std(ddof=1) / repeats**0.5:.3f}" for r in results[..., 1].T)
    print(
        f"coverage, median regression {n} × {d}: vovkjax {ours:.3f} s, NumPyro {peer:.2f} s; "
        f"{peer / ours:.0f}× (target 20×); eta {' and '.join(etas)}; first call {first:.1f} s",
        flush=True,
    )


def main():
    check_against_fit("logistic 100 × 3", published.logistic, simulated(100, 3))
    for name in ("german_credit", "brier", "large"):
        problem = PROBLEMS[name]()
        check_against_fit(name, problem.model, problem.data, loss=problem.loss, eta=problem.eta)
    coverage_against_refits(100, 2, 7)
    coverage_against_refits(300, 10, 3)


if __name__ == "__main__":
    main()
