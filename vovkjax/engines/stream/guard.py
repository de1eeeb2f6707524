"""Watch for mass in places that the particles have left, or never reached.

Later rows can revive a mode or a plateau, and particles that are all elsewhere cannot see that.
So unless the posterior is log-concave, some particles are sentinels: draws from the prior and from
around every mode that a search of the earlier rows has found. They carry importance weights,
mostly tiny, which grow with the evidence like any other. It is a search and no proof.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vovkjax.engines.frame import Frame
from vovkjax.engines.mixture import Mixture
from vovkjax.engines.newton import Mode, climb
from vovkjax.engines.progress import Progress
from vovkjax.engines.search import add_mode, find_modes
from vovkjax.engines.smc_moves import Reference
from vovkjax.engines.stream.history import History, Rows, count, take
from vovkjax.engines.stream.moves import MOST_MODES, Swarm
from vovkjax.target.target import Target

_FROM_PRIOR = 0.25
_COVER = 100.0  # the particles are trusted up to this multiple of the density fitted to them
_SURPRISE = 3.5  # standard errors


class Watch(NamedTuple):
    """The modes last found, and the numbers of rows at which things last or next happen.

    Attributes:
        contested: whether more than one of them carries mass.
        searched: the last search.
        due: the next search, unless a surprise brings it forward.
        looked: the last look at the losses for such a surprise.
    """

    modes: tuple[Frame, ...]
    contested: bool
    searched: int
    due: int
    looked: int

    @property
    def next_look(self) -> int:
        return min(self.due, self.looked + 2 + self.looked // 25)

    def surprised(self, mix_losses: np.ndarray, n: int) -> bool:
        """Whether the losses since the last look, or the last search, are far above earlier ones.

        ``mix_losses`` end at row ``n``.
        """
        for since in {self.looked, self.searched}:
            start = max(len(mix_losses) - (n - since), 0)
            earlier, recent = mix_losses[start // 2 : start], mix_losses[start:]
            if len(earlier) >= 8:
                error = earlier.std() * np.sqrt(1 / len(recent) + 1 / len(earlier))
                if recent.mean() - earlier.mean() > _SURPRISE * error:
                    return True
        return False


def search(one: Target, rows: Rows, last: Watch, early: bool, rng: np.random.Generator) -> Watch:
    """Look for modes, and set the next search at twice the rows: sooner, if the best mode has
    rivals or if this search is ``early`` because of a surprise.

    A search of all the rows drops modes that are far behind. So the modes known before are
    followed, and so are those of the recent rows alone, which are the ones that are gaining.
    """
    n = count(rows)
    one.require_unchanged()
    target = _padded(one, rows)
    recent = max(n - (last.looked if early else last.searched), one.dim + 2)
    with np.errstate(all="ignore"):
        found = find_modes(target, rng, Progress(False)).found
        contested = len(found) > 1
        if recent < n and not one.structure.concave_given_scales:
            lately = find_modes(
                _padded(one, take(rows, slice(-recent, None))), rng, Progress(False)
            )
            for mode in lately.found[:2]:
                _follow(target, found, mode.frame)
        gaining = len(found) > 1
        for frame in last.modes:
            _follow(target, found, frame)
    found = sorted((m for m in found if np.isfinite(m.log_mass)), key=lambda m: -m.log_mass)
    modes = tuple(mode.frame for mode in found[:MOST_MODES])
    return Watch(modes, contested, n, n + (2 + n // 4 if early or gaining else n), n)


def _padded(one: Target, rows: Rows) -> Target:
    """The problem on these rows, in one of few sizes. The search thins large ones to 2000."""
    n, size = count(rows), 250
    while size < n:
        size *= 8 if size == 250 else 4
    return one.with_rows(take(rows, np.arange(size) % n)).head(n)


def _follow(target: Target, found: list[Mode], frame: Frame) -> None:
    """Add the mode that ``frame`` leads to, if it is a new one."""
    if (mode := climb(target, frame, limit=20)).settled:
        add_mode(target, found, mode)


def with_sentinels(
    history: History,
    one: Target,
    swarm: Swarm,
    log_z: float,
    modes: Sequence[Frame],
    size: int,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The swarm and ``size`` sentinels: points, log densities, and log weights that sum to about 1.

    With M particles from the posterior π and S sentinels from q, a particle weighs p/(Mp + Sq)
    and a sentinel π/(Mp + Sq), which is unbiased for any p. Here p is π where the particles are,
    and falls to nothing away from them. Mass that they have missed shows as a total above 1.
    """
    reference = Reference(_FROM_PRIOR if modes else 1.0, Mixture.of(modes or [swarm.frame]))
    from_prior = round(reference.share * size)
    fresh = [one.prior_draws(rng, from_prior), reference.mixture.draw(rng, size - from_prior)]
    sentinels, usable = finite(np.concatenate(fresh), swarm.z[0])
    z = np.concatenate([swarm.z, sentinels])
    values = np.where(usable, history.parts(sentinels)[1], -np.inf)
    values = np.concatenate([swarm.log_density, values])
    log_base = History(one, take(history.rows, slice(0))).parts(z)[0]
    with np.errstate(all="ignore"):
        log_q = reference.log_prob(log_base, reference.mixture.log_prob(z))
        log_p = np.minimum(values - log_z, swarm.shape.log_prob(z) + np.log(_COVER))
        total = np.logaddexp(np.log(len(swarm.z)) + log_p, np.log(size) + log_q)
        log_weights = np.concatenate([log_p[:-size], values[-size:] - log_z]) - total
    return z, values, np.where(np.isfinite(log_weights), log_weights, -np.inf)


def finite(z: np.ndarray, filler: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The points with ``filler`` for any that underflowed or overflowed, and which did not."""
    usable = (np.abs(z) < 1e100).all(axis=1)
    return np.where(usable[:, None], z, filler), usable
