"""Mixtures of densities on the line, and of Normal vectors."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from vovkjax.results.mixture import kernels, table
from vovkjax.results.mixture.axis import Axis, invert
from vovkjax.results.mixture.base import Mixture
from vovkjax.results.mixture.kernels import Stack
from vovkjax.results.mixture.table import TOLERANCE, Table
from vovkjax.scores import functionals
from vovkjax.scores.families import continuous, location_scale, skewed
from vovkjax.scores.families.base import Undefined

_REACH = 1e20  # beyond this many scales, the rounding of 1 − F would add to the CRPS
# Their distribution functions cost hundreds of densities each, so a table is the faster way.
_SLOW_CDF = (
    location_scale.StudentT,
    skewed.Gamma,
    skewed.Beta,
    continuous.OtherContinuous,
)


class Densities(Mixture):
    """A mixture of densities on the line."""

    def cdf(self, y: np.ndarray) -> np.ndarray:
        return self.valid(self.run(kernels.cdf, y))

    @cached_property
    def _axis(self) -> Axis:
        """From the moments; where there are none, or tails inflate them, from the quartiles."""
        low, high = self.bounds[0].ravel(), self.bounds[1].ravel()
        mean, variance = (np.asarray(part).ravel() for part in self._moments)
        axis = Axis.around(low, high, mean, np.sqrt(variance))
        usable = np.isfinite(variance) & (variance > 0)
        if usable.all():
            return axis
        try:
            first, third = (self._solve(axis, np.full(len(low), q)) for q in (0.25, 0.75))
        except Undefined:
            return axis
        centre = np.where(usable, mean, (first + third) / 2)
        return Axis.around(low, high, centre, np.where(usable, np.sqrt(variance), third - first))

    def _solve(self, axis: Axis, q: np.ndarray) -> np.ndarray:
        cdf, density = (partial(self._call, kernel) for kernel in (kernels.cdf, kernels.density))
        return invert(axis, cdf, density, q)

    def _on_axis(self, kernel: Callable[..., Any], lane: np.ndarray, t: np.ndarray) -> np.ndarray:
        return self._gather(kernel, lane, self._axis.at(t, lane)[0])

    def _slope(self, lane: np.ndarray, t: np.ndarray) -> np.ndarray:
        return self._axis.at(t, lane)[1]

    @cached_property
    def _table(self) -> Table:
        domain = self._axis.domain(_REACH)
        density, cdf = (partial(self._on_axis, k) for k in (kernels.density, kernels.cdf))
        jumps = None
        if self.bounds[2].any():
            # The density jumps where a component's support ends. An edge at each such point is
            # the one step whose cost is quadratic in the number of components.
            ends = np.concatenate(kernels.supports(self.stack)).reshape(-1, len(domain.lower))
            jumps = np.nan_to_num(self._axis.locate(ends).T, posinf=0, neginf=0)
            domain = domain._replace(most=domain.most + len(ends))
        panels = table.starting_panels(density, domain, jumps)
        return Table(density, self._slope, panels, domain, TOLERANCE, cdf)

    @cached_property
    def _tabulated(self) -> np.ndarray:
        """The lanes whose table can stand in for F: no jumps, no poles, and tails that end."""
        ragged = self.bounds[2].ravel()
        if ragged.any() or not self.family.has_density:
            return np.zeros_like(ragged)
        return (self._table.error < 2 * TOLERANCE) & (self._table.tails < 1e-13)

    def _quantile(self, q: np.ndarray) -> np.ndarray:
        central = q.min() >= 1e-3 and q.max() <= 1 - 1e-3
        grid = central and getattr(self.host, "grid", None)
        if grid and (found := grid.quantile(q)) is not None:
            return found
        axis, root = self._axis, np.full(len(q), np.nan)
        quick = np.zeros(len(q), bool)
        if isinstance(self.family, _SLOW_CDF) and central:
            quick = self._tabulated
        if quick.any():
            lane, density = np.arange(len(q)), partial(self._call, kernels.density)
            root = invert(axis, lambda x: self._table.cdf(lane, axis.locate(x)), density, q)
        if not quick.all():
            root = np.where(quick, root, self._solve(axis, q))
        self.refuse(np.isnan(root), "has a quantile that was not found. Use .sample(n, seed)")
        return root

    def power_integral(self, power: float) -> Any:
        if (found := self.quick("power_integral", power)) is not None:
            return found
        return self._accurate(*self._table.power_integral(power), f"an integral of p^{power:g}")

    def crps(self, y: Any) -> Any:
        if (found := self.quick("crps", self._flat(y))) is not None:
            return found
        axis, y, quick = self._axis, self._flat(y), self._tabulated

        def cdf(lane: np.ndarray, t: np.ndarray) -> np.ndarray:
            below, slow = np.empty_like(t), ~quick[lane[:, 0]]
            if slow.any():
                below[slow] = self._on_axis(kernels.cdf, lane[slow], t[slow])
            if not slow.all():
                below[~slow] = self._table.cdf(lane[~slow], t[~slow])
            return below

        # So far out F is 0 or 1, and the rest of the way to y counts in full.
        domain, near = axis.domain(_REACH), axis.domain(_REACH / 1000)
        cut = np.clip(axis.locate(y), near.lower, near.upper)
        inside = np.clip(y, axis.at(near.lower)[0], axis.at(near.upper)[0])
        panels = table.starting_panels(cdf, domain, cut)
        total, error, _ = table.crps(cdf, self._slope, panels, domain, cut)
        total += np.abs(y - inside)
        return self._accurate(total, error / total, "a CRPS")


class Gaussians(Mixture):
    """A mixture of Normal vectors. Quantiles and the CRPS are those of each entry's marginal."""

    @cached_property
    def _marginals(self) -> Densities:
        stack = Stack.of(_normal_marginals(self.stack), self.stack.weights)
        return Densities(stack, stack.first(), self.rows, self.site)

    def cdf(self, y: np.ndarray) -> np.ndarray:
        return self._marginals.cdf(y)

    def _quantile(self, q: np.ndarray) -> np.ndarray:
        return self._marginals._quantile(q)

    def crps(self, y: Any) -> Any:
        return self._marginals.crps(y)


@jax.jit
def _normal_marginals(stack: Stack) -> dist.Normal:
    return stack.each(lambda d: dist.Normal(functionals.mean(d), jnp.sqrt(functionals.variance(d))))
