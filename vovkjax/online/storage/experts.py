"""Experts in a file."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from vovkjax.online.advice import Layout
from vovkjax.online.checks import admit
from vovkjax.online.custom import Custom
from vovkjax.online.experts import Experts
from vovkjax.online.journal import Journal
from vovkjax.online.play import Setup, set_up, targets
from vovkjax.online.rules import Lags, Regrets, Scores
from vovkjax.results.storage import archive, losses, marks
from vovkjax.results.storage.problem import mismatch

# These are the file's names. Those of a state are in the order of its fields.
_OPTIONS = ("rule", "eta", "bounds", "share", "delay", "classes", "grid")
_LAYOUT = ("kind", "experts", "entries", "flat", "names")
_LEDGER = ("predictions", "losses", "mix_losses", "weights", "advice", "outcomes")
_STATES: dict[type, tuple[str, ...]] = {
    Scores: ("log_weights",),
    Lags: ("lags", "gap", "rounds"),
    Regrets: ("regrets", "squares", "largest"),
}
_MARKED = 16  # rounds


def save(path: archive.FilePath, learner: Experts) -> None:
    options, setup, history = learner._options, learner._setup, learner._history
    contents = {
        "loss": losses.describe(options.score),
        "options": {name: getattr(options, name) for name in (*_OPTIONS, "prior", "names")},
    }
    if setup is not None:
        columns = learner._journal.view()
        contents |= {
            "advice": {name: getattr(setup.layout, name) for name in _LAYOUT},
            "rule": {"prior": setup.rule.prior[:, 0], "eta": learner.eta, "classes": setup.classes},
            "state": dict(zip(_STATES[type(history)], history, strict=True)),
            "ledger": {name: columns[name] for name in _LEDGER},
            "marks": {"losses": _marks(setup, columns)},
        }
    archive.write(path, "experts", contents)


def load(contents: Mapping[str, Any], loss: Any) -> Experts:
    saved = contents["options"]
    loss = losses.restore(contents["loss"], loss)
    learner = Experts(loss=loss, **{name: saved[name] for name in _OPTIONS})
    # A prior that is normalised a second time changes in its last bits.
    options = learner._options = learner._options._replace(
        prior=saved["prior"], names=saved["names"]
    )
    if "state" not in contents:
        return learner
    rule, columns = contents["rule"], contents["ledger"]
    layout = Layout(**{name: contents["advice"][name] for name in _LAYOUT})
    settled = options._replace(prior=rule["prior"], names=None, eta=rule["eta"])
    setup = set_up(settled, layout)._replace(options=options, classes=rule["classes"])
    if setup.game is None:
        first = _rounds(setup, columns, np.arange(1))
        setup = setup._replace(game=Custom(options.score, *first))
    was = contents["marks"]["losses"]
    if not marks.close(was, _marks(setup, columns), np.abs(was[np.isfinite(was)]).max(initial=0)):
        raise mismatch(f"the loss {options.score.name} gives the saved advice other values")
    kind = type(setup.rule.start())
    learner._setup = setup
    learner._history = kind(*(contents["state"][name] for name in _STATES[kind]))
    learner._journal = Journal(**{name: columns[name] for name in _LEDGER})
    return learner


def _rounds(
    setup: Setup, columns: Mapping[str, np.ndarray], index: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Some rounds' advice and outcomes, as a game takes them."""
    with np.errstate(all="ignore"):
        advice = admit(columns["advice"][index], setup.layout, setup.options, 0)[0]
    return advice, targets(setup, columns["outcomes"][index])


def _marks(setup: Setup, columns: Mapping[str, np.ndarray]) -> np.ndarray:
    """The experts' losses in a few rounds, by which a custom loss is recognised."""
    assert setup.game is not None
    index = marks.spread(len(columns["outcomes"]), _MARKED)
    with np.errstate(all="ignore"):
        return setup.game.loss(*_rounds(setup, columns, index))
