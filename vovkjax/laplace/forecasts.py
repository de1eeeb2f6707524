"""The total variation between two forecasts of the same rows."""

from __future__ import annotations

import numpy as np
from scipy.special import ndtr

from vovkjax.results.predictive import Predictive

_LEVELS = ndtr(np.linspace(-4, 4, 49))
_SAMPLES = 400


def forecast_distance(mixture: Predictive, plug_in: Predictive) -> np.ndarray:
    """One distance for each row.

    It is exact for classes. A number's range is cut at the plug-in's quantiles, which errs only in
    the cells where the two densities cross. A vector is sampled from the plug-in.
    """
    mixture._need_distribution("predictive_tv")
    if mixture._components.shape:
        outcomes = np.moveaxis(plug_in.sample(_SAMPLES, seed=0), 1, 0)
        ratios = np.exp([mixture.log_prob(y) - plug_in.log_prob(y) for y in outcomes])
        return np.maximum(1 - ratios, 0).mean(axis=0)
    if mixture.classes is not None and len(mixture.classes) <= 1000:
        return np.abs(mixture.prob - plug_in.prob).sum(axis=1) / 2
    gaps = [mixture.cdf(cut) - plug_in.cdf(cut) for cut in plug_in.quantile(_LEVELS).T]
    return np.abs(np.diff(gaps, axis=0, prepend=0, append=0)).sum(axis=0) / 2
