"""Vovk's Aggregating Algorithm over a continuous model."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from vovkjax import options, scores
from vovkjax.display import card
from vovkjax.errors import DataError, ModelError
from vovkjax.models import columns
from vovkjax.models.model import Model, as_model
from vovkjax.online.continuous.plans import require_possible_guarantee
from vovkjax.online.guarantees import Unplayed
from vovkjax.online.journal import Journal
from vovkjax.online.ledger import Ledger
from vovkjax.results.posterior import Posterior
from vovkjax.results.predictive import Predictive
from vovkjax.results.predictor import Predictor
from vovkjax.target.interop import learning_rate
from vovkjax.target.losses import scores_by_site
from vovkjax.target.programs import one_blas_thread

if TYPE_CHECKING:
    from vovkjax.online.continuous.course import Course


class Aggregator:
    """Learn online: predict each row from the earlier ones, see its outcome, and update.

    Weighted particles follow prior × exp(−eta · summed loss). They predict by their mixture or,
    where eta is too large for that, by Vovk's substitution function. On every sequence of
    outcomes the summed loss is then at most ``ledger.loss_bound``, which is −(log Ẑ)/eta.

    The learner follows the model as it was first traced. A step that must trace it again refuses
    if a global that it reads has changed since.

    Args:
        model: a NumPyro function, a ``Model`` or a ``glm`` with an explicit prior. Or a
            ``Posterior``, to go on from its rows with its model, loss and eta.
        loss: as in ``fit``. By default, log loss.
        eta: the learning rate. By default, the largest that keeps the guarantee.
        particles: their number.
        keep: how many draws to keep for :meth:`averaged`.
        seed: an integer or a JAX key. The same seed and rows give the same numbers, however the
            rows are split between calls.
    """

    def __init__(
        self,
        model: Model | Callable[..., Any] | Posterior,
        *,
        loss: Any = None,
        eta: float | None = None,
        particles: int = 4096,
        keep: int = 0,
        seed: Any = None,
    ) -> None:
        self._eta = None if eta is None else learning_rate(eta)
        self._particles = options.whole("particles", particles, 32, 2**24)
        self._keep = options.whole("keep", keep, 0, 2**24)
        self._seed = int(options.generator(seed).integers(2**63))
        self._course: Course | None = None
        self._ledger: Ledger | None = None
        self._groups = Journal(labels=np.empty(0, object))
        self._earlier_groups: np.ndarray | None = None
        if isinstance(model, Posterior):
            self._model: Model | None = None
            self._loss, self._eta = _inherited(model, loss, self._eta)
        else:
            self._model, self._loss = as_model(model), "log" if loss is None else loss
        given = self._loss.values() if isinstance(self._loss, Mapping) else [self._loss]
        self._scores = frozenset(map(scores.resolve, given))
        self._loss_name = " and ".join(sorted(score.name for score in self._scores))
        if self._eta == 0:
            raise ModelError("eta must be above 0: at 0 the learner would learn nothing.")
        if self._eta is None:
            require_possible_guarantee(self._scores)
        if isinstance(model, Posterior):
            self._course = self._opened(model)
            self._earlier_groups = model._sample.target.bound.groups

    @property
    def eta(self) -> float | None:
        """The learning rate. The default depends on the outcomes, and is None until a row comes."""
        return self._course.plan.eta if self._course else self._eta

    @property
    def log_normalizer(self) -> float:
        """The particles' best estimate of log ∫ exp(−eta · summed loss) d prior.

        It is corrected where a row had to be tempered in, or where mass was found late. The
        ledger's ``loss_bound`` is not, because it accounts for the predictions that were made.
        """
        return self._course.cloud.log_z if self._course else 0.0

    @property
    def ledger(self) -> Ledger:
        """The rounds so far. A comparator maps each site to a value; by default, the minimiser."""
        if self._ledger is None:
            title = f"the Aggregating Algorithm under {self._loss_name} loss"
            if self._course and len(self._course.rounds):
                self._ledger = self._course.ledger(title)
            else:
                empty = dict.fromkeys(("predictions", "losses", "mix_losses"), np.empty(0))
                self._ledger = Ledger(empty, Unplayed(), title=title)
        return self._ledger

    def predict(self, new: Any = None, site: str | None = None) -> Predictive:
        """The forecast for each row of ``new``, from the rows seen so far. It learns nothing.

        ``new`` needs no outcome column. ``site`` is as in ``Posterior.predict``.
        """
        if self._course:
            return self._course.predict(new, site)
        from vovkjax.online.continuous.binding import with_outcomes

        assert self._model is not None
        # These rows fix nothing. The first update will draw the same particles from the prior.
        data = with_outcomes(self._model, new)
        return self._opened(data).predict(new, site)

    def update(self, rows: Any) -> None:
        """Play one row, or several in order. If one is refused, the learner stays as it was."""
        course = self._course
        try:
            if course is None:
                course = self._opened(rows)
            read = course.intake.read(rows)
            labels = self._group_labels(rows, read)
            course.update(read)
        except DataError as error:
            raise DataError(f"From round {len(course.rounds) if course else 0}: {error}") from None
        self._course, self._ledger = course, None
        if labels is not None:
            self._groups.extend(len(labels), labels=labels)

    def run(self, data: Any) -> Ledger:
        """For each row: predict, see the outcome, update. Returns the ledger of all rounds."""
        self.update(data)
        return self.ledger

    def posterior(self) -> Posterior:
        """The posterior of all the rows so far, checked as a fit is. It changes no prediction."""
        if self._course is None:
            raise DataError("The learner has seen no row. Call .update(rows) first.")
        sample = self._course.sample()
        bound = replace(sample.target.bound, groups=self._units(len(self._course.rows)))
        sample = replace(sample, target=replace(sample.target, bound=bound))
        return Posterior(sample, self._course.seed)

    def averaged(self) -> Predictor:
        """The average of all the rounds' mixtures, from ``keep`` draws. It has ``.predict(new)``.

        For independent rows and a convex loss, the average of a learner's n predictors has an
        expected excess risk of at most its expected regret / n. The last one has no such guarantee.
        """
        if not self._keep:
            raise ValueError("No draws were kept. Make the learner with keep=, such as keep=4096.")
        if self._course is None or not len(self._course.rounds):
            raise DataError("The learner has played no round. Call .update(rows) first.")
        return Predictor(self._course.trial(self._course.cloud), self._course.reservoir.z)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file from which ``vovkjax.load`` goes on exactly. The write is atomic."""
        from vovkjax.online.storage.aggregator import save

        save(path, self)

    def __repr__(self) -> str:
        rate = f", eta {self.eta:g}" if self.eta else ""
        played = len(self._course.rounds) if self._course else 0
        return (
            f"<Aggregator: {self._loss_name} loss{rate}, {self._particles} particles, "
            f"{played} rounds>"
        )

    def _repr_html_(self) -> str:
        facts = {"loss": self._loss_name, "eta": self.eta, "particles": self._particles}
        if self._course:
            facts["their ESS"] = round(self._course.cloud.ess)
            facts["log normaliser"] = self.log_normalizer
        return card("Aggregator", facts | dict(self.ledger._facts()))

    def _opened(self, source: Any) -> Course:
        """The course that follows a posterior, or that starts at the first row of some data."""
        # Importing BlackJAX starts JAX's backend.
        from vovkjax.online.continuous.binding import bind
        from vovkjax.online.continuous.course import Course
        from vovkjax.online.continuous.intake import Intake

        with one_blas_thread():
            if self._model is None:
                source._sample.target.require_unchanged()
                bound, start = source._sample.target.bound, (source._sample, source.log_normalizer)
            else:
                bound, start = bind(self._model, source), None
            intake = Intake.of(bound, self._loss)
            rng = np.random.default_rng(self._seed)
            return Course(intake, self._eta, self._particles, self._keep, rng, start)

    def _group_labels(self, data: Any, rows: Mapping[str, np.ndarray]) -> np.ndarray | None:
        if self._model is None or self._model.groups is None:
            return None
        name, table = self._model.groups, columns.Table(data)
        labels = columns.labels(name, table[name])
        if labels.ndim != 1:
            raise DataError(f"The groups column {name!r} needs one label per row.")
        table.height({**rows, name: labels})
        return labels

    def _units(self, n: int) -> np.ndarray | None:
        """Each row's independent unit. After a posterior's own rows, each row is one."""
        if (earlier := self._earlier_groups) is not None:
            return np.append(earlier, earlier.max() + 1 + np.arange(n - len(earlier)))
        codes: dict[Any, int] = {}
        labels = self._groups.view()["labels"]
        return np.array([codes.setdefault(k, len(codes)) for k in labels]) if len(labels) else None


def _inherited(start: Posterior, loss: Any, eta: float | None) -> tuple[Any, float]:
    target = start._sample.target
    other_loss = loss is not None and scores_by_site(loss, target.scores) != target.scores
    if other_loss or eta not in (None, start.eta):
        raise ModelError(
            "A learner that starts from a posterior keeps that posterior's loss, and its eta of "
            f"{start.eta:g}. Leave them out, or fit again with the ones that you want."
        )
    return target.loss, start.eta
