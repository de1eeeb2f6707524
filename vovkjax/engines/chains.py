"""Many Markov chains in lockstep: warm them up together, then run until they have converged."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from vovkjax import memory
from vovkjax.engines.frame import Frame, refit
from vovkjax.engines.hamiltonian import Move
from vovkjax.engines.kernels import MOST_DIVERGENT, Hmc, Nuts
from vovkjax.engines.mixture import Mixture
from vovkjax.engines.progress import Progress
from vovkjax.engines.sample import Sample, diagnosed
from vovkjax.target.checks import check_nan
from vovkjax.target.devices import fill
from vovkjax.target.programs import in_parallel
from vovkjax.target.rounding import agrees, fastest_precision
from vovkjax.target.target import Target

_ROUNDS = (8, 16, 32, 32, 48, 64, 96, 128, 192)  # steps in each round of warm-up
_WORK = 2e9  # rows × parameters × gradients in one call, which cannot be interrupted
_STATISTICS = ("acceptance_rate", "diverging", "energy", "n_steps")


class Chains:
    """The chains' positions, with the frame, kernel and precision in which they move.

    ``budget`` is the number of gradients after which they give up.
    """

    def __init__(
        self,
        target: Target,
        frame: Frame,
        kernel: Hmc | Nuts,
        rng: np.random.Generator,
        progress: Progress,
        ess: float,
        budget: float = np.inf,
    ) -> None:
        self.exact, self.frame, self.kernel = target, frame, kernel
        self.rng, self.progress, self.ess, self.budget = rng, progress, ess, budget
        # XLA runs a small problem on one CPU core, so threads multiply its rate. Their number
        # ignores the machine, because the draws depend on it.
        self.streams = rng.spawn(1 if target.devices or fill() > 1 else 2)
        self.z = frame.draw(rng, kernel.chains(target, ess))
        self.target = fastest_precision(target, self.z)
        self.values = self.target.log_density(self.z)
        for _ in range(40):  # Draw in the starts that a poor Gaussian put far out.
            poor = ~(self.values > np.nanmax(self.values, initial=-np.inf) - 20 - 2 * target.dim)
            if not poor.any():
                break
            self.z[poor] = (self.z[poor] + frame.mean) / 2
            self.values = self.target.log_density(self.z)

    def advance(self, steps: int, fields: tuple[str, ...] = Move._fields) -> Move:
        """Make steps, and return their record as chain × step × …, with only these fields."""
        target, kernel = self.target, self.kernel
        program = target.compile(type(kernel).program)
        room = 128 if target.dim <= 200 else 16
        columns = self.frame.rank or target.dim
        work = len(self.z) * kernel.cost * columns * (target.terms + target.dim)
        self.budget -= steps * len(self.z) * kernel.cost
        stride = int(np.clip(_WORK * fill() ** 2 / work, 1, room))
        u = np.split(self.frame.whiten(self.z), len(self.streams))
        values = np.split(self.values - target.shift, len(self.streams))

        def lane(i: int, serials: np.ndarray) -> Move:
            inputs = kernel.inputs(self.streams[i], serials, len(u[i]), target)
            padded = [np.zeros((room, *x.shape[1:]), x.dtype) for x in inputs]
            for buffer, x in zip(padded, inputs, strict=True):
                buffer[: len(x)] = x
            moves = program(self.frame, u[i], values[i], len(serials), *padded)
            u[i], values[i] = moves.u[len(serials) - 1], moves.log_density[len(serials) - 1]
            return Move(*(x[: len(serials)].swapaxes(0, 1) for x in moves))

        blocks: dict[str, list[np.ndarray]] = {name: [] for name in fields}
        suspects = []
        for start in range(0, steps, stride):
            serials = np.arange(start, min(start + stride, steps))
            parts = in_parallel(lambda i: lane(i, serials), range(len(u)))  # noqa: B023
            for name in fields:
                blocks[name].append(np.concatenate([getattr(part, name) for part in parts]))
            suspects += [_near(part.suspect) for part in parts]
            self.progress.advance(len(serials))
        self.z = self.frame.colour(np.concatenate(u).astype(np.float64))
        self.values = np.concatenate(values).astype(np.float64) + target.shift
        self._examine(np.concatenate(suspects)[:32])
        joined = {name: np.concatenate(parts, axis=1) for name, parts in blocks.items()}
        return Move(*(joined.get(name) for name in Move._fields))

    @property
    def _affordable(self) -> float:
        """How many more steps the budget allows."""
        return self.budget / (len(self.z) * self.kernel.cost)

    def _examine(self, suspects: np.ndarray) -> None:
        """Proposals with no finite density may show a faulty model, or float32 giving out."""
        if len(suspects):
            z = self.frame.colour(suspects.astype(np.float64))
            exact = self.exact.value_and_grad(z)[0]
            check_nan(self.exact, z[np.isnan(exact)], self.z[0], common=False)
            if np.any(exact > self.values.min() - 5):
                self._use_float64()

    def _use_float64(self) -> None:
        self.target = self.exact
        self.values = self.target.log_density(self.z)

    def warm_up(self) -> None:
        """Adapt the frame and the kernel from all chains at once, until both hold still."""
        self.progress.begin(f"warming up {self.kernel.name}")
        for number, steps in enumerate(_ROUNDS):
            steps = max(8, steps * 32 // max(len(self.z), 32))
            if 8 * steps > self._affordable:
                return
            moves, late = self.advance(steps), steps // 4
            usable = (moves.accepted & (moves.n_steps > 0))[:, late * (number > 0) :]
            pairs = (x[:, -usable.shape[1] :][usable] for x in (moves.site, moves.gradient))
            self.frame, steady = refit(self.frame, *pairs)
            # Rejections aside, how far does a trajectory go along the slowest coordinate?
            slow = 1 - (1 - _correlations(moves.u[:, late:])[0]) / max(moves.accepted.mean(), 0.1)
            self.kernel, good = self.kernel.tuned(moves, slow if steady or number > 1 else 0)
            if self._rescue(moves) == 0 and good and steady:
                return

    def _rescue(self, moves: Move) -> int:
        """Move the chains that are stuck, or far below the others, to where another one is."""
        floor = np.median(self.values) - 15 - 5 * np.sqrt(self.target.dim)
        stuck = ~(self.values > floor) | ~moves.accepted[:, -16:].any(axis=1)
        if stuck.any() and not stuck.all():
            donors = self.rng.choice(np.flatnonzero(~stuck), stuck.sum())
            self.z[stuck], self.values[stuck] = self.z[donors], self.values[donors]
        return int(stuck.sum())

    def sample(self) -> Sample:
        """Run until converged. Divergences or rounding errors mean starting again."""
        self.warm_up()
        for _ in range(3):
            used = self.target
            sample = self._extend()
            if sample.failure and self.target is used:
                break
            if used is not self.exact and not (self.target is used and self._accurate(sample)):
                self._use_float64()
                sample = replace(sample, failure="float32 rounding distorted the density")
            elif (rate := sample.statistics["diverging"].mean()) > MOST_DIVERGENT:
                self.kernel = self.kernel.finer()
                sample = replace(sample, failure=f"{rate:.1%} of the transitions diverged")
            else:
                break
        return sample

    def _accurate(self, sample: Sample) -> bool:
        z, values = sample.z.reshape(-1, self.exact.dim), sample.statistics["lp"].ravel()
        index = np.linspace(0, len(z) - 1, 32).astype(int)
        index[:2] = values.argmin(), values.argmax()
        return agrees(values[index], self.exact.value_and_grad(z[index])[0])

    def _extend(self) -> Sample:
        (chains, dim), ess = self.z.shape, self.ess
        most = max(min(50 * max(ess, 4000), memory.BUDGET / 20 / dim), 3 * ess) / chains
        most = min(most, self._affordable)
        kept = ("u", "log_density", *_STATISTICS)
        self.progress.begin(f"sampling by {self.kernel.name}")
        used, shape, parts = self.target, Mixture.of([self.frame]), [self.advance(48, kept)]
        wanted = min(_length(parts[0].u, ess), max(500, 3 * ess / chains))
        if parts[0].acceptance_rate.mean() < 0.05 or wanted > 2 * most:
            wanted = 0
        while True:
            length = sum(part.u.shape[1] for part in parts)
            steps = 2 * int(np.ceil(max(min(wanted, most) - length, 8) / 2))
            self.progress.begin(f"sampling by {self.kernel.name}", steps)
            parts.append(self.advance(steps, kept))
            moves = {k: np.concatenate([getattr(part, k) for part in parts], axis=1) for k in kept}
            u = moves.pop("u")
            z = self.frame.colour(u.reshape(-1, dim).astype(np.float64)).reshape(u.shape)
            moves["lp"] = moves.pop("log_density").astype(np.float64) + used.shift
            moves["energy"] = moves["energy"].astype(np.float64) - used.shift
            moves["step_size"] = np.full(u.shape[:2], self.kernel.step_size)
            sample = diagnosed(self.exact, z, moves, shape, self.kernel.name, ess)
            length, shortfall = length + steps, sample.convergence.shortfall(ess)
            late = length >= 500 or shortfall == np.inf
            hopeless = length >= most or not wanted or (late and not length * shortfall < 3 * most)
            if not sample.failure or hopeless or self.target is not used:
                return replace(sample, dtype=used.dtype)
            wanted = length * min(1.2 * shortfall, 4)


def _near(suspects: np.ndarray) -> np.ndarray:
    """A few of the suspects that are not just the far ends of trajectories that blew up."""
    suspects = suspects[np.isfinite(suspects[..., 0])]
    return suspects[np.abs(suspects).max(axis=1) < 100][:4]


def _correlations(u: np.ndarray) -> np.ndarray:
    """The largest lag-one correlation of a coordinate, and of a coordinate's size, less the noise
    to be expected in the largest of so many."""
    noise, largest = np.sqrt(2 * np.log(u.shape[2]) / u[..., 0].size), []
    for _ in range(2):
        u = u - np.einsum("ctd->d", u) / u[..., 0].size
        pairs = np.einsum("ctd,ctd->d", u[:, 1:], u[:, :-1])
        largest.append(np.max(pairs / (np.einsum("ctd,ctd->d", u[:, 1:], u[:, 1:]) + 1e-30)))
        u = np.abs(u)
    return np.clip(np.array(largest) - noise, 0, 0.9)


def _length(u: np.ndarray, ess: float) -> float:
    """How long chains that start like ``u`` must be. Diagnosing costs as much as sampling a small
    problem, so this aims to pass at the first try."""
    bulk, tail = _correlations(u)
    bulk, tail = (1 + bulk) / (1 - bulk), (1 + tail) / (1 - tail)
    # R-hat exceeds 1 by about (autocorrelation time − 1) / length, give or take its noise.
    for_r_hat = 100 * ((1 + 3 / np.sqrt(len(u))) * max(bulk, tail) - 1)
    return max(1.3 * max(bulk, 1.1 * tail) * ess / len(u), for_r_hat)
