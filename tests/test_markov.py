"""The mixture of Markov chains, against closed forms for each order's probability."""

from collections import Counter, defaultdict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import gammaln, logsumexp, softmax

import vovkjax as vj


def counts(symbols, order):
    found = defaultdict(Counter)
    for t in range(order, len(symbols)):
        found[tuple(symbols[t - order : t])][symbols[t]] += 1
    return [np.array(list(followers.values())) for followers in found.values()]


def log_probability(symbols, order, size):
    """Dirichlet(½)-multinomial in each context, and uniform for the first symbols."""
    total = -min(order, len(symbols)) * np.log(size)
    for n in counts(symbols, order):
        total += (gammaln(n + 0.5) - gammaln(0.5)).sum()
        total += gammaln(size / 2) - gammaln(n.sum() + size / 2)
    return total


def least_loss(symbols, order):
    return -sum((n * np.log(n / n.sum())).sum() for n in counts(symbols, order))


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.integers(1, 4), st.integers(0, 6), st.lists(st.lists(st.integers(0, 11), max_size=12)))
def test_exact_however_the_sequence_is_cut(size, depth, pieces):
    learner, symbols = vj.Markov(size, depth), []
    for piece in pieces:
        piece = [symbol % size for symbol in piece]
        forecast, ledger = learner.predict(), learner.run(piece)
        if piece:
            assert_allclose(ledger.predictions[len(symbols)], forecast)
        symbols += piece
    ledger = learner.ledger
    prior = np.array([1 / ((k + 1) * (k + 2)) for k in range(depth + 1)])
    joint = np.log(prior / prior.sum()) + [
        log_probability(symbols, k, size) for k in range(depth + 1)
    ]
    assert ledger.total == pytest.approx(-logsumexp(joint), abs=1e-9)
    assert_allclose(learner.weights, softmax(joint))
    assert_allclose(np.exp(-ledger.losses), ledger.predictions[np.arange(len(symbols)), symbols])
    for order in range(depth + 1):
        found = ledger.compare(order)
        assert found.regret == pytest.approx(ledger.total - least_loss(symbols, order), abs=1e-9)
        assert found.regret <= found.bound and (found.regrets <= found.bounds + 1e-9).all()


def test_a_binary_chain_of_order_four():
    rng, n = np.random.default_rng(0), 2**14
    chances, symbols, context = rng.uniform(0.1, 0.9, 16), [], 0
    for u in rng.random(n):
        symbols.append(int(u < chances[context]))
        context = (2 * context + symbols[-1]) % 16
    learner = vj.Markov(2, 8)
    ledger = learner.run(np.array(symbols))
    assert learner.weights[4] > 0.99
    assert ledger.regret() == pytest.approx(ledger.total - least_loss(symbols, 4))
    published = 8 * np.log(n / 16) + 16 * np.log(2) + 4 * np.log(2) + np.log(30)
    assert 0 < ledger.regret() <= ledger.regret_bound <= published


@pytest.mark.parametrize("choose", [np.argmin, np.argmax])
def test_the_least_and_the_most_expected_sequences(choose):
    learner = vj.Markov("abc", 3)
    for _ in range(400):
        learner.update("abc"[choose(learner.predict())])
    assert all(found.regret <= found.bound for found in map(learner.ledger.compare, range(4)))


def test_alphabets():
    expected = vj.Markov(2, 70).run([0, 1, 1, 0, 1] * 20).losses
    for alphabet, symbols in [
        ("ab", "abbab" * 20),
        (["rain", "sun"], np.array(["rain", "sun", "sun", "rain", "sun"] * 20)),
        ([False, True], iter([False, True, True, False, True] * 20)),
        (b"ab", b"abbab" * 20),
    ]:
        assert_allclose(vj.Markov(alphabet, 70).run(symbols).losses, expected)


def test_an_unknown_symbol_changes_nothing():
    learner = vj.Markov("ab", 2)
    before = learner.run("abba")
    with pytest.raises(vj.DataError, match="round 6 .*'c'"):
        learner.run("abc")
    assert learner.run("b").total == pytest.approx(vj.Markov("ab", 2).run("abbab").total)
    assert len(before) == 4 and "weight[order 2]" in before.to_frame()
    for alphabet, order in ("aa", 1), (0, 1), ("ab", -1), ("ab", 1.5), (2.5, 1):
        with pytest.raises(ValueError, match="alphabet|max_order"):
            vj.Markov(alphabet, order)
