"""A demonstration: one model of the 1996 US presidential vote, under two scoring rules."""

from __future__ import annotations

import numpy as np

import vovkjax as vj
from vovkjax.datasets import anes96

FORMULA = "vote ~ selfLR + ClinLR + DoleLR + age + educ + income"
LOSSES = ("log", "brier")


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
    for loss in LOSSES:
        post = vj.fit(model, train, loss=loss, seed=0)
        why = f"by the {post.calibration.method} rule" if post.calibration else "ordinary Bayes"
        print(f"\nPosterior under {loss} loss, eta = {post.eta:.3g} ({why})")
        print(post.summary().to_string(float_format="{:.3f}".format))
        check = vj.laplace.check(post)
        print(
            f"Verdict: {check.verdict} (total variation {check.tv:.3f} ± {check.tv_se:.3f}). "
            f"95% intervals cover {check.coverage.min():.0%} to {check.coverage.max():.0%}."
        )
        forecast = post.predict(test)
        scores[f"{loss} posterior"] = [forecast.score(y, rule).mean() for rule in LOSSES]

    print(f"\nMean held-out loss (lower is better)\n{'':20}{'log':>8}{'brier':>8}")
    for name, (log, brier) in scores.items():
        print(f"{name:20}{log:8.4f}{brier:8.4f}")


if __name__ == "__main__":
    main()
