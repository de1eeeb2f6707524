"""Generalized linear models from a formula."""

from __future__ import annotations

import sys
from collections import ChainMap
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from vovkjax.errors import DataError, ModelError
from vovkjax.models.bound import Bound
from vovkjax.models.columns import Table, is_array
from vovkjax.models.default_prior import default_prior
from vovkjax.models.design import Design, fit_design
from vovkjax.models.families import FAMILIES, Family
from vovkjax.models.formula import Term, parse, parse_expression
from vovkjax.models.model import Model
from vovkjax.models.origin import Coded, Origin

__all__ = ["glm"]


def glm(
    formula: str,
    family: str,
    *,
    prior: dist.Distribution | Mapping[str, Any] | None = None,
    offset: str | None = None,
    groups: str | None = None,
) -> Model:
    """A model whose forecast depends on a row x through t = xᵀβ + offset.

    The coefficients are the site ``"beta"``, intercept first, and the outcome is the site ``"y"``.

    Args:
        formula: such as ``"vote ~ age + C(educ)"``, in formulaic's syntax. It is run as Python,
            and may use ``np`` and the caller's functions.
        family: ``"normal"`` (with the site ``"sigma"``), ``"logistic"``, ``"categorical"``,
            ``"poisson"``, ``"geometric"`` (failures before a success of probability sigmoid(t)),
            ``"negative_binomial"`` (with the site ``"concentration"``) or ``"point"``.
        prior: a NumPyro distribution for β, or a mapping from site to a distribution, or to a
            number that fixes the site. The default is weakly informative and scaled to the data.
        offset: a column, or an expression such as ``"np.log(exposure)"``.
        groups: the column that names each row's independent unit.
    """
    if not isinstance(formula, str):
        raise ModelError(f"The formula must be a string such as 'y ~ x'; got {formula!r}.")
    if not isinstance(family, str) or family not in FAMILIES:
        raise ModelError(f"family must be one of {', '.join(FAMILIES)}; got {family!r}.")
    if offset is not None and not isinstance(offset, str):
        raise ModelError("offset must be a string: a column's name, or 'np.log(exposure)'.")
    if offset is not None and family == "categorical":
        raise ModelError("The categorical family has one predictor per class, and takes no offset.")
    outcome, terms = parse(formula)
    if outcome.factors[0] in (factor for term in terms for factor in term.factors):
        raise ModelError(f"The formula {formula!r} has its outcome on both sides of '~'.")
    caller = sys._getframe(1)
    local = {} if caller.f_locals is caller.f_globals else dict(caller.f_locals)
    text = formula + (offset or "")
    scope = ChainMap({name: v for name, v in local.items() if name in text}, caller.f_globals)
    return GLM(formula, family, _checked_priors(prior, FAMILIES[family]), offset, groups, scope)


def _checked_priors(prior: Any, family: Family) -> dict[str, Any]:
    if prior is None:
        return {}
    if not isinstance(prior, dist.Distribution | Mapping):
        raise ModelError(
            "prior must be a NumPyro distribution, or a mapping from site to distribution; "
            f"got {type(prior).__name__}."
        )
    priors = dict(prior) if isinstance(prior, Mapping) else {"beta": prior}
    sites = list(filter(None, ["beta", family.extra]))
    for site, given in priors.items():
        if site not in sites:
            raise ModelError(f"prior names {site!r}, but this family's sites are {sites}.")
        if isinstance(given, dist.Distribution):
            valid = site == "beta" or (given.shape() == () and not given.support(-1e-30))
        else:
            value = np.asarray(given)
            valid = value.dtype.kind in "iuf" and np.isfinite(value).all()
            valid = valid and (site == "beta" or (value.shape == () and value > 0))
        if not valid:
            what = "finite numbers" if site == "beta" else "one positive number"
            raise ModelError(f"The prior of {site!r} must be {what}, or a distribution of such.")
    return priors


def _check_shape(prior: Any, shape: tuple[int, ...], names: Sequence[str]) -> None:
    is_random = isinstance(prior, dist.Distribution)
    given = prior.shape() if is_random else np.shape(prior)
    exact = prior.event_dim if is_random else 0
    pairs = enumerate(zip(given[::-1], shape[::-1], strict=False))
    if len(given) > len(shape) or any(a != b and (a != 1 or i < exact) for i, (a, b) in pairs):
        raise ModelError(
            f"The prior of 'beta' has shape {given}, but the coefficients have shape {shape}, "
            f"for the terms {', '.join(names)}."
        )


def _site(name: str, prior: Any, shape: tuple[int, ...] = ()) -> Any:
    if not isinstance(prior, dist.Distribution):
        return jnp.broadcast_to(jnp.asarray(prior, float), shape)
    batch = shape[: len(shape) - prior.event_dim]
    return numpyro.sample(name, prior.expand(batch).to_event(len(batch)) if batch else prior)


def _regression(family: Family, priors: Mapping[str, Any]) -> Callable[..., None]:
    def regression(
        X: jax.Array,
        y: jax.Array | None = None,
        offset: jax.Array | None = None,
        *,
        beta_loc: Any = None,
        beta_tril: Any = None,
        spread: Any = 1.0,
        leading: tuple[int, ...] = (),
    ) -> None:
        prior = priors.get("beta")
        if prior is None:
            prior = dist.MultivariateNormal(beta_loc, scale_tril=beta_tril)
        beta = _site("beta", prior, (*leading, X.shape[1]))
        t = X @ beta.T if leading else X @ beta
        parameters = [t if offset is None else t + offset]
        if family.extra:
            prior = priors[family.extra] if family.extra in priors else dist.Exponential(1 / spread)
            parameters.append(_site(family.extra, prior))
        numpyro.sample("y", family.forecast(*parameters), obs=y)

    return regression


def _fitted(defaults: Collection[str], designs: Mapping[str, Design]) -> list[str]:
    """What was fitted to the rows: the default priors in use, and terms such as scale(x)."""
    found = []
    examples = {"beta_loc": ("beta", "dist.Normal(0, 1)"), "spread": ("sigma", "1.0")}
    if sites := dict(examples[name] for name in defaults if name in examples):
        given = ", ".join(f"{site!r}: {example}" for site, example in sites.items())
        found.append(
            f"The default prior of {' and '.join(map(repr, sites))} is scaled to the data: "
            f"give vj.glm an explicit one, such as prior={{{given}}}."
        )
    if terms := [term for design in designs.values() for term in design.fitted_terms()]:
        found.append(
            f"The formula fits {', '.join(terms)} to the data: write the numbers in, as in "
            "I((x - 50) / 10), poly(x, 2, raw=True) or "
            "bs(x, knots=[5], lower_bound=0, upper_bound=10)."
        )
    return found


def _take(table: Table, names: Iterable[str]) -> tuple[dict[str, Any], int]:
    data = {name: table[name] for name in names}
    for name, column in data.items():
        if not is_array(column):
            raise DataError(f"Column {name!r} is a single value. For one row, write [{column!r}].")
    return data, table.height(data)


def _single(name: str, values: np.ndarray) -> np.ndarray:
    if values.shape[1:] not in ((), (1,)):
        raise DataError(f"{name!r} has shape {values.shape}; it needs one number per row.")
    return values.reshape(-1)


@dataclass(frozen=True)
class _Encoder:
    """Reads new data as the training data were read. ``designs`` has "y" if it is an expression."""

    family: Family
    inputs: Mapping[str, Sequence[str]]
    designs: Mapping[str, Design]
    names: Mapping[str, str]
    classes: np.ndarray | None

    def rows(self, new: Any, needed: Collection[str]) -> tuple[dict[str, np.ndarray], int]:
        parts = [part for part in self.inputs if part in needed]
        data, n = _take(Table(new), (name for part in parts for name in self.inputs[part]))
        raw = {
            part: self.designs[part].matrix(data, n)
            if part in self.designs
            else data[self.names[part]]
            for part in parts
        }
        return self.finish(raw), n

    def finish(self, raw: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Encode the outcome, and make vectors of it and of the offset."""
        rows = {**raw, "y": self.outcome("y", raw["y"])} if "y" in raw else raw
        return {k: v if k == "X" else _single(self.names[k], v) for k, v in rows.items()}

    def outcome(self, site: str, y: Any) -> np.ndarray:
        return self.family.encode(self.names["y"], y, self.classes)

    def data(self, rows: Mapping[str, np.ndarray], order: Sequence[str]) -> dict[str, Any]:
        """The training columns, from the training rows. A ``.`` depends on their ``order``."""
        found: dict[str, Any] = {}
        for part, design in self.designs.items():
            found = design.data(rows[part]) | found | dict(design.kept)
        if "y" not in self.designs and self.names["y"] not in found:
            y, classes = rows["y"], self.classes
            found[self.names["y"]] = y if classes is None else Coded.of(y, classes, False)
        return {name: found[name] for name in order}


class GLM(Model):
    """What ``glm`` returns. Its function takes the design matrix ``X``, ``y`` and ``offset``."""

    def __init__(
        self,
        formula: str,
        family: str,
        priors: Mapping[str, Any],
        offset: str | None,
        groups: str | None,
        scope: Mapping[str, Any],
    ) -> None:
        super().__init__(_regression(FAMILIES[family], priors), groups=groups)
        self.formula = formula
        self.family = family
        self.priors = priors
        self.offset = offset
        self._scope = scope

    def __repr__(self) -> str:
        return f"glm({self.formula!r}, {self.family!r})"

    @property
    def _description(self) -> dict[str, Any]:
        options = {"family": self.family, "offset": self.offset, "groups": self.groups}
        return {"formula": self.formula, **options}

    def _terms(self, table: Table) -> dict[str, dict[Term, list[str]]]:
        """For "X", "y" and "offset": their terms, each with the columns that it reads."""

        def reads(*terms: Term) -> dict[Term, list[str]]:
            return {
                term: [name for f in term.factors for name in f.columns(table.names, self._scope)]
                for term in terms
            }

        outcome, terms = parse(self.formula)
        parts = {"y": reads(outcome)}
        if self.offset is not None:
            parts["offset"] = reads(parse_expression(self.offset, table.names))
        if "." in self.formula:
            taken = {name for part in parts.values() for names in part.values() for name in names}
            free = (name for name in table.names if name not in taken and name != self.groups)
            terms = parse(self.formula, tuple(name for name in free if isinstance(name, str)))[1]
        return {"X": reads(*terms), **parts}

    def bind(self, data: Any) -> Bound:
        """Build the design matrix, and scale the default prior to it."""
        table, family = Table(data), FAMILIES[self.family]
        terms = self._terms(table)
        inputs = {k: [name for names in v.values() for name in names] for k, v in terms.items()}
        used, n = _take(table, (name for names in inputs.values() for name in names))
        single = {part: next(iter(terms[part])).factors[0] for part in terms if part != "X"}
        names = {part: factor.column or factor.expr for part, factor in single.items()}
        designs, raw = {}, {}
        for part in terms:
            if part == "y" and single[part].column:
                raw[part] = used[names[part]]
            else:
                designs[part], raw[part] = fit_design(terms[part], used, n, self._scope)
        design = designs["X"]
        if not design.names:
            raise ModelError(f"The formula {self.formula!r} has no term, not even an intercept.")
        classes = family.classes(names["y"], raw["y"])
        encoder = _Encoder(family, inputs, designs, names, classes)
        rows = encoder.finish(raw)

        labels: dict[str, list[Any]] = {"term": design.names}
        if classes is not None and family.outcome == "class":
            labels = {"class": classes[1:].tolist(), **labels}
        shape = tuple(map(len, labels.values()))
        defaults = [] if "beta" in self.priors else ["beta_loc", "beta_tril"]
        if family.extra == "sigma" and "sigma" not in self.priors:
            defaults.append("spread")
        if "beta" in self.priors:
            _check_shape(self.priors["beta"], shape, design.names)
        constants = {}
        if defaults:
            scaled = default_prior(family, design, rows["X"], rows["y"], rows.get("offset"))
            constants = {name: scaled[name] for name in defaults}
        order = [name for name in table.names if name in used]
        return Bound(
            fn=self.fn,
            rows=rows,
            constants=constants,
            static={"leading": shape[:-1]},
            encode=encoder.rows,
            encode_outcome=encoder.outcome,
            groups=self._units(table, used),
            labels={"beta": labels},
            classes={} if classes is None else {"y": classes},
            columns=names,
            fitted=partial(_fitted, defaults, designs),
            origin=Origin(self._description, lambda _: encoder.data(rows, order), dict(rows)),
        )
