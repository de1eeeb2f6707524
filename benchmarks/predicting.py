"""Every call of a Predictive, beside NumPy and SciPy code that gives the same answer.

    python -m benchmarks.predicting [family ...] [--calls mean crps ...] [--parts ...] [--full]

Each time includes ``post.predict``. A ratio above 1 means that vovkjax is faster. "first" is the
first time that the model meets the call, in the order printed, with any tracing and compiling.
Where a million rows would take long, either side is timed on some of them and scaled; ``--full``
runs vovkjax on all. Through arrays, only one row is timed for every call: the rest is shared.

The part "losses" times the Brier loss and the CRPS of counts as a fit meets them: with gradients,
compiled, for one chain and row.
"""

import argparse
import time

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

import vovkjax as vj
from benchmarks import predicting_counts as counts
from benchmarks.predicting_peers import CHUNK, PEERS, Classes
from vovkjax.models.families import FAMILIES
from vovkjax.target.programs import one_blas_thread

TRAINING, COLUMNS, MILLION, SAMPLES = 1000, [f"x{j}" for j in range(1, 20)], 10**6, 20
PARTS = ["losses", "frame", "arrays"]
LOSSES = {name: name for name in "log brier crps spherical hellinger squared_probability".split()}
LOSSES |= {name: name for name in ("squared_error", "absolute", "zero_one")}
LOSSES["density_power"] = vj.scores.density_power(0.5)
CALLS = {
    "mean": lambda f, y: f.mean,
    "variance": lambda f, y: f.variance,
    "prob": lambda f, y: f.prob,
    "log_prob": lambda f, y: f.log_prob(y),
    "cdf": lambda f, y: f.cdf(y),
    "quantile": lambda f, y: f.quantile(0.9),
    "interval": lambda f, y: f.interval(0.9),
    "credible_interval": lambda f, y: f.credible_interval(0.9),
    "sample": lambda f, y: f.sample(SAMPLES, 0),
} | {name: lambda f, y, loss=loss: f.score(y, loss) for name, loss in LOSSES.items()}


def problem(family, X):
    """Outcomes for the rows, and the model as a NumPyro function."""
    rng, stock, leading = np.random.default_rng(1), FAMILIES[family], (family == "categorical") * 3
    beta = 0.12 * rng.normal(size=(1, leading, X.shape[1]) if leading else (1, X.shape[1]))
    beta[..., 0] = stock.sign * (1.5 if stock.outcome == "count" else 0.3)
    truth = {"beta": beta, "sigma": np.ones(1), "concentration": np.full(1, 4.0)}
    y = PEERS["normal" if family == "point" else family](X, truth).sample(rng)[:, 0]

    def model(X, y=None):
        shape = beta.shape[1:]
        coefficients = numpyro.sample("beta", dist.Normal(0, 2).expand(shape).to_event())
        extra = [numpyro.sample(stock.extra, dist.Exponential(0.3))] if stock.extra else []
        numpyro.sample("y", stock.forecast(X @ coefficients.T, *extra), obs=y)

    return y.astype(float if stock.outcome == "real" else int), model


def by_hand(kind, call, draws, new, y):
    X = new["X"] if isinstance(new, dict) else np.c_[np.ones(len(new)), new[COLUMNS].to_numpy()]
    linear = call in ("mean", "variance", "squared_error") and kind.mean is PEERS["point"].mean
    rng, step = np.random.default_rng(0), 4096 if linear or call == "sample" else CHUNK
    if linear:
        step = 2**16
    if call == "sample":
        picks = rng.integers(len(draws["beta"]), size=SAMPLES)
        draws = {name: values[picks] for name, values in draws.items() if name != "covariance"}
    parts = []
    for rows in (slice(start, start + step) for start in range(0, len(X), step)):
        given = {"sample": [rng], "quantile": [0.9], "log_prob": [y[rows]], "cdf": [y[rows]]}
        method = getattr(kind(X[rows], draws), call)
        parts.append(method(*given.get(call, [y[rows]] if call in LOSSES else [])))
    return np.concatenate(parts)


def require_same(call, ours, theirs):
    if call == "sample":  # within each row, the two have the same mean
        gaps = (ours - theirs).mean(axis=1)
        assert len(gaps) < 30 or abs(gaps.mean()) < 0.25 * ours.std(), call
    else:
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6, err_msg=call)


def show(seconds):
    unit = sum(seconds < 1000.0**-k for k in range(3))
    return f"{float(f'{seconds * 1000**unit:.3g}'):g} {['s', 'ms', 'µs', 'ns'][unit]}"


def ratio(ours, theirs):
    return f"{float(f'{theirs / ours:.2g}'):g}×"


def timed(clock, run, rows, patience=0.0):
    """The least time over as many runs as the patience allows, and the result."""
    times = []
    while not times or sum(times) < patience:
        start = clock()
        result = run(rows)
        times.append(clock() - start)
    return min(times), result


def compare(options, call, ours, theirs, sizes):
    clock, cells, each = options.clock, [], {}
    for size in sizes:
        if size == MILLION:
            rows = {run: int(np.clip(0.12 / each[run], 1024, size)) for run in (ours, theirs)}
            rows |= {ours: size} if options.full or each[ours] < 5e-6 else {}
            rows |= {theirs: size} if each[theirs] < 5e-6 else {}
            ours(min(rows[ours], 2**17))  # A trace of a new length must not be scaled up.
        else:
            rows = {
                ours: size,
                theirs: min(size, 2 * CHUNK if each.get(theirs, 0) > 4e-4 else size),
            }
            cells.append(show(timed(clock, ours, size)[0]))
        found = {}
        for run in (ours, theirs):
            if size < MILLION or rows[run] > 1024 or run is ours:
                seconds, found[run] = timed(clock, run, rows[run], 0.01)
                if run is theirs:  # Between small products, idle BLAS threads may slow it.
                    with one_blas_thread():
                        seconds = min(seconds, timed(clock, run, rows[run], 0.01)[0])
                each[run] = seconds / rows[run]
        if len(found) == 2:
            shared = min(rows.values())
            require_same(call, found[ours][:shared], found[theirs][:shared])
        times = [each[run] * size for run in (ours, theirs)]
        cells += [*map(show, times), ratio(*times)]
    return cells


def applies(family, call):
    kind = PEERS[family]
    return hasattr(kind, call) and (call != "prob" or issubclass(kind, Classes))


def report(options, family, through, post, rows, y):
    draws = {k: v.reshape(-1, *v.shape[2:]).astype(float) for k, v in post.draws.items()}
    if family == "normal":
        draws["covariance"] = np.cov(draws["beta"].T, bias=True)
    clock, one = options.clock, rows(1)
    times = [timed(clock, lambda _: post.predict(one), 1, patience)[0] for patience in (0, 0.01)]
    print(f"\n{family} through {through}, {len(draws['beta'])} draws")
    heads = [f"{h}" for size in ("1 row", "1000") for h in (f"{size}: first", "later", "peer", "")]
    line("", [*heads, "10⁶", "peer", ""])
    line("predict", map(show, times))
    for number, call in enumerate(c for c in options.calls if applies(family, c)):

        def ours(n, call=call):
            return CALLS[call](post.predict(one if n == 1 else rows(n)), y[:n])

        def theirs(n, call=call):
            return by_hand(PEERS[family], call, draws, one if n == 1 else rows(n), y[:n])

        every = through == "a frame" or number == 0
        line(call, compare(options, call, ours, theirs, (1, 1000, MILLION) if every else (1,)))
    return draws


def line(name, cells, widths=(13, 9, 9, 7) * 2 + (11, 9, 7)):
    print(f"{name:20}" + "".join(c.rjust(w) for c, w in zip(cells, widths, strict=False)))


def numpyro_predictive(model, draws, X):
    """NumPyro's own way, which gives samples alone, and traces the model at each call."""
    predictive = numpyro.infer.Predictive(model, draws, parallel=True)

    def run(n):
        return np.asarray(predictive(jax.random.key(0), X=X[:n])["y"])

    times = [show(timed(time.perf_counter, run, 1)[0]) for _ in range(2)]
    line("NumPyro's Predictive", times)


def count_losses(options):
    print("\nlosses of counts, with gradients, per chain and row")
    line("", [h for mean in counts.MEANS for h in (f"mean {mean}", "peer", "")], [11, 9, 7] * 3)
    for family in (f for f in counts.COUNTS if f in options.families):
        for loss in (c for c in ("brier", "crps") if c in options.calls):
            cells = []
            for mean in counts.MEANS:
                runs = counts.contest(family, loss, mean)
                ours, theirs = (run(None) for run in runs)
                np.testing.assert_allclose(ours, theirs, atol=5e-3 * np.abs(ours).max())
                times = [timed(options.clock, run, None, 0.1)[0] for run in runs]
                cells += [show(t / counts.CHAINS / counts.ROWS) for t in times] + [ratio(*times)]
            line(f"{family[:12]}, {loss}", cells, [11, 9, 7] * 3)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=[*PEERS, "binomial"])
    parser.add_argument("--calls", nargs="+", default=list(CALLS), choices=list(CALLS))
    parser.add_argument("--parts", nargs="+", default=PARTS, choices=PARTS)
    parser.add_argument("--full", action="store_true", help="never scale vovkjax's time")
    parser.add_argument("--cpu", action="store_true", help="CPU time, for a busy machine")
    options = parser.parse_args()
    options.clock = time.process_time if options.cpu else time.perf_counter
    if "losses" in options.parts:
        count_losses(options)
    X = np.random.default_rng(0).normal(size=(MILLION, 1 + len(COLUMNS)))
    X[:, 0] = 1
    frame = pd.DataFrame(X[:, 1:], columns=COLUMNS)
    for family in (f for f in PEERS if f in options.families):
        y, model = problem(family, X)
        loss = "squared_error" if family == "point" else "log"
        settings = {"loss": loss, "eta": 1.0, "seed": 0, "progress": False}
        known = y[-TRAINING:]
        if "frame" in options.parts:
            formula = vj.glm("y ~ " + " + ".join(COLUMNS), family)
            post = vj.fit(formula, frame[-TRAINING:].assign(y=known), **settings)
            report(options, family, "a frame", post, lambda n: frame[:n], y)
        if "arrays" in options.parts:
            post = vj.fit(model, {"X": X[-TRAINING:], "y": known}, **settings)
            draws = report(options, family, "arrays", post, lambda n: {"X": X[:n]}, y)
            if family == "logistic":
                numpyro_predictive(model, draws, X)


if __name__ == "__main__":
    main()
