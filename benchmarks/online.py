"""Time the Aggregator, and IBIS from ``particles``, in one run: ``python -m benchmarks.online``.

Both learn a logistic regression from a N(0, 2.5²) prior. Compilation is excluded for both. Name
``ibis``, ``growth`` or ``row`` to run one part.
"""

import sys
import time
from contextlib import contextmanager

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy.special import expit

import vovkjax as vj
from vovkjax.target.programs import one_blas_thread

DIM, PRIOR_SD, REPEATS = 10, 2.5, 12
IBIS_PARTICLES, CHAIN_LENGTHS = 4096, (4, 8, 32)


def logistic(X, y=None):
    beta = numpyro.sample("beta", dist.Normal(0, PRIOR_SD).expand([X.shape[1]]).to_event(1))
    numpyro.sample("y", dist.Bernoulli(logits=X @ beta), obs=y)


def stream(n):
    rng = np.random.default_rng(0)
    beta, X = rng.normal(0, 0.5, DIM), rng.standard_normal((n, DIM))
    return {"X": X, "y": (rng.random(n) < expit(X @ beta)).astype(int)}


def ours(data, seed):
    """log Ẑ as the ledger has it, from the particles that made the predictions."""
    return -vj.Aggregator(logistic, seed=seed).run(data).loss_bound


def ibis(data, seed, length):
    """Waste-free IBIS with its default moves. The likelihood is one product for all rows."""
    import particles
    from particles import distributions, smc_samplers

    signed = data["X"] * (1 - 2 * data["y"])[:, None]

    def losses(t):  # This softplus is several times faster than np.logaddexp.
        return np.maximum(t, 0) + np.log1p(np.exp(-np.abs(t)))

    class Logistic(smc_samplers.StaticModel):
        def logpyt(self, theta, t):
            return -losses(theta["beta"] @ signed[t])

        def loglik(self, theta, t=None):
            rows = signed[: len(signed) if t is None else t + 1]
            total, step = np.zeros(len(theta)), max(2**15 // len(theta), 1)
            for start in range(0, len(rows), step):  # Blocks stay in the processor's cache.
                total -= losses(rows[start : start + step] @ theta["beta"].T).sum(axis=0)
            return total

    normal = distributions.MvNormal(scale=PRIOR_SD, cov=np.eye(DIM))
    model = Logistic(data=signed, prior=distributions.StructDist({"beta": normal}))
    np.random.seed(seed)
    plan = smc_samplers.IBIS(model, wastefree=True, len_chain=length)
    run = particles.SMC(fk=plan, N=IBIS_PARTICLES // length, collect="off")
    with one_blas_thread():  # It is faster so: idle BLAS threads spin between small products.
        run.run()
    return run.logLt


def timed(run, *arguments):
    start = time.perf_counter()
    result = run(*arguments)
    return time.perf_counter() - start, result


def against_ibis():
    """The peer gets the chain length with the least time × variance."""
    data = stream(5000)
    ours(data, 100)
    ibis(stream(50), 100, CHAIN_LENGTHS[0])
    runs = {"vovkjax": [], **{length: [] for length in CHAIN_LENGTHS}}
    for seed in range(REPEATS):  # Interleaved, so that a noisy minute is shared.
        runs["vovkjax"].append(timed(ours, data, seed))
        for length in CHAIN_LENGTHS:
            runs[length].append(timed(ibis, data, seed, length))
    found = {}
    for who, results in runs.items():
        seconds, log_z = np.transpose(results)
        found[who] = np.median(seconds), log_z.std(ddof=1)
        name = who if who == "vovkjax" else f"IBIS, chains of {who}"
        print(f"{name}: {found[who][0]:.2f} s, log Z {log_z.mean():.2f}, sd {found[who][1]:.2f}")
    best = min(CHAIN_LENGTHS, key=lambda length: found[length][0] * found[length][1] ** 2)
    speed, spread = found[best][0] / found["vovkjax"][0], found["vovkjax"][1] / found[best][1]
    print(f"ibis: {speed:.1f}× as fast (target 5×), at {spread:.2f} of its sd (target 0.5)")


@contextmanager
def compilations():
    seen = []

    def listener(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)


def growth():
    before = None
    jax.clear_caches()
    with compilations() as seen:
        for n in (1000, 10_000, 100_000):
            data = stream(n)
            ours(data, 100)
            seconds = np.median([timed(ours, data, seed)[0] for seed in range(3)])
            ratio = f", {seconds / before:.1f}× the last (target 15×)" if before else ""
            print(f"growth: {n} rows in {seconds:.2f} s{ratio}; {len(seen)} compilations so far")
            before = seconds


def row():
    """From the first row on, so that the mean and the worst include every move."""
    data = stream(5000)

    def one_round(learner, i):
        prob = learner.predict({"X": data["X"][i : i + 1]}).prob
        learner.update({name: column[i : i + 1] for name, column in data.items()})
        return prob

    for seed, rounds in enumerate([300, len(data["y"])]):  # The first pass compiles.
        learner = vj.Aggregator(logistic, seed=seed)
        ms = 1000 * np.array([timed(one_round, learner, i)[0] for i in range(rounds)])
    print(
        f"row: predict and update take a median of {np.median(ms):.2f} ms (target 1 ms), "
        f"a mean of {ms.mean():.2f} ms, and at worst {ms.max():.0f} ms"
    )


def main(names=()):
    parts = {"ibis": against_ibis, "growth": growth, "row": row}
    for name in names or parts:
        parts[name]()
        sys.stdout.flush()


if __name__ == "__main__":
    main(sys.argv[1:])
