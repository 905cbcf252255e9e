"""Whitened coordinates, against an eigendecomposition and by what they are for."""

import jax
import numpy as np
import pytest

import steepest
from steepest.estimators import whitening
from steepest.tasks.policies import network_for
from steepest.tasks.resolve import resolve


def setting(task, shape, rank):
    rng, network = np.random.default_rng(0), network_for(shape, resolve(task))
    x = rng.normal(size=(500, rank)) @ rng.normal(size=(rank, network.input_size)) + 1
    return network, network.initial(rng).params, x.astype(np.float32)


def damped(rows):
    covariance = np.cov(rows.T, bias=True)
    return (covariance / np.diag(covariance).mean() + np.eye(len(covariance))) / 2


@pytest.mark.parametrize("rank", [1, 3])
def test_each_layers_inputs_are_centred_and_decorrelated(rank):
    network, params, x = setting("Pendulum-v1", steepest.MLP((128,)), rank)
    hidden = np.tanh(x @ network.layers(params)[0][0])
    for rows, factor in zip((x, hidden), whitening.factors(network, params, x), strict=True):
        values, vectors = np.linalg.eigh(damped(rows))
        expected = (rows - rows.mean(0)) @ vectors / np.sqrt(values) @ vectors.T
        seen = np.column_stack([rows, np.ones(len(rows))]) @ np.asarray(factor).T
        np.testing.assert_allclose(seen, np.column_stack([expected, np.ones(len(rows))]), atol=5e-3)


@pytest.mark.parametrize(
    ("task", "shape"),
    [
        ("Pendulum-v1", steepest.MLP((5, 200))),
        ("Pendulum-v1", steepest.Bilinear()),
        ("lqr/laplacian", steepest.Linear()),
    ],
)
def test_the_gradient_is_that_of_the_changed_coordinates(task, shape):
    network, params, x = setting(task, shape, 2)
    factors = whitening.factors(network, params, x)

    def loss(params):
        return ((network.forward(jax.numpy, network.layers(params), x) - 1) ** 2).mean()

    expected = jax.grad(lambda step: loss(params + whitening.apply(network, factors, step, back=True)))(0 * params)
    np.testing.assert_allclose(whitening.apply(network, factors, jax.grad(loss)(params)), expected, atol=1e-5)


def test_inputs_that_never_vary_give_finite_steps():
    network, params, x = setting("Pendulum-v1", steepest.MLP((4,)), 1)
    assert all(np.isfinite(factor).all() for factor in whitening.factors(network, params, 0 * x))
