"""PAC-Bayes certificates that hold for the particles returned, however well they mixed."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy.special import logsumexp, softmax

from vovkjax.engines.ladder import Pilot, Rung, replay
from vovkjax.engines.ladder_moves import UnitLoss
from vovkjax.engines.tempering import Stalled
from vovkjax.errors import ConvergenceError, DataError
from vovkjax.estimators import certify_conditions as conditions
from vovkjax.estimators.baseline import baseline_risk
from vovkjax.estimators.certificate import Certificate
from vovkjax.models.bound import require_unfitted
from vovkjax.models.model import Model, as_model
from vovkjax.options import fraction, generator, whole
from vovkjax.results.predictor import Predictor
from vovkjax.target.building import build
from vovkjax.target.checks import checked
from vovkjax.target.programs import one_blas_thread
from vovkjax.target.rounding import agrees
from vovkjax.theory.checks import positive, vector
from vovkjax.theory.risk import bernoulli_kl_inverse, catoni_bound, certificate_bound

_HIGHEST = 4.0  # Beyond it, 1 − e^(−η) can gain only 2%.
_SPACING = 1.6
_PATIENCE = 4.0  # how many times its best eta the pilot climbs to, in case the bound falls again
_CONTRACTIONS = (1.0, 0.5, 0.25)


class _Fit(NamedTuple):
    """Weighted particles for ``problem``, at one of ``etas``. All is for losses in [0, 1]."""

    problem: UnitLoss
    z: np.ndarray
    weights: np.ndarray
    log_z: float
    eta: float
    etas: Sequence[float]
    prior_rows: np.ndarray = np.zeros(0, int)


def certify(
    model: Model | Callable[..., Any],
    data: Any,
    *,
    loss: Any,
    etas: float | Sequence[float] | None = None,
    delta: float = 0.05,
    learn_prior: float | None = None,
    loss_range: tuple[float, float] | None = None,
    particles: int | None = None,
    seed: Any = None,
) -> Certificate:
    """Fit a generalized posterior, and bound its risk on new data with no test set.

    For n i.i.d. units, losses rescaled to [0, 1] and m values of η, the particles (wⱼ, θⱼ) of an
    SMC run with the estimate Ẑ satisfy, with probability 1 − δ over data and simulation,

        Σⱼ wⱼ 𝓡(θⱼ) ≤ (1 − (δẐ/m)^(1/n)) / (1 − e^(−η)).

    A pilot run chooses η, the schedule and the moves. The certified run follows them with fresh
    prior draws. The model, the options and the seed must be chosen without looking at the data or
    at an earlier certificate: to keep the best of k calls, give each ``delta / k``.

    Args:
        model: a NumPyro function, a ``Model`` or a ``glm`` with an explicit prior. With
            ``groups``, a unit is a group and its loss is the mean over its rows.
        data: a pandas or polars frame, or a mapping from name to array or scalar.
        loss: a bounded loss, such as ``"zero_one"``, ``"brier"`` or ``scores.clipped(...)``.
        etas: the learning rates to choose among, for the loss in its own units. The default is
            a geometric grid that depends on n and the range of the loss alone.
        delta: the probability that the bound fails.
        learn_prior: a share of the units, such as 0.5, to pick at random and learn a prior from.
            The others certify.
        loss_range: the least and greatest loss of any row, where the loss does not know them.
        particles: their number. The default is 1024, and fewer for large data.
        seed: an integer or a JAX key.

    Raises:
        ModelError: for a model or loss for which the theorem does not hold.
        DataError: for data that the model cannot use.
    """
    delta, rng = fraction("delta", delta), generator(seed)
    given = None if etas is None else _learning_rates(etas)
    share = None if learn_prior is None else fraction("learn_prior", learn_prior)
    size = None if particles is None else whole("particles", particles, 16, 2**20)
    limits = None if loss_range is None else _limits(loss_range)
    with one_blas_thread():
        bound = as_model(model).bind(data)
        require_unfitted(bound, conditions.JOB)
        target = checked(build(bound, loss, 1.0))
        sites, masks = conditions.examine(target, rng), conditions.masks(target)
        if not masks.kept.all():
            target = target.subset(np.flatnonzero(masks.kept))
        low, high = limits or conditions.row_range(target, sites)
        problem, width = UnitLoss(target, low, high), high - low
        grid = None if given is None else [eta * width for eta in given]
        conditions.audited(problem, target.prior_draws(rng, 256))
        try:
            if share is None:
                fit = _on_all(problem, grid or _grid(problem.n), delta, size, rng)
            else:
                fit = _on_a_part(problem, share, grid, delta, size, rng)
        except Stalled as stalled:
            raise ConvergenceError(f"{stalled}. Give smaller etas, or a narrower prior.") from None
        problem, n = fit.problem, fit.problem.n
        seen = fit.weights @ conditions.audited(problem, fit.z).loss / n
        risk_bound = problem.in_own_units(_bound(fit.log_z, fit.eta, n, len(fit.etas), delta))
        factor, why_not = conditions.mixture_factor(target, sites)
        baseline = None
        if not conditions.stated(target):
            points = fit.z[np.linspace(0, len(fit.z) - 1, 8).astype(int)]
            baseline = baseline_risk(problem.target, points, problem.shares / n)
    rates = given or [eta / width for eta in fit.etas]
    eta = rates[list(fit.etas).index(fit.eta)]
    # A stated range need not hold for a vote, which may combine the errors of different draws.
    worst = math.inf if limits else high
    return Certificate(
        risk_bound=risk_bound,
        mixture_risk_bound=None if factor is None else min(factor * risk_bound, worst),
        why_no_mixture_bound=why_not,
        empirical_risk=problem.in_own_units(float(seen)),
        baseline_risk=baseline,
        eta=eta,
        etas=tuple(rates),
        delta=delta,
        n=n,
        log_normalizer=fit.log_z - eta * n * low,
        loss_range=(low, high),
        prior_rows=np.flatnonzero(masks.kept)[fit.prior_rows],
        _masks=masks,
        _predictor=Predictor(target, fit.z, fit.weights),
        _voting=frozenset(name for name, site in sites.items() if site.factor == 2),
    )


def _learning_rates(etas: Any) -> list[float]:
    values = vector("etas", [etas] if np.isscalar(etas) or np.shape(etas) == () else etas)
    return sorted({positive("Each of etas", eta) for eta in values.tolist()})


def _limits(loss_range: Any) -> tuple[float, float]:
    ends = vector("loss_range", loss_range).tolist()
    if len(ends) != 2 or not 0 < ends[1] - ends[0] < math.inf:
        raise ValueError(f"loss_range must be two finite numbers, low < high; got {loss_range!r}.")
    return ends[0], ends[1]


def _grid(n: int) -> list[float]:
    """Down to √(24/n), the best η for a risk of ½ and a cost of 3 nats."""
    steps = max(int(math.log(_HIGHEST / math.sqrt(24 / n), _SPACING)), 0)
    return [_HIGHEST / _SPACING**k for k in range(steps, -1, -1)]


def _bound(log_z: float, eta: float, n: int, m: int, delta: float) -> float:
    return certificate_bound(log_z=min(log_z, 0.0), n=n, eta=eta, delta=delta, m=m)


def _on_all(
    problem: UnitLoss,
    etas: Sequence[float],
    delta: float,
    size: int | None,
    rng: np.random.Generator,
) -> _Fit:
    """The pilot picks one of the m runs that the union bound pays for, and only it is made."""
    dim = problem.target.dim
    scouts = min(256 * int(np.clip(math.ceil(dim / 16), 1, 8)), size or 2048)
    size = size or max(scouts, 1024 if len(problem.shares) * dim < 2**20 else 256)
    working, best = _planned(problem, etas, delta, scouts, rng)
    run = replay(working, best.plan, size, rng)
    z = run.particles.z.astype(np.float64)
    return _Fit(problem, z, np.full(size, 1 / size), run.log_z, best.eta, etas)


def _planned(
    problem: UnitLoss, etas: Sequence[float], delta: float, size: int, rng: np.random.Generator
) -> tuple[UnitLoss, Rung]:
    """The pilot's best rung, and the problem in float32 if that is accurate there."""
    single = replace(problem, target=replace(problem.target, dtype=np.float32))
    # A model may insist on 64 bits, or overflow without them.
    with suppress(TypeError, ValueError, OverflowError, Stalled):
        if np.isfinite(single.measure(single.target.prior_draws(rng, 256))[0].loss).all():
            best = _best_rung(single, etas, delta, size, rng)
            rounded = best.particles.take(slice(128))
            # Moving the points by half a last place also tests whether float32 can hold them.
            exact = problem.measure(rounded.z.astype(np.float64) * (1 + 2.0**-24))[0]
            if agrees(*(p.log_prior - best.eta * p.loss for p in (rounded, exact))):
                return single, best
    return problem, _best_rung(problem, etas, delta, size, rng)


def _best_rung(
    problem: UnitLoss, etas: Sequence[float], delta: float, size: int, rng: np.random.Generator
) -> Rung:
    pilot, n, m = Pilot(problem, size, rng), problem.n, len(etas)
    least, falling = math.inf, True
    for eta in etas:
        rung = pilot.climb(eta, most_rounds=6 if falling else 2)
        bound = _bound(rung.log_z, eta, n, m, delta)
        if falling := bound <= least:
            best, least = rung, bound
        # KL only grows with eta, so no later rung beats a risk of 0 at this one's KL.
        kl = max(-rung.log_z - eta * float(rung.particles.loss.mean()), 0)
        hopeless = catoni_bound(r=0, kl=kl, n=n, eta=etas[-1], delta=delta, m=m) > least
        if hopeless or eta >= _PATIENCE * best.eta:
            break
    return best


def _on_a_part(
    problem: UnitLoss,
    share: float,
    etas: Sequence[float] | None,
    delta: float,
    size: int | None,
    rng: np.random.Generator,
) -> _Fit:
    """Particles fitted to some units are a discrete prior for the others, so Z is an exact sum."""
    count = round(share * problem.n)
    if not 0 < count < problem.n:
        raise DataError(
            f"learn_prior={share:g} of {problem.n} units leaves {count} for the prior and "
            f"{problem.n - count} to certify. Each part needs at least one."
        )
    chosen = rng.permutation(problem.n)[problem.target.units] < count
    rows = np.flatnonzero(chosen), np.flatnonzero(~chosen)
    first, rest = (replace(problem, target=problem.target.subset(index)) for index in rows)
    learned = _on_all(first, _grid(count), delta, size, rng)
    # The particles' spread was the price of a small KL, which the other units do not have to pay.
    centre = np.median(learned.z, axis=0)
    options = [centre + factor * (learned.z - centre) for factor in _CONTRACTIONS]
    risks = [np.mean(first.measure(z)[0].loss) / count for z in options]
    z = options[np.nanargmin(risks)]
    if etas is None:
        # The first part brackets the risk, so it can choose eta and leave m at 1.
        most = _bound(learned.log_z, learned.eta, count, len(learned.etas), delta)
        etas = [_best_eta(math.sqrt(most * max(np.nanmin(risks), 1 / count)), rest.n, delta)]
    losses = np.nan_to_num(conditions.audited(rest, z).loss, nan=np.inf)
    log_z = {eta: float(logsumexp(-eta * losses)) - math.log(len(z)) for eta in etas}
    eta = min(log_z, key=lambda eta: _bound(log_z[eta], eta, rest.n, len(log_z), delta))
    z, losses = z[np.isfinite(losses)], losses[np.isfinite(losses)]
    return _Fit(rest, z, softmax(-eta * losses), log_z[eta], eta, etas, rows[0])


def _best_eta(risk: float, n: int, delta: float) -> float:
    """Catoni's bound is least, and equals q = kl⁻¹(r, cost/n), at η = logit q − logit r."""
    p = min(risk, 0.99)
    q = bernoulli_kl_inverse(p=p, kappa=(0.5 - math.log(delta)) / n)
    return _HIGHEST if q == 1 else min(math.log(q * (1 - p) / (p * (1 - q))), _HIGHEST)
