"""Bernoulli and categorical components."""

from __future__ import annotations

import numpy as np

from vovkjax.results.mixture.host.base import Host


def _complement(logits: np.ndarray) -> np.ndarray:
    """1 / (1 + eᵗ)."""
    values = np.exp(logits)
    values += 1
    return np.divide(1, values, out=values)


class BernoulliLogits(Host):
    def means(self) -> np.ndarray:
        return _complement(-self.get("logits"))

    def probs(self) -> np.ndarray:
        logits = self.get("logits")
        zero = np.minimum(_complement(logits) @ self.weights, 1)
        one = 1 - zero
        if (rare := one < 1e-2).any():  # the difference has lost their last digits
            one[rare] = _complement(-logits[rare]) @ self.weights
        return np.stack([zero, one], axis=1)


class BernoulliProbs(Host):
    @property
    def valid(self) -> bool:
        return bool(self.means().min() >= 0 and self.means().max() <= 1)

    def means(self) -> np.ndarray:
        return self.get("probs")

    def probs(self) -> np.ndarray:
        return np.stack([(1 - self.means()) @ self.weights, self.means() @ self.weights], axis=1)


class CategoricalLogits(Host):
    def _odds(self) -> tuple[np.ndarray, np.ndarray]:
        """Lanes × classes × components, and their sum over the classes."""
        logits = self.get("logits", 1)
        odds, first = np.empty_like(logits), int(not logits[:, 0].any())
        odds[:, :first] = 1  # A reference class needs no exponential.
        np.exp(logits[:, first:], out=odds[:, first:])
        total = odds.sum(axis=1)
        if not 1e-3 < total.min() <= total.max() < 1e150:
            odds = np.exp(logits - logits.max(axis=1, keepdims=True))
            total = odds.sum(axis=1)
        return odds, total

    def means(self) -> np.ndarray:
        odds, total = self._odds()
        return np.arange(odds.shape[1], dtype=float) @ odds / total

    def probs(self) -> np.ndarray:
        odds, total = self._odds()
        return (odds @ np.divide(self.weights, total, out=total)[..., None])[..., 0]
