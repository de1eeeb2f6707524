"""A demonstration: one model of the 1996 US presidential vote, under two scoring rules."""

from __future__ import annotations

import numpy as np

import vovkjax as vj
from vovkjax.datasets import anes96

FORMULA = "vote ~ selfLR + ClinLR + DoleLR + age + educ + income"

# Credible intervals have about the right width at eta = d / tr(H⁻¹J), with H the mean Hessian of
# the loss and J the covariance of its gradient. For the Brier loss on the training rows it is 2.08.
ETAS = {"log": 1.0, "brier": 2.0}


def main() -> None:
    voters = anes96()
    held_out = np.arange(len(voters)) % 4 == 0
    train, test = voters[~held_out], voters[held_out]
    print(f"American National Election Study, 1996: {len(train)} rows to fit, {len(test)} held out")
    print(f"Logistic model: {FORMULA}")

    model = vj.glm(FORMULA, family="logistic")
    y = test["vote"].to_numpy()
    given = np.where(y == 1, train["vote"].mean(), 1 - train["vote"].mean())
    scores = {"constant forecast": [-np.log(given).mean(), ((1 - given) ** 2).mean()]}
    for loss, eta in ETAS.items():
        post = vj.fit(model, train, loss=loss, eta=eta, seed=0)
        why = "ordinary Bayes" if loss == "log" else "fixed here, near the sandwich rule's value"
        print(f"\nPosterior under {loss} loss, eta = {eta:g} ({why})")
        print(post.summary().to_string(float_format="{:.3f}".format))
        forecast = post.predict(test)
        scores[f"{loss} posterior"] = [forecast.score(y, rule).mean() for rule in ETAS]

    print(f"\nMean held-out loss (lower is better)\n{'':20}{'log':>8}{'brier':>8}")
    for name, (log, brier) in scores.items():
        print(f"{name:20}{log:8.4f}{brier:8.4f}")


if __name__ == "__main__":
    main()
