"""Example data and generators. CREDITS.md, beside this file, says where each comes from."""

from __future__ import annotations

from importlib.resources import files
from typing import TYPE_CHECKING

from vovkjax.datasets.digits import Digits, handwritten_digits, mixed_digits, typed_digits
from vovkjax.datasets.sample import Sample
from vovkjax.datasets.synthetic import hard_logistic, hidden_variable, wrong_model

if TYPE_CHECKING:
    import pandas as pd

__all__ = [
    "Digits",
    "Sample",
    "anes96",
    "handwritten_digits",
    "hard_logistic",
    "hidden_variable",
    "mixed_digits",
    "typed_digits",
    "wrong_model",
]


def anes96() -> pd.DataFrame:
    """944 respondents to the American National Election Study of 1996 (public domain).

    Columns, all integers:
        vote: expected vote, 0 for Clinton and 1 for Dole.
        PID: party identification, from 0 (strong Democrat) to 6 (strong Republican).
        selfLR, ClinLR, DoleLR: where the respondent places themself, Clinton and Dole, from
            1 (extremely liberal) to 7 (extremely conservative).
        age: in years.
        educ: from 1 (eight grades or fewer) to 7 (PhD).
        income: household bracket, from 1 (under $3,000) to 24 ($105,000 and over).
        TVnews: times a week that the respondent watches the news.
        popul: population of the census place, in thousands.
    """
    import pandas as pd

    with files(__name__).joinpath("anes96.csv").open("rb") as file:
        return pd.read_csv(file)
