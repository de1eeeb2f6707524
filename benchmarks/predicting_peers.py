"""What a user would write in NumPy and SciPy, given the draws. Arrays are rows × draws."""

from functools import cached_property

import numpy as np
from scipy import special, stats

CHUNK = 64  # rows at a time, which keeps the arrays in the processor's cache


class Point:
    def __init__(self, X, draws):
        self.X, self.draws, self.beta = X, draws, draws["beta"]

    @cached_property
    def t(self):
        return self.X @ self.beta.T

    def means(self):
        return self.t

    def mean(self):
        return self.X @ self.beta.mean(0)

    def credible_interval(self):
        means = np.sort(self.means())
        return means[:, (np.array([0.05, 0.95]) * means.shape[1] - 1e-9).astype(int)]

    def squared_error(self, y):
        return (self.mean() - y) ** 2 / 2


class Forecast(Point):
    def mean(self):
        return self.means().mean(1)

    def variance(self):
        means = self.means()
        return self.variances(means).mean(1) + means.var(1)

    def log_prob(self, y):
        logs = self.logs(y[:, None])
        peak = logs.max(1)
        return peak + np.log(np.exp(logs - peak[:, None]).mean(1))

    def interval(self):
        return np.stack([self.quantile(0.05), self.quantile(0.95)], 1)

    def log(self, y):
        return -self.log_prob(y)

    def hellinger(self, y):
        return (1 - np.exp(self.log_prob(y) / 2)) ** 2

    def squared_probability(self, y):
        return (1 - np.exp(self.log_prob(y))) ** 2 / 2

    def spherical(self, y):
        return 1 - np.exp(self.log_prob(y)) / np.sqrt(self.power(2))

    def density_power(self, y):
        return self.power(1.5) / 1.5 - 2 * np.exp(self.log_prob(y) / 2)

    def absolute(self, y):
        return np.abs(y - self.quantile(0.5))


class Normal(Forecast):
    mean = Point.mean
    sigma = property(lambda self: self.draws["sigma"])

    def variance(self):
        return (self.X @ self.draws["covariance"] * self.X).sum(1) + np.mean(self.sigma**2)

    def logs(self, y):
        return -0.5 * ((y - self.t) / self.sigma) ** 2 - np.log(self.sigma * np.sqrt(2 * np.pi))

    def pdf(self, y):
        return np.exp(self.logs(y[:, None])).mean(1)

    def cdf(self, y):
        return special.ndtr((y[:, None] - self.t) / self.sigma).mean(1)

    def quantile(self, q):
        """Newton's method from the Normal with the same moments."""
        x = self.mean() + special.ndtri(q) * np.sqrt(self.variance())
        while True:
            step = (q - self.cdf(x)) / self.pdf(x)
            x += step
            if np.abs(step).max() < 1e-4:
                return x

    def power(self, power):
        """The trapezoid rule, on the fewest nodes that give six digits."""
        mean, sd = self.mean(), np.sqrt(self.variance())
        return 0.7 * sd * sum(self.pdf(mean + z * sd) ** power for z in 0.7 * np.arange(-7, 8))

    def brier(self, y):
        return self.power(2) / 2 - self.pdf(y)

    def crps(self, y):
        """E|Y − y| in closed form, less ∫F(1 − F) by the trapezoid rule."""
        z, mean, sd = (y[:, None] - self.t) / self.sigma, self.mean(), np.sqrt(self.variance())
        distance = z * special.erf(z / np.sqrt(2)) + np.sqrt(2 / np.pi) * np.exp(-z * z / 2)
        below = np.array([self.cdf(mean + k * sd) for k in 0.8 * np.arange(-7, 8)])
        return (distance * self.sigma).mean(1) - 0.8 * sd * (below * (1 - below)).sum(0)

    def sample(self, rng):
        return rng.normal(self.t, self.sigma)


class Discrete(Forecast):
    def prob(self):
        return self.table

    def cdf(self, y):
        return (self.table * (np.arange(self.table.shape[1]) <= y[:, None])).sum(1)

    def quantile(self, q):
        return (self.table.cumsum(1) < q).sum(1)

    def power(self, power):
        return (self.table**power).sum(1)

    def brier(self, y):
        return (self.power(2) + 1) / 2 - np.exp(self.log_prob(y))

    def crps(self, y):
        k = np.arange(self.table.shape[1])
        inside = ((self.table.cumsum(1) - (k >= y[:, None])) ** 2).sum(1)
        return inside + np.maximum(y - len(k), 0)

    def zero_one(self, y):
        return self.table.argmax(1) != y


class Classes(Discrete):
    def mean(self):
        return self.table @ np.arange(self.table.shape[1])

    def variance(self):
        return self.table @ np.arange(self.table.shape[1]) ** 2 - self.mean() ** 2

    def log_prob(self, y):
        return np.log(self.table[np.arange(len(y)), y])


class Logistic(Classes):
    def means(self):
        return 1 / (1 + np.exp(-self.t))

    @cached_property
    def table(self):
        p = self.means().mean(1)
        return np.stack([1 - p, p], 1)

    def sample(self, rng):
        return rng.random(self.t.shape) < self.means()


class Categorical(Classes):
    def each(self):
        odds = np.exp(self.X @ self.beta.transpose(1, 2, 0))
        return np.concatenate([np.ones_like(odds[:1]), odds]) / (1 + odds.sum(0))

    def means(self):
        return np.tensordot(np.arange(self.beta.shape[1] + 1), self.each(), 1)

    @cached_property
    def table(self):
        return self.each().mean(2).T

    def sample(self, rng):
        below = self.each().cumsum(0)
        return (below < rng.random(below.shape[1:])).sum(0)


class Counts(Discrete):
    def means(self):
        return np.exp(self.t)

    def listed(self, mass):
        """p(0), p(1), … until every row has this much mass."""
        columns, total = [], np.zeros(len(self.X))
        while total.min() < mass:
            columns.append(np.exp(self.logs(len(columns))).mean(1))
            total += columns[-1]
        return np.stack(columns, 1)

    @cached_property
    def table(self):
        return self.listed(1 - 1e-5)

    def quantile(self, q):
        return (self.listed(q).cumsum(1) < q).sum(1)

    def interval(self):
        return (self.listed(0.95).cumsum(1)[:, None] < np.array([[0.05], [0.95]])).sum(2)


class Poisson(Counts):
    rate = cached_property(Counts.means)

    def variances(self, means):
        return means

    def logs(self, y):
        return y * self.t - self.rate - special.gammaln(y + 1)

    def cdf(self, y):
        return special.pdtr(y[:, None], self.rate).mean(1)

    def sample(self, rng):
        return rng.poisson(self.rate)


class Geometric(Counts):
    log_failure = cached_property(lambda self: -np.log1p(np.exp(self.t)))

    def means(self):
        return np.exp(-self.t)

    def variances(self, means):
        return means * (1 + means)

    def logs(self, y):
        return self.t + (y + 1) * self.log_failure

    def cdf(self, y):
        return 1 - np.exp((y[:, None] + 1) * self.log_failure).mean(1)

    def sample(self, rng):
        return rng.geometric(1 / (1 + np.exp(-self.t))) - 1


class NegativeBinomial(Counts):
    r = property(lambda self: self.draws["concentration"])

    @cached_property
    def parts(self):
        log_total = np.log(self.r + self.means())
        return self.r * (np.log(self.r) - log_total) - special.gammaln(self.r), self.t - log_total

    def variances(self, means):
        return means * (1 + means / self.r)

    def logs(self, y):
        ways = special.gammaln(y + self.r) - special.gammaln(y + 1)
        return self.parts[0] + y * self.parts[1] + ways

    def cdf(self, y):
        return stats.nbinom.cdf(y[:, None], self.r, self.r / (self.r + self.means())).mean(1)

    def sample(self, rng):
        return rng.negative_binomial(self.r, self.r / (self.r + self.means()))


PEERS = {
    "normal": Normal,
    "logistic": Logistic,
    "categorical": Categorical,
    "poisson": Poisson,
    "geometric": Geometric,
    "negative_binomial": NegativeBinomial,
    "point": Point,
}
