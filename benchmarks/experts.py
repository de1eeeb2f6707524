"""Experts against River's EWARegressor for speed, and against opera's figures for accuracy.

Run ``python -m benchmarks.experts``. The accuracy part needs the data of ``benchmarks.published``.
"""

import time

import numpy as np
import pandas as pd

import vovkjax as vj
from benchmarks.published import DATA

SQUARED = {"loss": "squared_error", "bounds": (0, 1)}
LEARNERS = {
    "hedge, River's rule": SQUARED | {"rule": "hedge", "eta": 1.0},
    "aggregating": SQUARED | {"rule": "aggregating"},
    "aggregating, share": SQUARED | {"rule": "aggregating", "share": 0.01},
    "adahedge": SQUARED | {"rule": "adahedge"},
    "mlpol": {"loss": "squared_error"},
    "log loss": {"loss": "log"},
    "Brier loss": {"loss": "brier"},
}


def weekly():
    advice = pd.read_csv(DATA / "experts" / "weekly_load_experts.csv")
    return advice, pd.read_csv(DATA / "experts" / "weekly_load_targets.csv")["x"]


def regional():
    table = pd.read_csv(DATA / "experts" / "regional_load.csv")
    return table.loc[:, "nat0.05":], table["Load"]


def rmse(predictions, y):
    return np.sqrt(np.mean((predictions - y) ** 2))


def mape(predictions, y):
    return 100 * np.mean(np.abs(predictions - y) / y)


def stream(rounds, experts=10):
    rng = np.random.default_rng(0)
    chance = rng.uniform(0.1, 0.9, rounds)
    noise = rng.normal(0, np.linspace(0.05, 0.3, experts), (rounds, experts))
    return (chance[:, None] + noise).clip(0.01, 0.99), 1.0 * (rng.random(rounds) < chance)


def seconds(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def river_seconds(advice, y):
    """River predicts and learns in one call, from experts that cost it one look-up each."""
    from river import base, ensemble

    class Column(base.Regressor):
        def __init__(self, index):
            self.index = index

        def predict_one(self, x):
            return x[self.index]

        def learn_one(self, x, y):
            pass

    model = ensemble.EWARegressor([Column(k) for k in range(advice.shape[1])], learning_rate=0.5)

    def loop(rows, outcomes):
        for row, outcome in zip(rows, outcomes, strict=True):
            model.learn_predict_one(row, outcome)

    blocks = (slice(start, start + 10_000) for start in range(0, len(y), 10_000))
    return sum(seconds(loop, advice[rows].tolist(), y[rows].tolist()) for rows in blocks)


def speed(rounds=10**6):
    advice, y = stream(rounds)
    peer = river_seconds(advice, y)
    print(f"{rounds} rounds × {advice.shape[1]} experts. River's EWARegressor: {peer:.2f} s")
    print(f"{'':22}first run, s   later, s   × River   update, µs: median   mean")
    for name, options in LEARNERS.items():
        first, *later = (seconds(vj.Experts(**options).run, advice, y) for _ in range(4))
        learner, warm = vj.Experts(**options), np.median(later)
        times = 1e6 * np.array([seconds(learner.update, advice[t], y[t]) for t in range(2000)])
        print(
            f"{name:22}{first:12.2f}{warm:11.2f}{peer / warm:10.1f}"
            f"{np.median(times):21.0f}{times.mean():7.0f}"
        )


def candidates(advice, y):
    """Predictions by rules that were fixed before the data were seen, by name."""

    def run(advice=advice, loss="squared_error", **options):
        return vj.Experts(loss=loss, **options).run(advice, y).predictions

    found = {
        "mlpol (the default)": run(),
        "mlpol, absolute loss": run(loss="absolute"),
        "adahedge": run(rule="adahedge"),
    }
    for rule in ("mlpol", "adahedge"):
        for share in (0.001, 0.01, 0.1):
            found[f"{rule}, share={share}"] = run(rule=rule, share=share)
    shares = np.column_stack([v for name, v in found.items() if name.startswith("mlpol, share")])
    plain = found["mlpol (the default)"]
    return found | {
        "mlpol over mlpol at the four shares": run(np.column_stack([plain, shares])),
        "mlpol over all nine rules above": run(np.column_stack(list(found.values()))),
        "the plain mean": advice.mean(axis=1).to_numpy(),
    }


def accuracy():
    if not DATA.is_dir():
        print(f"Skipping opera's problems: the data are not at {DATA}.")
        return
    by_week, by_day = weekly(), regional()
    days = candidates(*by_day)
    print(f"{'':38}weekly RMSE   regional MAPE, %")
    print(f"{'opera, published':38}{1460:11}{1.38:19}")
    for name, predictions in candidates(*by_week).items():
        print(f"{name:38}{rmse(predictions, by_week[1]):11.1f}{mape(days[name], by_day[1]):19.3f}")


def main():
    accuracy()
    speed()


if __name__ == "__main__":
    main()
