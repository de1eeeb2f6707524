"""The benchmark's models in PyMC, for nutpie. Each has the name of its NumPyro twin."""

import numpy as np
import pymc as pm


def logistic(X, y, scale=1.0):
    beta = pm.Normal("beta", 0, scale, shape=X.shape[1])
    pm.Bernoulli("y", logit_p=X @ beta, observed=y)


def brier_by_factor(X, y):
    beta = pm.Normal("beta", 0, 1, shape=X.shape[1])
    pm.Potential("loss", -3 * ((pm.math.sigmoid(X @ beta) - y) ** 2).sum())


def eight_schools(y, sigma):
    mu, tau = pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", 5)
    theta = pm.Deterministic("theta", mu + tau * pm.Normal("z", shape=len(y)))
    pm.Normal("y", theta, sigma, observed=y)


def ark(y, K):
    alpha, beta = pm.Normal("alpha", 0, 10), pm.Normal("beta", 0, 10, shape=K)
    lags = np.stack([y[K - k : len(y) - k] for k in range(1, K + 1)], axis=1)
    pm.Normal("y", alpha + lags @ beta, pm.HalfCauchy("sigma", 2.5), observed=y[K:])


def kilpisjarvi(x, y, pmualpha, psalpha, pmubeta, psbeta):
    alpha, beta = pm.Normal("alpha", pmualpha, psalpha), pm.Normal("beta", pmubeta, psbeta)
    pm.Normal("y", alpha + beta * x, pm.HalfFlat("sigma"), observed=y)
