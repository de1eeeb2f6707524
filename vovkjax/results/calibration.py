"""A chosen learning rate, with the evidence for it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from vovkjax.display import card

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False, repr=False)
class Calibration:
    """What ``calibrate`` returns. ``fit(eta=)`` takes one in place of a number.

    Attributes:
        eta: the chosen learning rate.
        method: ``"sandwich"``, ``"coverage"`` or ``"safebayes"``.
        level: the nominal coverage of the intervals.
        etas: the rates that were tried, in increasing order.
        values: etas × names. Each parameter's coverage, or the summed loss of SafeBayes.
        names: the columns of ``values``.
        notes: anything unusual about how the rate was found.
    """

    eta: float
    method: str
    level: float
    etas: np.ndarray
    values: np.ndarray
    names: list[str]
    notes: tuple[str, ...] = ()

    @property
    def curve(self) -> pd.DataFrame:
        """``values`` as a table, indexed by eta."""
        import pandas as pd

        return pd.DataFrame(self.values, pd.Index(self.etas, name="eta"), self.names)

    def __repr__(self) -> str:
        notes = "".join(f"; {note}" for note in self.notes)
        return f"<Calibration: eta {self.eta:.4g} by {self.method}{notes}>"

    def _repr_html_(self) -> str:
        level = None if self.method == "safebayes" else self.level
        facts = {"eta": self.eta, "method": self.method, "level": level}
        notes = {"notes": "; ".join(self.notes) or None}
        return card("Calibration", facts | notes, self.curve.iloc[:, :12])
