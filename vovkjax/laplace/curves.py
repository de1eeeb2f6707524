"""The check along a growing number of rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from vovkjax.calibration.choose import prepared
from vovkjax.display import card
from vovkjax.engines.choose import draw
from vovkjax.engines.progress import Progress
from vovkjax.errors import DataError
from vovkjax.laplace.checking import Check, checked_options
from vovkjax.models.model import Model
from vovkjax.options import whole
from vovkjax.results.export import compared
from vovkjax.results.posterior import Posterior
from vovkjax.target.devices import devices_and_generator
from vovkjax.target.dividing import divided
from vovkjax.target.forecast import why_losses_interact
from vovkjax.target.programs import one_blas_thread
from vovkjax.target.start import starting_point

if TYPE_CHECKING:
    import pandas as pd

_MOST_SIZES = 100


def curve(
    model: Model | Callable[..., Any],
    data: Any,
    *,
    sizes: Sequence[int] | None = None,
    loss: Any = "log",
    eta: Any = None,
    against: str = "limit",
    tolerance: float = 0.1,
    seed: Any = None,
    mesh: Any = None,
    progress: bool | None = None,
) -> Curve:
    """Fit and check the posteriors of the first ``sizes`` rows.

    By default the sizes halve from all the rows, six times at most. The prior, and an eta that is
    not given, come from all the rows. The other arguments are those of ``fit`` and ``check``.
    """
    options = checked_options(against, tolerance, 0.95)
    devices, rng = devices_and_generator(mesh, seed)
    with one_blas_thread(), Progress(progress) as shown:
        target = prepared(model, data, loss, eta, rng, shown, devices)[0]
        if (n := target.n) is None:
            raise DataError("The model takes no rows, so there is no n to grow.")
        if sizes is None:
            sizes = [n >> k for k in range(6) if k == 0 or n >> k >= 5 * target.dim]
        counts = sorted({whole("Each size", size, 1, n) for size in np.ravel(sizes).tolist()})
        if not 0 < len(counts) <= _MOST_SIZES:
            raise ValueError(f"sizes must hold 1 to {_MOST_SIZES} numbers; got {len(counts)}.")
        probes = np.stack([starting_point(target, rng) for _ in range(2)])
        separate = why_losses_interact(target, probes) is None
        largest = target.subset(np.arange(counts[-1]))
        checks = []
        for count in counts:
            part = largest.head(count) if separate else target.subset(np.arange(count))
            post = Posterior(
                draw(divided(part), "auto", 2000, rng, shown), int(rng.integers(2**63))
            )
            checks.append(Check(post, *options))
    return Curve(counts, checks)


class Curve:
    """The total variation from the Gaussian at each size.

    Attributes:
        sizes, tv, tv_se: arrays. The last two are NaN where the Gaussian does not apply.
        rate: the slope of log ``tv`` against log ``sizes``, which theory puts at −½ for a smooth
            loss. It is NaN if fewer than two distances are measurably above zero.
        checks: the whole check at each size.
    """

    def __init__(self, sizes: Sequence[int], checks: list[Check]) -> None:
        self.sizes, self.checks = np.array(sizes), checks
        self.tv, self.tv_se = np.array([(check.tv, check.tv_se) for check in checks]).T
        usable = self.tv > np.maximum(2 * self.tv_se, 1e-6)
        self.rate = np.nan
        if usable.sum() > 1:
            self.rate = float(np.polyfit(np.log(self.sizes[usable]), np.log(self.tv[usable]), 1)[0])

    def summary(self) -> pd.DataFrame:
        """One row for each size."""
        import pandas as pd

        verdicts = [check.verdict for check in self.checks]
        columns = {"tv": self.tv, "tv_se": self.tv_se, "verdict": verdicts}
        return pd.DataFrame(columns, pd.Index(self.sizes, name="rows"))

    def to_arviz(self) -> Any:
        """Draws along the dimensions ``size`` and ``source``, as many of each as the least has.

        The Gaussian's are NaN where it does not apply.
        """
        samples = [check._sample for check in self.checks]
        chains = min(len(sample.z) for sample in samples)
        length = min(sample.z[..., 0].size for sample in samples) // chains

        def cut(draws: np.ndarray) -> np.ndarray:
            """Spare chains are joined end to end."""
            flat = draws.reshape(-1, *draws.shape[2:])
            return np.stack([part[:length] for part in np.array_split(flat, chains)])

        everything, draws = [check._sites() for check in self.checks], {}
        for site in samples[0].draws:
            pairs = []
            for sources in everything:
                posterior = cut(sources["posterior"][site])
                found = sources.get("gaussian")
                gaussian = cut(found[site]) if found else np.nan * posterior
                pairs.append(np.stack([posterior, gaussian], -1))
            if len({pair.shape for pair in pairs}) == 1:  # not a latent variable for each row
                draws[site] = np.stack(pairs, -2)
        axes = {"size": self.sizes.tolist(), "source": ["posterior", "gaussian"]}
        return compared(samples[-1].target, draws, axes)

    def __repr__(self) -> str:
        ends = [f"{self.tv[i]:.3f} at {self.sizes[i]} rows" for i in sorted({0, len(self.tv) - 1})]
        return f"<Curve: total variation {' and '.join(ends)}, {self._rate}>"

    def __str__(self) -> str:
        return f"{self._title}\n{self.summary().to_string(float_format='{:.4f}'.format)}"

    def _repr_html_(self) -> str:
        return card(self._title, {}, self.summary().round(4))

    @property
    def _rate(self) -> str:
        return "no fitted rate" if np.isnan(self.rate) else f"fitted rate n^{self.rate:.2f}"

    @property
    def _title(self) -> str:
        return f"Total variation from the Gaussian, with {self._rate}"
