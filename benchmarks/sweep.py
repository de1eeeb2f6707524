"""Each family and loss, and the calls on a fit, beside what a user would write instead.

    python -m benchmarks.sweep [fits] [calls] [a family ...]

Every ratio is the alternative's time over vovkjax's. "first" includes tracing and compiling.
"""

import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import statsmodels.formula.api as smf
from numpyro.diagnostics import summary
from sklearn.linear_model import LogisticRegression

import vovkjax as vj
from benchmarks import samplers
from benchmarks.problems import Problem, simulated
from benchmarks.published import logistic
from benchmarks.run import disagreement, measure

SIZES = ((500, 5), (20_000, 12))
LOSSES = {
    "normal": ["log", "crps", "hellinger", vj.scores.density_power(0.5)],
    "logistic": ["log", "brier", "spherical", "squared_probability"],
    "categorical": ["log", "brier"],
    "poisson": ["log"],
    "geometric": ["log"],
    "negative_binomial": ["log"],
    "point": ["squared_error", "absolute", vj.scores.pinball(0.8)],
}


def frame_for(family, n, d):
    rng, X = np.random.default_rng(1), simulated(n, d, 0.5)["X"]
    t = X @ rng.normal(0, 0.6 / np.sqrt(d), d)
    outcomes = {
        "logistic": lambda: (rng.logistic(size=n) < t).astype(int),
        "categorical": lambda: (rng.gumbel(size=(n, 3)) + np.outer(t, [0, 1, -1])).argmax(axis=1),
        "poisson": lambda: rng.poisson(np.exp(t)),
        "geometric": lambda: rng.geometric(1 / (1 + np.exp(-t))) - 1,
        "negative_binomial": lambda: rng.poisson(np.exp(1 + t) * rng.gamma(2, 0.5, n)),
    }
    y = outcomes.get(family, lambda: t + rng.standard_t(5, n))()
    return pd.DataFrame(X[:, 1:]).add_prefix("x").assign(y=y)


def timed(call, *arguments):
    start = time.perf_counter()
    result = call(*arguments)
    return time.perf_counter() - start, result


def one_fit(family, loss, n, d):
    """NumPyro's dense NUTS, compiled ahead with a chain a core, on vovkjax's own loss. Each side
    is charged its time for an ESS of 1000, and the first call its compilation too."""
    frame, model = frame_for(family, n, d), vj.glm("y ~ .", family, prior=dist.Normal(0, 1))

    def ours(seed):
        return vj.fit(model, frame, loss=loss, eta=1, seed=seed, progress=False).draws

    first = timed(ours, 0)[0]
    problem = Problem(vj.tempered(model, loss, 1.0), dict(frame.items()), 1)
    compiling, peer = timed(lambda: samplers.numpyro_nuts(problem)(200, 700))
    repeats = range(1, 4 if n < 1000 else 2)
    own, theirs = (
        sorted(measure(run, k) for k in repeats)[len(repeats) // 2] for run in (ours, peer)
    )
    own_seconds, peer_seconds = own.ess / own.rate, max(theirs.ess, 1000) / theirs.rate
    gap = disagreement(own, theirs)
    assert gap < 5, f"The posteriors differ by {gap:.1f} standard errors."
    return f"{(compiling + peer_seconds) / first:.1f}× | {peer_seconds / own_seconds:.1f}×"


def fits(families):
    print("| Family | Loss |", " | ".join(f"{n} × {d}, first | later" for n, d in SIZES), "|")
    for family in families:
        for loss in LOSSES[family]:
            cells = " | ".join(one_fit(family, loss, *size) for size in SIZES)
            print(f"| {family} | {getattr(loss, 'name', loss)} | {cells} |", flush=True)


def pairs(n, d, folder):
    """Call -> vovkjax's, the alternative's name, and the alternative."""
    data, frame = simulated(n, d), frame_for("logistic", n, d)
    formula = "y ~ " + " + ".join(frame.columns[:-1])
    model, X, y = vj.glm(formula, "logistic"), data["X"], data["y"]
    post, path = vj.fit(logistic, data, seed=0, progress=False), Path(folder) / "fit.nc"
    learn = partial(LogisticRegression, fit_intercept=False, solver="newton-cholesky", tol=1e-8)

    def by_hand():
        fitted = learn(C=1.0).fit(X, y)
        p = fitted.predict_proba(X)[:, 1]
        return np.linalg.inv(X.T * (p * (1 - p)) @ X + np.eye(d))

    def sandwich():
        return smf.logit(formula, frame).fit(disp=False, cov_type="HC0").cov_params()

    return {
        "summary": (post.summary, "NumPyro", lambda: summary(post.draws)),
        "laplace.fit": (lambda: vj.laplace.fit(logistic, data), "scikit-learn", by_hand),
        "laplace.limit": (lambda: vj.laplace.limit(model, frame).sandwich, "statsmodels", sandwich),
        "calibrate": (lambda: vj.calibrate(model, frame, seed=0), "statsmodels", sandwich),
        "erm": (lambda: vj.erm(logistic, data), "scikit-learn", lambda: learn(C=np.inf).fit(X, y)),
        "generalized_map": (
            lambda: vj.generalized_map(logistic, data, eta=1),
            "scikit-learn",
            lambda: learn(C=1.0).fit(X, y),
        ),
        "save": (lambda: post.save(path), "ArviZ", lambda: post.to_arviz().to_netcdf(path)),
    }


def calls():
    print("| Call | Rows | Against | First | Later | Theirs | Later ratio |")
    for n, d in ((500, 5), (200_000, 30)):
        with tempfile.TemporaryDirectory() as folder:
            for name, (ours, who, theirs) in pairs(n, d, folder).items():
                first = timed(ours)[0]
                own, peer = np.median([[timed(run)[0] for run in (ours, theirs)] for _ in "123"], 0)
                cells = " | ".join(f"{1e3 * seconds:,.1f} ms" for seconds in (first, own, peer))
                print(f"| {name} | {n} × {d} | {who} | {cells} | {peer / own:.2f}× |", flush=True)


def main(names):
    warnings.simplefilter("ignore")
    if "calls" in names:
        calls()
    if families := [family for family in LOSSES if {family, "fits"} & set(names)]:
        fits(families)


if __name__ == "__main__":
    main(sys.argv[1:] or ["calls", "fits"])
