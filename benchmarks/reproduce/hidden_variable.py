"""A unit-variance regression on data with a hidden covariate.

``python -m benchmarks.reproduce.hidden_variable``

The summed loss is ½θᵀHθ − bᵀθ up to a constant, with H = XᵀX and b = Xᵀy. So every fit and the
posterior follow from an eigendecomposition, and one program handles all the repeats.
"""

from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from jax.scipy.special import logsumexp

import vovkjax as vj
from benchmarks.reproduce.fitting import SIGMAS, in_ball, radii, require_close
from benchmarks.reproduce.reporting import (
    curves,
    gap,
    markdown,
    panels,
    publish,
    summarise,
    with_error,
)

SIZES, TAUS = (20, 50, 100, 300, 1000), (0.0, 2.5, 5.0)
REPEATS, SUBSETS, TEST_ROWS = 400, 20, 256
PROPOSALS, DRAWS = 16_384, 4096
COMPARED = ("Maximum likelihood", "AHA", "Posterior mixture")
NEAR_TIE = (20, 5.0, 0.2)  # n, tau, and a radius almost as good for maximum likelihood as the best
REFERENCE_REPEATS = 100
REFERENCE = {  # for each tau, the COMPARED methods
    20: (".21 .19 .17", ".39 .30 .16", ".48 .39 .25"),
    50: (".09 .08 .08", ".31 .17 .05", ".44 .25 .09"),
    100: (".05 .05 .05", ".23 .11 .02", ".37 .21 .10"),
    300: (".015 .015 .016", ".10 .05 .01", ".24 .16 .09"),
    1000: (".005 .005 .005", ".031 .017 .003", ".11 .04 .00"),
}


def spectrum(X, y):
    """H's eigenvalues and eigenvectors, and b along those."""
    h, axes = jnp.linalg.eigh(X.T @ X)
    return h, axes, (y @ X) @ axes


def multiplier(square, radius):
    """The least λ ≥ 0 at which the falling function ``square`` is at most radius², by bisection."""

    def halve(_, ends):
        middle = ends.mean()
        return ends.at[(square(jnp.exp(middle)) <= radius**2).astype(int)].set(middle)

    return jnp.exp(jax.lax.fori_loop(0, 50, halve, jnp.array([-40.0, 20.0]))[1])


def least_squares(X, y, radius):
    """The minimiser in the ball is a ridge fit, with the constraint's multiplier as its penalty."""
    h, axes, b = spectrum(X, y)
    return axes @ (b / (h + multiplier(lambda v: jnp.sum((b / (h + v)) ** 2), radius)))


def aha(X, y, radius, subsets):
    """The subsets' fits and log weights."""
    fits = jax.vmap(lambda rows: least_squares(X * rows[:, None], y, radius))(subsets)
    return fits, jax.nn.log_softmax(-jnp.sum((y - fits @ X.T) ** 2, axis=1) / 2)


def posterior(X, y, radius, key):
    """Draws from the Gaussian cut off at the sphere, and the effective number of them.

    Proposals come from the ridge posterior whose mean square norm is radius². Their weights,
    exp(λ‖θ‖²/2) inside the ball, are bounded, so the resampled draws have no missing tail.
    """
    h, axes, b = spectrum(X, y)
    penalty = multiplier(lambda v: jnp.sum((b / (h + v)) ** 2 + 1 / (h + v)), radius)
    noise = jax.random.normal(key, (PROPOSALS, len(h)), jnp.float32)
    theta = b / (h + penalty) + noise / jnp.sqrt(h + penalty)
    square = jnp.sum(theta**2, axis=1)
    weights = jax.nn.softmax(jnp.where(square <= radius**2, penalty * square / 2, -jnp.inf))
    chosen = jnp.searchsorted(jnp.cumsum(weights), (jnp.arange(DRAWS) + 0.5) / DRAWS)
    return theta[chosen] @ axes.T, jnp.minimum(1 / jnp.sum(weights**2), DRAWS)


def log_gain(thetas, log_weights, X, y):
    """The mixture's mean parameter, and each row's log density less that under this mean."""
    centre = jnp.exp(log_weights) @ thetas
    shifts = X.astype(jnp.float32) @ (thetas - centre).T.astype(jnp.float32)
    residuals = (y - X @ centre)[:, None].astype(jnp.float32)
    terms = log_weights.astype(jnp.float32) + shifts * (residuals - shifts / 2)
    return centre, logsumexp(terms, axis=1)


def one_repeat(radius, variance, X, y, truth, X_test, y_test, subsets, key):
    """Excess risks. A mixture's is the exact one of its mean parameter, less a gain that the test
    rows estimate."""

    def excess(theta):
        return jnp.sum((theta - truth) ** 2) / 2

    def mixed(thetas, log_weights=None):
        equal = jnp.full(len(thetas), -jnp.log(len(thetas)))
        log_weights = equal if log_weights is None else log_weights
        centre, gains = log_gain(thetas, log_weights, X_test, y_test)
        return excess(centre) - gains.mean()

    best, (fits, log_weights) = least_squares(X, y, radius), aha(X, y, radius, subsets)
    fitted = jnp.mean((y - X @ best) ** 2)
    free = (jnp.log(fitted) + (variance + 2 * excess(best)) / fitted - variance) / 2
    draws, ess = posterior(X, y, radius, key)
    return (excess(best), mixed(fits, log_weights), mixed(draws), mixed(fits), free), ess


@jax.jit
def all_repeats(radius, variance, *repeats):
    return jax.lax.map(lambda one: one_repeat(radius, variance, *one), repeats)


@jax.jit
def all_radii(candidates, X, y):
    return jax.vmap(jax.vmap(least_squares, (None, None, 0)), (0, 0, None))(X, y, candidates)


def cell(n, tau, repeats, rng, radius=None):
    """The records of one setting, by default at the radius that is best for maximum likelihood."""
    train = [vj.datasets.hidden_variable(n, tau=tau, seed=rng) for _ in range(repeats)]
    test = [data.population.sample(TEST_ROWS, seed=rng) for data in train]
    X, y, X_test, y_test = (np.stack([d[k] for d in ds]) for ds in (train, test) for k in "Xy")
    truth = np.stack([data.population.theta for data in train])
    subsets = rng.permuted(np.tile(np.arange(n) < 2 * n // 3, (repeats, SUBSETS, 1)), axis=2)
    with jax.enable_x64(True):
        errors = np.asarray(all_radii(radii(n), X, y)) - truth[:, None]
        radius = radius or radii(n)[np.square(errors).sum(axis=(0, 2)).argmin()]
        keys = jax.random.split(jax.random.key(rng.integers(2**31)), repeats)
        found = all_repeats(radius, 1 + tau**2, X, y, truth, X_test, y_test, subsets, keys)
        risks, ess = jax.tree.map(np.asarray, found)
    if not ess.min() > 100:
        raise RuntimeError(f"A posterior at n = {n}, tau = {tau} has an ESS of {ess.min():.0f}.")
    methods = (*COMPARED, "AHA, equal weights", "Free variance")
    return summarise(dict(zip(methods, risks, strict=True)), n=n, tau=tau, radius=radius)


def check(n, tau, radius, rng):
    """Compare each batched method with the library's public call, on one data set."""
    data = vj.datasets.hidden_variable(n, tau=tau, seed=rng)
    test, model = data.population.sample(8, seed=rng), in_ball(dist.Normal, radius)
    mixture, post = vj.aha(model, data, seed=rng), vj.fit(model, data, ess=4000, seed=rng)
    with jax.enable_x64(True):
        best = np.asarray(jax.jit(least_squares)(data.X, data.y, radius))
        fits, log_weights = jax.jit(aha)(data.X, data.y, radius, mixture.rows)
        centre, gains = map(np.asarray, jax.jit(log_gain)(fits, log_weights, test.X, test.y))
        key = jax.random.key(rng.integers(2**31))
        draws, ess = map(np.asarray, jax.jit(posterior)(data.X, data.y, radius, key))
    require_close("erm", best, vj.erm(model, data).params["theta"], 1e-6)
    require_close("aha", np.asarray(fits), mixture.params["theta"], 1e-4)
    log_density = gains - ((test.y - test.X @ centre) ** 2 + np.log(2 * np.pi)) / 2
    require_close("aha's mixture", log_density, mixture.predict(test).log_prob(test.y), 2e-3)

    chains = post.draws["theta"].reshape(-1, draws.shape[1])
    ours, theirs = (np.hstack([x, (x - draws.mean(axis=0)) ** 2]) for x in (draws, chains))
    error = theirs.std(axis=0) * np.sqrt(1 / ess + 1 / DRAWS + 1 / 4000)
    require_close("fit", ours.mean(axis=0), theirs.mean(axis=0), SIGMAS * error)

    scaled = in_ball(lambda t: dist.Normal(t, numpyro.sample("sd", dist.LogNormal())), radius)
    free = vj.erm(scaled, data, seed=rng).params
    sd = np.sqrt(np.mean((data.y - data.X @ best) ** 2))
    require_close("free variance", np.append(best, sd), np.append(free["theta"], free["sd"]), 1e-5)


def run(sizes=SIZES, taus=TAUS, repeats=REPEATS, seed=0):
    rng = np.random.default_rng(seed)
    results = pd.DataFrame(
        [record for n, tau in product(sizes, taus) for record in cell(n, tau, repeats, rng)]
    )
    for n, tau, radius in results[["n", "tau", "radius"]].drop_duplicates().itertuples(False):
        if n == sizes[len(sizes) // 2]:
            check(n, tau, radius, rng)
    return results


def references(results):
    """Each compared record, with its reference figure."""
    for record in results[results["method"].isin(COMPARED)].to_dict("records"):
        figures = REFERENCE[record["n"]][TAUS.index(record["tau"])].split()
        yield record, figures[COMPARED.index(record["method"])]


def table(results):
    rows = []
    for (tau, n, radius), part in results.groupby(["tau", "n", "radius"]):
        compared = list(references(part))
        rows.append(
            {"τ": f"{tau:g}", "n": n, "Radius": f"{radius:.2f}"}
            | {r["method"]: with_error(r, 3 + (r["se"] < 1e-3)) for r in part.to_dict("records")}
            | {"Reference": " / ".join(figure for _, figure in compared)}
            | {"Gap": f"{max(gap(*pair, REFERENCE_REPEATS) for pair in compared):.1f}"}
        )
    return markdown(rows)


def figure(results):
    drawing, axes = panels(results["tau"].nunique(), sharey=True)
    for one, (tau, part) in zip(axes, results.groupby("tau"), strict=True):
        one.axhline(0, color="0.8", linewidth=0.8)
        curves(one, part, COMPARED)
        one.set_title(f"τ = {tau:g}")
    axes[0].set_ylabel("Excess risk")
    axes[0].legend(frameon=False)
    return drawing


def main():
    results = run()
    n, tau, radius = NEAR_TIE
    tie = pd.DataFrame(cell(n, tau, REPEATS, np.random.default_rng(1), radius))
    text = f"{table(results)}\n\nAt a fixed radius:\n\n{table(tie)}"
    publish("hidden_variable", pd.concat([results, tie]), text, figure(results))


if __name__ == "__main__":
    main()
