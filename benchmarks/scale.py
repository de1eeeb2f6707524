"""Many rows and many parameters: ``python -m benchmarks.scale [growth] [hierarchy] [device]``.

``device`` compares with samplers that run their chains in lockstep, on whatever JAX offers. It
takes 10⁶ × 100 on an accelerator, and 100,000 × 50 on a CPU.
"""

import json
import resource
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

import vovkjax as vj
from benchmarks import samplers
from benchmarks.problems import Problem, simulated
from benchmarks.published import logistic


def timed(call, *arguments, **options):
    start = time.perf_counter()
    result = jax.block_until_ready(call(*arguments, **options))
    return time.perf_counter() - start, result


def fit_and_predict(n):
    """In a process of its own, so that the peak is this job's."""
    before, data = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, simulated(n, 20)
    first = timed(vj.fit, logistic, data, seed=0, progress=False)[0]
    later, post = timed(vj.fit, logistic, data, seed=1, progress=False)
    predicting = timed(lambda: post.predict(data).prob)[0]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(json.dumps([first, later, predicting, peak / 2**20, (peak - before) / 2**20]))


def growth():
    names = ("first fit, s", "later fit, s", "prediction, s", "peak, GiB", "above imports, GiB")
    small, large = (
        json.loads(subprocess.check_output([sys.executable, "-m", "benchmarks.scale", str(n)]))
        for n in (10**5, 10**6)
    )
    for name, a, b in zip(names, small, large, strict=True):
        print(f"growth, logistic 10⁵ to 10⁶ × 20, {name}: {a:.2f} to {b:.2f}; {b / a:.1f}×")


def intercepts(g, X, y, groups, centred):
    beta = numpyro.sample("beta", dist.Normal(0, 2).expand([X.shape[1]]).to_event(1))
    tau = numpyro.sample("tau", dist.HalfNormal(2))
    a = numpyro.sample("a", dist.Normal(0, tau if centred else 1).expand([groups]).to_event(1))
    effects = a if centred else tau * a
    numpyro.sample("y", dist.Bernoulli(logits=X @ beta + effects[g]), obs=y)


def hierarchy():
    """NumPyro has a diagonal metric, and the better of the centred and decentred forms."""
    from benchmarks.run import measure

    rng, groups, n = np.random.default_rng(0), 1995, 20_000
    X, g = simulated(n, 4)["X"], rng.integers(groups, size=n)
    y = rng.logistic(size=n) < X @ [0.5, 1, -1, 0] + rng.standard_normal(groups)[g]
    data = {"g": g, "X": X, "y": y.astype(int), "groups": groups}

    def ours(seed):
        return vj.fit(intercepts, data | {"centred": True}, seed=seed, progress=False).draws

    first, rates = timed(ours, 0)[0], {}
    rates["vovkjax"] = np.median([measure(ours, seed).rate for seed in (1, 2, 3)])
    for centred in (True, False):
        problem = Problem(intercepts, data | {"centred": centred}, 1)
        compiling, run = timed(samplers.numpyro_nuts(problem, dense=False), 300, 1500)
        found = measure(run, 0)
        rates[centred] = found.rate, compiling + max(found.ess, 1000) / found.rate
    rate, seconds = max(rates[True], rates[False])
    print(
        f"hierarchy of 2000 parameters: ESS/s vovkjax {rates['vovkjax']:.0f}, NumPyro {rate:.0f}; "
        f"{rates['vovkjax'] / rate:.1f}× (target 1×); a first fit to ESS 1000 takes {first:.1f} s "
        f"and {seconds:.1f} s"
    )


def product_rate():
    """Floating-point operations a second, in square float32 products at full precision."""
    size = 2048 if jax.default_backend() == "cpu" else 8192
    square, product = jnp.ones((size, size)), jax.jit(lambda a: jnp.dot(a, a, precision="highest"))
    return 2 * size**3 / min(timed(product, square)[0] for _ in range(6))


def device():
    from benchmarks.run import measure

    on_cpu = jax.default_backend() == "cpu"
    (n, d), chains = ((100_000, 50), 8) if on_cpu else ((10**6, 100), 64)
    problem = Problem(logistic, simulated(n, d, 0.9), 5)
    ours = samplers.ours(problem)
    ours(100)
    seconds, draws = timed(ours, 0)
    each, rate = seconds / draws["beta"][..., 0].size, product_rate()
    print(
        f"device, {jax.devices()[0].device_kind}, {n:,} × {d}: {1e6 * each:.0f} µs a draw; "
        f"its one product would take {2e6 * n * d / rate:.0f} µs at the measured "
        f"{rate / 1e9:.0f} GFLOP/s, which is a share of {2 * n * d / rate / each:.0%}",
        flush=True,
    )
    if on_cpu and "--peers" not in sys.argv:  # They take many minutes there.
        return
    own = measure(ours, 1).rate
    for peer in (samplers.numpyro_vectorised, samplers.blackjax_chees):
        theirs = measure(peer(problem, chains)(300, samplers.ESS // chains), 0).rate
        print(f"device: ESS/s {own:.0f}, {peer.__name__} {theirs:.0f}; {own / theirs:.1f}× (5×)")


if __name__ == "__main__":
    parts = {"growth": growth, "hierarchy": hierarchy, "device": device}
    for name in [name for name in sys.argv[1:] if name != "--peers"] or parts:
        fit_and_predict(int(name)) if name.isdigit() else parts[name]()
