"""Certificates on real data, timed beside BlackJAX: ``python -m benchmarks.certificates``.

Accuracy is the root mean square error of log Ẑ, which decides a bound's looseness and its noise.
The peer makes the same certificate from BlackJAX's stock kernels: an adaptive tempered SMC as the
pilot, then a frozen one on each core. Its moves are random walks scaled by the pilot's covariances,
since 0/1 loss has no gradient. It is told the best eta, and runs at its cheapest setting that is as
accurate as ours. ``certify`` is timed whole, checks and baseline included. Compilation is excluded.
"""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
from blackjax.smc import resampling
from scipy import stats
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LogisticRegression

import vovkjax as vj
from benchmarks import published

REPEATS = 24
SPLITS = 20
CORES = 2
PILOT = 512
SETTINGS = [(512, 16), (512, 32), (256, 64), (512, 48), (512, 64), (1024, 48), (1024, 64)]
TARGET = 2


def breast_cancer():
    X, y = load_breast_cancer(return_X_y=True)
    return {"X": published.with_intercept(X), "y": y}


def certify(data, seed, **options):
    return vj.certify(published.logistic, data, loss="zero_one", seed=seed, **options)


def holdout_bound(data, train):
    """Clopper and Pearson's bound on the other rows, for a ridge logistic fit to ``train``."""
    X, y = data["X"], data["y"]
    fit = LogisticRegression(fit_intercept=False).fit(X[train], y[train])
    wrong = np.delete(fit.predict(X) != y, train)
    return stats.beta.ppf(0.95, wrong.sum() + 1, len(wrong) - wrong.sum())


def bounds(name, data):
    plain = [certify(data, seed) for seed in range(SPLITS)]
    print(f"{name}: best constant {plain[0].baseline_risk:.3f}; median (range) of {SPLITS} seeds")
    rows = {
        "empirical risk": [c.empirical_risk for c in plain],
        "bound": [c.risk_bound for c in plain],
    }
    for share in (0.5, 0.3):
        learned = [certify(data, seed, learn_prior=share) for seed in range(SPLITS)]
        rows[f"bound with learn_prior={share}"] = [c.risk_bound for c in learned]
        rows[f"test-set bound at {share}"] = [holdout_bound(data, c.prior_rows) for c in learned]
    for label, values in rows.items():
        low, middle, high = np.quantile(values, [0, 0.5, 1])
        print(f"  {label}: {middle:.3f} ({low:.3f} to {high:.3f})", flush=True)


class Peer:
    """A certificate's log Ẑ from BlackJAX, with ``size`` particles and ``steps`` moves a stage."""

    def __init__(self, data, eta, size, steps, shrink):
        X, y = jnp.asarray(data["X"]), jnp.asarray(data["y"] == 1)
        self.size, self.dim = size, X.shape[1]
        walk = blackjax.additive_step_random_walk

        def smc(algorithm, root, **options):
            proposal = blackjax.mcmc.random_walk.normal(root)
            return algorithm(
                lambda beta: -(beta @ beta) / 2,
                lambda beta: -eta * ((X @ beta > 0) != y).sum(dtype=jnp.float32),
                partial(walk.build_kernel(), random_step=proposal),
                walk.init,
                {},
                resampling.systematic,
                **options,
            )

        def adapt(key, state):
            covariance = jnp.cov(state.particles.T, aweights=state.weights)
            root = jnp.linalg.cholesky(covariance) * shrink * 2.38 / self.dim**0.5
            options = {"target_ess": 0.5, "num_mcmc_steps": steps // 2}
            return smc(blackjax.adaptive_tempered_smc, root, **options).step(key, state)[0], root

        def follow(key, state, level, root):
            state, info = smc(blackjax.tempered_smc, root, num_mcmc_steps=steps).step(
                key, state, level
            )
            return state, info.log_likelihood_increment

        self.adapt, self.follow = jax.jit(adapt), jax.jit(follow)

    def start(self, key, size):
        state = blackjax.smc.tempered.init(jax.random.normal(key, (size, self.dim)))
        return state._replace(tempering_param=np.float32(0))

    def pilot(self, key):
        state, plan = self.start(key, PILOT), []
        while state.tempering_param < 1:
            state, root = self.adapt(jax.random.fold_in(key, 1000 + len(plan)), state)
            plan.append((state.tempering_param, root))
        return plan

    def frozen(self, plan, key):
        first, *keys = jax.random.split(key, len(plan) + 1)
        state, log_z = self.start(first, self.size // CORES), 0.0
        for key, stage in zip(keys, plan, strict=True):
            state, increment = self.follow(key, state, *stage)
            log_z += float(increment)
        return log_z

    def __call__(self, seed):
        """log Ẑ, and the seconds that the frozen runs took."""
        first, *keys = jax.random.split(jax.random.key(seed), CORES + 1)
        plan, start = self.pilot(first), time.perf_counter()
        with ThreadPoolExecutor(CORES) as pool:
            runs = list(pool.map(partial(self.frozen, plan), keys))
        return np.logaddexp.reduce(runs) - np.log(CORES), time.perf_counter() - start


def timed(run, *arguments, **options):
    start = time.perf_counter()
    value = run(*arguments, **options)
    return time.perf_counter() - start, value


def speed(data):
    eta = certify(data, 0).eta
    large = [certify(data, s, etas=eta, particles=8192).log_normalizer for s in range(100, 104)]
    truth = np.logaddexp.reduce(large) - np.log(len(large))

    def error(estimates):
        return np.sqrt(np.mean((np.array(estimates) - truth) ** 2))

    ours = [certify(data, seed) for seed in range(2 * REPEATS)]
    accuracy = error([c.log_normalizer for c in ours if c.eta == eta])
    print(f"log Z = {truth:.2f} at eta {eta:.3g}; vovkjax's error is {accuracy:.2f}", flush=True)

    @cache
    def trial(size, steps, shrink):
        peer = Peer(data, eta, size, steps, shrink)
        found = error([peer(seed)[0] for seed in range(REPEATS)])
        print(f"  BlackJAX, {size} × {steps} steps of scale {shrink}: {found:.2f}", flush=True)
        return found

    shrink = min((1, 0.6), key=partial(trial, *SETTINGS[1]))
    # The first setting to pass may do so by luck, which favours the peer.
    setting = next((s for s in SETTINGS if trial(*s, shrink) <= accuracy), SETTINGS[-1])
    peer, times = Peer(data, eta, *setting, shrink), []
    for seed in range(8):
        other, (_, frozen) = timed(peer, seed)
        own = timed(certify, data, seed, etas=eta)[0], timed(certify, data, seed)[0]
        times.append((*own, other, frozen))
    told, searching, other, frozen = np.median(times[1:], axis=0)
    print(
        f"seconds: vovkjax {told:.2f} told eta and {searching:.2f} choosing it, BlackJAX "
        f"{other:.2f} of which {frozen:.2f} frozen; {other / told:.1f}× and "
        f"{other / searching:.1f}× (target {TARGET}×)"
    )


def main():
    bounds("breast cancer", breast_cancer())
    if published.DATA.is_dir():
        bounds("German credit", published.german_credit())
    speed(breast_cancer())


if __name__ == "__main__":
    main()
