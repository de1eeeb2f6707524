"""The limits of proper learners, which output a single θ (Marsden, Duchi and Valiant 2021)."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from vovkjax import scores
from vovkjax.errors import DataError, ModelError
from vovkjax.models.families import FAMILIES
from vovkjax.options import whole
from vovkjax.theory import derivatives
from vovkjax.theory.checks import nonnegative, positive, vector, within

_NAMED = ("normal", "logistic", "poisson", "geometric")
_SCAN = 256  # values of t in the first pass
_PEAKS = 6  # local maxima refined for each label
_ZOOM = 16  # values of t around each of them, in each further pass
_PASSES = 8


@dataclass(frozen=True)
class Linearity:
    """The linearity constant, and where it is attained.

    Attributes:
        lin: the constant.
        lower_bound: lin/(4√n). It bounds a proper learner's excess risk only if ``applies``.
        n_gamma_q: nγq at the maximiser.
        convex: whether the loss is convex in t on [−RB, RB], for every label.
        y, t, delta, q: the maximiser.
    """

    lin: float
    lower_bound: float
    n_gamma_q: float
    convex: bool
    y: float
    t: float
    delta: float
    q: float

    @property
    def applies(self) -> bool:
        """Whether the loss is convex and nγq ≥ 1, as the lower bound needs."""
        return self.convex and self.n_gamma_q >= 1


def linearity(
    loss: str | Callable[[Any, Any], Any],
    *,
    n: int,
    gamma: float,
    RB: float,
    labels: ArrayLike | None = None,
    score: scores.Loss | None = None,
) -> Linearity:
    """How nearly linear a loss ℓ(t, y) can look to n rows, with t = θᵀx, ‖x‖ ≤ R and ‖θ‖ ≤ B.

    Lin is the supremum of |ℓ′|·min{δ√(γq), |ℓ′|q/(c√(2n))} over y, δ ≥ 0 and t² + δ² ≤ (RB)²/2.
    Here c is the largest |ℓ″| within δ of t, and q = a/(a + |ℓ′|), where a is the largest
    |αℓ′(αt, ỹ)| of sign opposite to ℓ′(t, y), over |α| ≤ 1 and labels ỹ.

    Args:
        loss: a function ``(t, y) -> loss`` of two scalars that JAX can differentiate twice in t,
            or a family: ``"normal"`` (of unit variance), ``"logistic"``, ``"poisson"`` or
            ``"geometric"``.
        n: the number of rows.
        gamma: the total variation distance allowed between the data and the model.
        RB: the product of the two radii.
        labels: every value that y may take; 0 and 1 by default for ``"logistic"``. For an interval
            give a grid. Under Normal log loss its two ends are enough.
        score: the scoring rule for a family, log loss by default.

    >>> round(linearity("logistic", n=1000, gamma=0.1, RB=5).lin, 4)
    0.0374
    """
    n, gamma, RB = whole("n", n, 1), within("gamma", gamma, 0, 1), positive("RB", RB)
    profile = derivatives.Profile(_derivatives(loss, score), _labels(loss, labels), RB)
    reach = RB / math.sqrt(2)

    def evaluate(t: np.ndarray, label: np.ndarray) -> np.ndarray:
        t, label = np.broadcast_arrays(t, label[:, None])
        found = _best_over_delta(profile, t.ravel(), label.ravel(), n, gamma, reach)
        return np.reshape(found, (3, *t.shape))

    # A peak at an inflection narrows as n grows, so a scan ranks peaks badly: refine them all.
    scan = derivatives.spread(reach, _SCAN)
    label, at = _local_maxima(evaluate(scan, np.arange(len(profile.labels)))[0])
    t, rows = np.broadcast_to(scan, (len(label), _SCAN)), np.arange(len(label))
    for _ in range(_PASSES):
        low, high = t[rows, np.maximum(at - 1, 0)], t[rows, np.minimum(at + 1, t.shape[1] - 1)]
        t = np.linspace(low, high, _ZOOM, axis=1)
        value, delta, q = evaluate(t, label)
        at = value.argmax(1)

    best = np.unravel_index(value.argmax(), value.shape)
    return Linearity(
        lin=float(value[best]),
        lower_bound=float(value[best]) / (4 * math.sqrt(n)),
        n_gamma_q=n * gamma * float(q[best]),
        convex=profile.convex,
        y=profile.labels[label[best[0]]].item(),
        t=float(t[best]),
        delta=float(delta[best]),
        q=float(q[best]),
    )


def proper_lower_bound(
    loss: str | Callable[[Any, Any], Any],
    *,
    n: int,
    d: int,
    gamma: float,
    RB: float,
    labels: ArrayLike | None = None,
    score: scores.Loss | None = None,
) -> float:
    """Lin/(4√n): the excess risk that some distribution forces on every proper learner.

    The arguments are those of ``linearity``. The bound needs dimension d ≥ 2, a convex loss and
    nγq ≳ 1 at the maximiser, and raises an error without them. Its constant is unverified, so read
    it as an index of difficulty.
    """
    whole("d", d, 2)
    found = linearity(loss, n=n, gamma=gamma, RB=RB, labels=labels, score=score)
    if not found.convex:
        raise ModelError(
            "The lower bound needs a loss that is convex in t, and this one is not. "
            "linearity() still gives the constant."
        )
    if found.lin > 0 and not found.applies:
        raise ValueError(
            f"The lower bound needs n·gamma·q ≥ 1 at the maximiser, where it is "
            f"{found.n_gamma_q:.3g}. Raise n or gamma; linearity() still gives the constant."
        )
    return found.lower_bound


def proper_rate(
    family: str, *, n: int, gamma: float, RB: float, y_max: float | None = None
) -> float:
    """The order of ``proper_lower_bound`` under log loss, up to a constant factor.

    For ``"normal"`` with |y| ≤ ``y_max`` it is min{RB·Y√(γ/n), Y²/n}, where Y = max(RB, y_max).
    For ``"logistic"`` with RB ≥ 1 it is min{√(γRB/n), exp(2RB/5)/n}.
    """
    n, gamma, RB = whole("n", n, 1), within("gamma", gamma, 0, 1), positive("RB", RB)
    if family == "normal":
        Y = max(RB, nonnegative("y_max", y_max))
        return min(RB * Y * math.sqrt(gamma / n), Y * Y / n)
    if family != "logistic":
        raise ModelError(
            f"Only 'normal' and 'logistic' have a closed form; got {family!r}. Use linearity()."
        )
    within("RB", RB, 1, math.inf, "The logistic rate does not hold for smaller radii.")
    return min(math.sqrt(gamma * RB / n), math.exp(min(2 * RB / 5 - math.log(n), 700)))


def _best_over_delta(
    profile: derivatives.Profile,
    t: np.ndarray,
    label: np.ndarray,
    n: int,
    gamma: float,
    reach: float,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The supremum over δ at each t and label, with its δ and q.

    The first term of the minimum rises with δ and the second falls, so the best δ is the largest
    with δ·c(δ) ≤ |ℓ′|√(q/(2nγ)), or the edge of the disc.
    """
    slope, curvature = profile.at(t, label)
    a, size = profile.opposition(t, slope), np.abs(slope)
    q = np.divide(a, a + size, out=np.zeros_like(a), where=(a > 0) & (size > 0))
    if gamma == 0:
        return np.zeros_like(t), np.zeros_like(t), q
    budget = size * np.sqrt(q / (2 * gamma * n))

    def affordable(limit: np.ndarray, budget: np.ndarray, c: np.ndarray) -> np.ndarray:
        return np.divide(budget, c, out=limit.copy(), where=limit * c > budget)

    # c grows with δ, so its value at 0 bounds δ above, and its value there bounds δ below.
    high = affordable(np.sqrt(np.maximum(reach**2 - t**2, 0)), budget, np.abs(curvature))
    low = affordable(high, budget, profile.curvature(t, high, label))
    for _ in range(48):
        (i,) = np.nonzero((low > 0) & (high > low * (1 + 1e-10)))
        if not len(i):
            break
        middle = np.sqrt(low[i]) * np.sqrt(high[i])
        c = profile.curvature(t[i], middle, label[i])
        fits = middle * c <= budget[i]
        low[i], high[i] = np.where(fits, middle, low[i]), np.where(fits, high[i], middle)
    return size * low * np.sqrt(gamma * q), low, q


def _local_maxima(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows and columns of each row's highest local maxima."""
    beside = np.pad(values, ((0, 0), (1, 1)), constant_values=-1)
    peaks = np.where((values > beside[:, :-2]) & (values >= beside[:, 2:]), values, -1)
    columns = np.argsort(-peaks, axis=1)[:, :_PEAKS]
    rows, ranks = np.nonzero(np.take_along_axis(peaks, columns, 1) >= 0)
    return rows, columns[rows, ranks]


def _derivatives(loss: Any, score: scores.Loss | None) -> derivatives.Derivatives:
    if isinstance(loss, str) and loss in _NAMED:
        return derivatives.of_family(loss, scores.resolve("log" if score is None else score))
    if not callable(loss) or isinstance(loss, scores.Score):
        raise ModelError(
            f"loss must be a function (t, y) -> loss, or one of {', '.join(map(repr, _NAMED))}; "
            f"got {loss!r}. Give a scoring rule as score=, beside a family."
        )
    if score is not None:
        raise ModelError("score= goes with a family's name. A function is the whole loss already.")
    return derivatives.of_function(loss)


def _labels(loss: Any, labels: ArrayLike | None) -> np.ndarray:
    outcome = FAMILIES[loss].outcome if isinstance(loss, str) else None
    if labels is None and outcome != "binary":
        raise DataError(
            "Give labels, the values that y may take, such as range(6) or [-3, 3]. Unbounded "
            "labels make the constant infinite."
        )
    values = np.unique(vector("labels", [0, 1] if labels is None else labels))
    if not np.isfinite(values).all():
        raise DataError("labels must be finite. Unbounded labels make the constant infinite.")
    if outcome == "binary" and not np.isin(values, (0, 1)).all():
        raise DataError(f"The logistic family has labels 0 and 1; got {labels!r}.")
    if outcome == "count" and ((values < 0) | (values % 1 != 0)).any():
        raise DataError(f"The {loss} family needs counts as labels: 0, 1, 2, …; got {labels!r}.")
    # A function may index with its label, so integers stay integers.
    integers = np.asarray(labels).dtype.kind in "iub" if outcome is None else outcome != "real"
    return values.astype(np.int64) if integers else values
