"""A Markov learner in a file. Its counts follow from the symbols, and are not stored."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from vovkjax.online.advance import block_length
from vovkjax.online.journal import Journal
from vovkjax.online.markov import Markov
from vovkjax.online.rules import Scores
from vovkjax.results.storage import archive, losses

_LEDGER = ("predictions", "losses", "weights", "outcomes")


def save(path: archive.FilePath, learner: Markov) -> None:
    columns = learner._journal.view()
    contents = {
        "options": {"alphabet": list(learner.alphabet), "max_order": learner.max_order},
        "state": {"log_weights": learner._state.log_weights},
        "ledger": {name: columns[name] for name in _LEDGER},
    }
    archive.write(path, "markov", contents)


def load(contents: Mapping[str, Any], loss: Any) -> Markov:
    losses.restore({"name": "log"}, loss)
    learner = Markov(contents["options"]["alphabet"], contents["options"]["max_order"])
    learner._state = Scores(contents["state"]["log_weights"])
    learner._journal = Journal(**{name: contents["ledger"][name] for name in _LEDGER})
    codes = contents["ledger"]["outcomes"]
    width = block_length(len(learner.alphabet) * (learner.max_order + 1) // 16 + 1)
    for start in range(0, len(codes), width):
        learner._contexts.absorb(codes[start : start + width])
    return learner
