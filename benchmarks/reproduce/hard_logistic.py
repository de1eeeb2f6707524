"""A logistic problem on which every single fit is slow, and the online mixture is not.

``python -m benchmarks.reproduce.hard_logistic``

There are three distinct rows, so a posterior is a function of three counts. It is integrated over
the disc by quadrature: first along θ₂, on which only the two rare rows depend, for each pair of
their counts; then along θ₁, for every round of every repeat. All risks are exact.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax.scipy.special import logsumexp
from scipy.special import expit, log_expit

import vovkjax as vj
from benchmarks.reproduce.fitting import SIGMAS, logistic, logistic_fits, require_close
from benchmarks.reproduce.reporting import (
    curves,
    gap,
    markdown,
    panels,
    publish,
    summarise,
    with_error,
)

REPEATS = {250: 4000, 1000: 4000, 4000: 4000, 16_000: 2000}
NODES = 256
REFERENCE_REPEATS = 4000
REFERENCE = {  # for each n
    "Risk minimiser": ".049 .022 .010 .0049",
    "Final mixture": ".016 .005 .002 .0008",
    "Online mixture": ".000 -.006 -.005 -.0027",
    "Least for any single fit": ".039 .018 .0084 .0038",
}


@jax.jit
def along_chords(pairs, log_rare, log_nodes):
    """For each pair of counts of the rare rows, as functions of θ₁: the log of the likelihood's
    integral along θ₂, and the probability of each rare row's outcome."""
    rare = jnp.exp(log_rare)

    def one(pair):
        terms = log_nodes + pair[0] * log_rare[0] + pair[1] * log_rare[1]
        chances = (jax.nn.softmax(terms, axis=1) * rare).sum(axis=2)
        return jnp.vstack([logsumexp(terms, axis=1), chances])

    return jax.lax.map(one, pairs)


@jax.jit
def across_chords(chords, log_common, index, commons):
    """The mixture's probability of each row's outcome, given a pair and a count of common rows."""

    def one(state):
        chord = chords[state[0]]
        terms = chord[0] + state[1] * log_common
        weights = jnp.exp(terms - terms.max())
        sums = [weights @ chance for chance in (chord[1], chord[2], jnp.exp(log_common))]
        return jnp.stack(sums) / weights.sum()

    return jax.lax.map(one, (index, commons), batch_size=256)


def forecasts(population, kinds):
    """From repeats × n indices into the population's rows, yield each repeat's (n + 1) × 3
    probabilities of those rows' outcomes, before each round and after the last."""
    angles = np.pi * ((np.arange(NODES) + 0.5) / NODES - 0.5)
    first, half = population.B * np.sin(angles), population.B * np.cos(angles)
    nodes, weights = np.polynomial.legendre.leggauss(NODES)
    grid = np.stack(np.broadcast_arrays(first[:, None], np.outer(half, nodes)))
    log_rare = log_expit(-np.tensordot(population.X[:2], grid, 1))
    log_common = log_expit(population.X[2, 0] * first)

    counts = np.stack([np.cumsum(kinds == k, axis=1, dtype=np.int32) for k in range(3)])
    counts = np.pad(counts, [(0, 0), (0, 0), (1, 0)])
    visited = np.zeros(counts[:2].max(axis=(1, 2)) + 1, bool)
    visited[counts[0], counts[1]] = True
    index = (np.cumsum(visited) - 1).reshape(visited.shape)
    chords = along_chords(np.argwhere(visited), log_rare, np.log(np.outer(half**2, weights)))
    for up, down, commons in counts.swapaxes(0, 1):
        yield np.asarray(across_chords(chords, log_common, index[up, down], commons), float)


def kinds_of(data):
    return np.select([data.X[:, 1] > 0, data.X[:, 1] < 0], [0, 1], 2).astype(np.int8)


def minimisers(population, counts):
    distinct, back = np.unique(counts, axis=0, return_inverse=True)
    return logistic_fits(population.X, population.y, distinct, population.B)[back]


def least_for_single_fits(n, population):
    """The Bayes risk when the sign of ε is a coin flip. No rule that returns one θ has less under
    both signs. The data speak only through the difference of the rare rows' counts."""
    up, down, common = population.prob
    size = 2 * n + 1
    chances = np.fft.irfft(np.fft.rfft([down, common, up], size) ** n, size)
    differences = np.flatnonzero(chances > 1e-12) - n
    belief = expit(differences * np.log(up / down))[:, None]
    expected = belief * population.prob + (1 - belief) * population.prob[[1, 0, 2]]
    return chances[differences + n] @ population.excess_risk(minimisers(population, expected))


def cell(n, repeats, rng):
    """The two signs of ε are mirror images, so one is enough."""
    population = vj.datasets.hard_logistic(n, sign=1, seed=rng).population
    kinds = np.stack([kinds_of(population.sample(n, seed=rng)) for _ in range(repeats)])
    counts = np.stack([(kinds == k).sum(axis=1) for k in range(3)], axis=1)

    def risks(p):
        chances = np.where(population.y, p, 1 - p)
        rounds = population.forecast_excess_risk(chances)
        averaged = population.forecast_excess_risk(chances[:-1].mean(axis=0))
        return rounds[-1], rounds[:-1].mean(), averaged

    mixtures = np.array([risks(p) for p in forecasts(population, kinds)]).T
    single = population.excess_risk(minimisers(population, counts))
    *methods, bound = REFERENCE
    outcomes = dict(zip([*methods, "Averaged forecast"], [single, *mixtures], strict=True))
    least = least_for_single_fits(n, population)
    exact = {"n": n, "method": bound, "mean": least, "se": 0, "repeats": 0}
    return [*summarise(outcomes, n=n), exact]


def check(n, rng):
    """Compare with the library's public calls, on one data set. The log forecasts of the outcomes
    must add up to the log normaliser, which tests every round."""
    data = vj.datasets.hard_logistic(n, sign=1, seed=rng)
    population, kinds, model = data.population, kinds_of(data), logistic(data.population.B)
    batched = minimisers(population, np.bincount(kinds, minlength=3)[None])[0]
    require_close("erm", batched, vj.erm(model, data).params["theta"], 1e-3)
    (p,), post = forecasts(population, kinds[None]), vj.fit(model, data, ess=4000, seed=rng)
    total = np.log(p[np.arange(n), kinds]).sum()
    require_close("fit's normaliser", total, post.log_normalizer, SIGMAS * post.log_normalizer_se)
    error = expit(post.draws["theta"] @ population.X[2]).std() / np.sqrt(4000)
    public = post.predict({"X": population.X}).prob[2, 1]
    require_close("fit's mixture", p[-1, 2], public, SIGMAS * error)


def run(repeats=REPEATS, checks=3, seed=0):
    rng = np.random.default_rng(seed)
    results = pd.DataFrame([record for n in repeats for record in cell(n, repeats[n], rng)])
    for _ in range(checks):
        check(sorted(repeats)[len(repeats) > 1], rng)
    return results


def references(results):
    """Each record that has a reference figure, with that figure."""
    for record in results[results["method"].isin(REFERENCE)].to_dict("records"):
        yield record, REFERENCE[record["method"]].split()[list(REPEATS).index(record["n"])]


def table(results):
    rows = []
    for method, part in results.groupby("method", sort=False):
        compared = list(references(part))
        gaps = [gap(*pair, REFERENCE_REPEATS) for pair in compared if pair[0]["se"]]
        rows.append(
            {"Method": method}
            | {f"n = {record['n']}": with_error(record, 4) for record in part.to_dict("records")}
            | {"Reference": " / ".join(figure for _, figure in compared).replace("-", "−")}
            | {"Gap": f"{max(gaps):.1f}" if gaps else ""}
        )
    single = results[results["method"] == "Risk minimiser"]
    power = np.polyfit(np.log(single["n"]), np.log(single["mean"]), 1)[0]
    return f"{markdown(rows)}\n\nThe risk minimiser's excess falls as n^(−{-power:.2f})."


def figure(results):
    drawing, (plain, scaled) = panels(2)
    root = np.sqrt(results["n"])
    curves(plain, results, REFERENCE)
    curves(scaled, results.assign(mean=results["mean"] * root, se=results["se"] * root), REFERENCE)
    for axes, label in ((plain, "Excess risk"), (scaled, "√n × excess risk")):
        axes.axhline(0, color="0.8", linewidth=0.8, zorder=0)
        axes.set_ylabel(label)
    plain.legend(frameon=False, fontsize=8)
    return drawing


def main():
    results = run()
    publish("hard_logistic", results, table(results), figure(results))


if __name__ == "__main__":
    main()
