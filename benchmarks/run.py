"""Time vovkjax and its peers in one run: ``python -m benchmarks.run [problem ...]``.

The measure is the smallest bulk or tail ESS, by ArviZ, per second of a whole run: warm-up and
all of vovkjax's search and checks are included, and compilation is excluded for everyone.
"""

import subprocess
import sys
import time
import warnings
from typing import NamedTuple

import arviz as az
import numpy as np
import numpyro  # noqa: F401  (loaded before any of its submodules, which ArviZ 1 makes necessary)
import xarray as xr

from benchmarks import samplers
from benchmarks.problems import PROBLEMS
from benchmarks.published import logistic

REPEATS = 7
SMALL = ("eight_schools", "arK", "kilpisjarvi")


class Result(NamedTuple):
    rate: float
    ess: float
    mean: np.ndarray
    sd: np.ndarray


def measure(run, seed):
    start = time.perf_counter()
    draws = run(seed)
    seconds = time.perf_counter() - start
    x = np.concatenate([v.reshape(*v.shape[:2], -1) for _, v in sorted(draws.items())], axis=2)
    dataset = xr.Dataset({"x": (("chain", "draw", "scalar"), x.astype(float))})
    bulk = az.ess(dataset, method="bulk")["x"].min()
    ess = float(min(bulk, az.ess(dataset, method="tail", prob=(0.05, 0.95))["x"].min()))
    return Result(
        ess / seconds, ess, x.mean(axis=(0, 1), dtype=float), x.std(axis=(0, 1), dtype=float)
    )


def tuned(prepare, warmups):
    """The peer at its best warm-up length, with enough draws to reach the ESS."""
    draws = samplers.ESS // samplers.CORES
    runs = {warmup: prepare(warmup, draws) for warmup in warmups}
    if len(runs) == 1:
        return runs[warmups[0]]
    trials = {w: sorted(measure(run, 100 + i) for i in range(3))[1] for w, run in runs.items()}
    best = max(trials, key=lambda warmup: trials[warmup].rate)
    more = min(1.1 * samplers.ESS / trials[best].ess, 4)
    return prepare(best, int(draws * more)) if more > 1.1 else runs[best]


def disagreement(a, b):
    """The largest gap in a mean or a log sd, in standard errors at a kurtosis of 9."""
    error = np.sqrt(1 / a.ess + 1 / b.ess)
    return (
        max(np.abs((a.mean - b.mean) / b.sd).max(), np.abs(np.log(a.sd / b.sd)).max() / 2**0.5)
        / error
    )


def compare(name):
    problem = PROBLEMS[name]()
    runs = {"vovkjax": samplers.ours(problem)}
    if problem.model is logistic:
        runs["vovkjax glm"] = samplers.ours_by_formula(problem)
    own = list(runs)
    for run in runs.values():
        run(100)
    warmups = (300,) if problem.large else (150, 300, 1000)
    runs["NumPyro"] = tuned(samplers.numpyro_nuts(problem), warmups)
    runs["nutpie"] = tuned(samplers.nutpie_low_rank(problem), warmups)
    results = {key: [] for key in runs}
    for seed in range(REPEATS):  # Interleaved, so that a noisy minute is shared.
        for key, run in runs.items():
            if key in own or not (problem.large and seed):
                results[key].append(measure(run, seed))
    median = {key: sorted(v, key=lambda r: r.rate)[len(v) // 2] for key, v in results.items()}
    peer = max(median["NumPyro"].rate, median["nutpie"].rate)
    # A peer that has not converged has no posterior to compare.
    worst = max(disagreement(median["vovkjax"], r) for r in median.values() if r.ess > 200)
    rates = ", ".join(f"{key} {result.rate:,.0f}" for key, result in median.items())
    ratios = " and ".join(f"{median[key].rate / peer:.1f}×" for key in own)
    print(
        f"{name}: ESS/s {rates}; {ratios} (target {problem.target}×); gap {worst:.1f} se",
        flush=True,
    )
    return median["vovkjax"].rate / peer, worst < 5


def first_fit():
    seconds = {who: [] for who in ("numpyro", "vovkjax", "glm")}
    for _ in range(5):
        for who, times in seconds.items():
            start = time.perf_counter()
            subprocess.run([sys.executable, "-m", "benchmarks.first_fit", who], check=True)
            times.append(time.perf_counter() - start)
    peer, plain, glm = map(np.median, seconds.values())
    print(
        f"first_fit: seconds NumPyro {peer:.2f}, vovkjax {plain:.2f}, vovkjax glm {glm:.2f}; "
        f"{plain / peer:.2f} and {glm / peer:.2f} of NumPyro's time (target at most 1.5)"
    )


def main(names):
    warnings.simplefilter("ignore", FutureWarning)
    outcomes = {name: compare(name) for name in names if name != "first_fit"}
    if set(SMALL) <= set(outcomes):
        mean = np.exp(np.mean([np.log(outcomes[name][0]) for name in SMALL]))
        print(f"geometric mean of {', '.join(SMALL)}: {mean:.1f}× (target 2×)")
    if "first_fit" in names:
        first_fit()
    if differing := [name for name, (_, agrees) in outcomes.items() if not agrees]:
        sys.exit(f"The samplers disagree on the posterior of {', '.join(differing)}.")


if __name__ == "__main__":
    main(sys.argv[1:] or [*PROBLEMS, "first_fit"])
