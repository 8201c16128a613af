import numpy as np
import pytest
from scipy.special import softmax

from foerster.population import next_delta, relative_cess, theta_scales


@pytest.mark.parametrize("n", [1, 7, 100])
def test_relative_cess_is_its_formula_at_any_offset(n):
    log_weights, gains = np.random.default_rng(n).normal(size=(2, n))
    weights, increments = softmax(log_weights), np.exp(0.7 * gains)
    expected = (weights @ increments) ** 2 / (weights @ increments**2)
    assert relative_cess(log_weights, gains, 0.7) == pytest.approx(expected)
    assert relative_cess(log_weights - 1e4, gains + 1e5, 0.7) == pytest.approx(expected)


def test_zero_likelihood_costs_its_weight_except_at_a_step_of_zero():
    gains = [0.0, -np.inf, np.nan, 0.0]
    assert relative_cess(np.zeros(4), gains, 1e-9) == pytest.approx(0.5)
    assert relative_cess(np.zeros(4), gains, 0.0) == 1


def test_next_delta_goes_the_rest_of_the_way_when_it_can():
    assert next_delta(np.zeros(3), [0.0, 0.1, -0.1], 0.25, 0.5) == 0.75


@pytest.mark.parametrize("spread", [10.0, 1e6, 1e200])
def test_next_delta_meets_the_target_at_any_scale(spread):
    log_weights, gains = np.random.default_rng(1).normal(size=(2, 500))
    delta = next_delta(log_weights, spread * gains, 0.0, 0.8)
    assert relative_cess(log_weights, spread * gains, delta) == pytest.approx(0.8, rel=1e-6)


def test_next_delta_applies_to_survivors_when_most_particles_are_lost():
    gains = np.append(np.linspace(-50, 0, 100), np.full(900, -np.inf))
    delta = next_delta(np.zeros(1000), gains, 0.0, 0.5)
    assert relative_cess(np.zeros(100), gains[:100], delta) == pytest.approx(0.5, rel=1e-6)


def test_theta_scales():
    thetas = np.array([[1.0, 0, 5, 2], [3, 0, -5, 4]])
    assert theta_scales(thetas, 3.0) == pytest.approx([1.5, 0, 7.5, 1.5])


@pytest.mark.parametrize(
    "call",
    [
        lambda: relative_cess([0.0], [0.0, 1.0], 0.5),
        lambda: relative_cess([0.0], [0.0], -0.5),
        lambda: next_delta([0.0], [0.0], 1.5, 0.5),
        lambda: next_delta([0.0], [0.0], 0.5, 1.0),
        lambda: theta_scales([1.0, 2.0], 1.0),
    ],
)
def test_bad_arguments_are_refused(call):
    with pytest.raises(ValueError, match=r"Expected|must be"):
        call()
