"""Files of format 1, which every later version must open. The truth is in closed form."""

import arviz as az
import numpy as np
import pytest
from saved import problems
from saved.problems import ADVICE, FOLDER, FRAME, OUTCOMES, PLAYED, ROWS, STREAM, TEXT
from scipy import special, stats
from streams import conjugate, log_z_error, part
from truth import SIGMAS, assert_moments, least_ess

import vovkjax as vj


def test_a_formula_with_its_default_prior():
    post = vj.load(FOLDER / "glm_1.nc", problems.line())
    x, g, y = FRAME.x.to_numpy(), (FRAME.g == "é").to_numpy(float), FRAME.y.to_numpy()
    X = np.c_[np.ones(ROWS), (x - x.mean()) / x.std(ddof=1), g]
    # The default prior is independent in the intercept and slopes of standardised columns.
    B = np.diag(1 / np.r_[1, X[:, 1:].std(axis=0)])
    B[0, 1:] = -X[:, 1:].mean(axis=0) * np.diag(B)[1:]
    loc, prior = np.r_[y.mean(), 0, 0], (2.5 * y.std()) ** 2 * B @ B.T
    cov = np.linalg.inv(X.T @ X + np.linalg.inv(prior))
    mean = cov @ (X.T @ y + np.linalg.solve(prior, loc))
    assert_moments(post, "beta", mean, np.sqrt(np.diag(cov)))
    log_z = stats.multivariate_normal.logpdf(y, X @ loc, X @ prior @ X.T + np.eye(ROWS))
    assert post.log_normalizer == pytest.approx(log_z, abs=SIGMAS * post.log_normalizer_se)
    expected = X[:4] @ post.draws["beta"].mean(axis=(0, 1))
    np.testing.assert_allclose(post.predict(FRAME[:4]).mean, expected, rtol=1e-6)


def test_a_constrained_site():
    post, y = vj.load(FOLDER / "posterior_1.nc", problems.counts), problems.COUNTS["y"]
    a, b = 2 + y.sum(), 1 + ROWS
    assert_moments(post, "rate", a / b, np.sqrt(a) / b)
    log_z = special.gammaln(a) - a * np.log(b) - special.gammaln(y + 1).sum()
    assert post.log_normalizer == pytest.approx(log_z, abs=SIGMAS * post.log_normalizer_se)
    assert post.eta == 1 and least_ess(post) > 256


def test_plain_arviz():
    found = az.from_netcdf(FOLDER / "glm_1.nc")
    assert list(found.posterior["term"].values) == ["Intercept", "scale(x)", "g[T.é]"]
    np.testing.assert_allclose(found.observed_data["y"], FRAME.y, rtol=1e-9)
    assert found.sample_stats["lp"].dims == ("chain", "draw")
    assert az.summary(found)["mean"].astype(float).iloc[1] == pytest.approx(1.07, abs=0.4)


def test_aggregator():
    learner = vj.load(FOLDER / "aggregator_1.nc", problems.regression)
    error = log_z_error(moves=8, particles=256)
    assert len(learner.ledger) == PLAYED
    assert learner.log_normalizer == pytest.approx(conjugate(part(STREAM, 0, PLAYED))[2], abs=error)
    learner.update(part(STREAM, PLAYED))
    mean, cov, log_z = conjugate(STREAM)
    assert learner.log_normalizer == pytest.approx(log_z, abs=error)
    found = learner.predict({"X": np.eye(2)}).mean
    np.testing.assert_array_less(abs(found - mean), SIGMAS * np.sqrt(np.diag(cov) / (0.3 * 256)))


def test_experts_with_outcomes_pending():
    learner = vj.load(FOLDER / "experts_1.nc")
    ledger = learner.run(ADVICE[PLAYED:], OUTCOMES[PLAYED:])
    p = np.where(OUTCOMES[:, None], ADVICE, 1 - ADVICE)
    weights = special.softmax([np.log(p[: max(t - 2, 0)]).sum(axis=0) for t in range(ROWS)], axis=1)
    np.testing.assert_allclose(ledger.predictions, (weights * ADVICE).sum(axis=1), rtol=1e-9)
    assert learner.names == ("low", "high")


def test_markov():
    def log_probability(symbols):  # Krichevsky and Trofimov's, of five symbols
        counts = np.array([symbols.count(s) for s in "abcdr"])
        each = special.gammaln(counts + 0.5) - special.gammaln(0.5)
        return each.sum() + special.gammaln(2.5) - special.gammaln(len(symbols) + 2.5)

    after = [[b for a, b in zip(TEXT, TEXT[1:], strict=False) if a == s] for s in "abcdr"]
    orders = [log_probability(TEXT), sum(map(log_probability, after)) - np.log(5)]
    ledger = vj.load(FOLDER / "markov_1.nc").run(TEXT[PLAYED:])
    assert ledger.total == pytest.approx(-special.logsumexp(orders, b=[0.75, 0.25]), rel=1e-12)
