"""Whitened coordinates, against an eigendecomposition and by what they are for."""

import jax
import numpy as np
import pytest

from steepest.estimators import whitening


def correlated(size, rank):
    rng = np.random.default_rng(0)
    return (rng.normal(size=(500, rank)) @ rng.normal(size=(rank, size)) + 1).astype(np.float32)


@pytest.mark.parametrize(("size", "rank", "damping"), [(3, 1, 1.0), (96, 20, 0.3), (256, 1, 0.3)])
def test_inputs_are_centred_and_decorrelated(size, rank, damping):
    rows = correlated(size, rank)
    covariance = np.cov(rows.T, bias=True)
    values, vectors = np.linalg.eigh(covariance / np.diag(covariance).mean())
    mean, matrix = whitening.factor(rows, damping)
    np.testing.assert_allclose(mean[0], rows.mean(0), atol=1e-5)
    np.testing.assert_allclose(matrix, vectors / np.sqrt((values + damping) / (1 + damping)) @ vectors.T, atol=5e-3)


@pytest.mark.parametrize(("size", "biased"), [(5, True), (5, False), (300, True)])
def test_a_step_is_that_of_a_layer_which_sees_whitened_inputs(size, biased):
    rows, rng = correlated(size, 2), np.random.default_rng(1)
    factor = whitening.factor(rows, 1.0, biased)
    white = np.asarray(factor.times((rows - factor.mean).T)).T
    layer = [(rng.normal(size=(size, 2)) / size, rng.normal(size=(1, 2)) if biased else None)]

    def loss(layers, x):
        ((matrix, bias),) = layers
        return ((x @ matrix + (bias if biased else 0) - 1) ** 2).mean()

    own = whitening.pushed([factor], layer)
    assert loss(own, rows) == pytest.approx(loss(layer, white), rel=1e-4)
    found, expected = whitening.pulled([factor], jax.grad(loss)(own, rows)), jax.grad(loss)(layer, white)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), found, expected)


def test_inputs_that_never_vary_change_nothing_for_the_others():
    rows = correlated(6, 3)
    padded = whitening.factor(np.pad(rows, ((0, 0), (0, 40))), 0.3).matrix
    np.testing.assert_allclose(padded[:6, :6], whitening.factor(rows, 0.3).matrix, atol=1e-3)
    assert np.isfinite(whitening.factor(0 * rows, 0.3).matrix).all()
