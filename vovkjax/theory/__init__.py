"""Regret bounds, risk bounds and lower bounds, as plain functions of numbers.

Logarithms are natural, and only code lengths are in bits. Each function checks the conditions that
its arguments show, and its docstring states the rest.
"""

from vovkjax.theory.codes import (
    code_length,
    compression_bound,
    counting_bound,
    luckiness_cost,
    luckiness_log_z,
    order_prior,
)
from vovkjax.theory.oracle import complexity, fast_oracle_bound, oracle_bound, oracle_eta
from vovkjax.theory.proper import Linearity, linearity, proper_lower_bound, proper_rate
from vovkjax.theory.regret import (
    adahedge_regret,
    ball_regret,
    countable_regret,
    fixed_share_regret,
    hedge_eta,
    hedge_regret,
    loss_bound,
    markov_regret,
    normal_prior_regret,
    online_to_batch,
)
from vovkjax.theory.risk import (
    bernoulli_kl,
    bernoulli_kl_inverse,
    catoni_bound,
    certificate_bound,
    maurer_bound,
    occam_bound,
    posterior_kl,
)

__all__ = [
    "Linearity",
    "adahedge_regret",
    "ball_regret",
    "bernoulli_kl",
    "bernoulli_kl_inverse",
    "catoni_bound",
    "certificate_bound",
    "code_length",
    "complexity",
    "compression_bound",
    "countable_regret",
    "counting_bound",
    "fast_oracle_bound",
    "fixed_share_regret",
    "hedge_eta",
    "hedge_regret",
    "linearity",
    "loss_bound",
    "luckiness_cost",
    "luckiness_log_z",
    "markov_regret",
    "maurer_bound",
    "normal_prior_regret",
    "occam_bound",
    "online_to_batch",
    "oracle_bound",
    "oracle_eta",
    "order_prior",
    "posterior_kl",
    "proper_lower_bound",
    "proper_rate",
]
