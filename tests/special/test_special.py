import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

from qmix.special import normal
from qmix.special.gig import log_bessel_k

mpmath.mp.dps = 60
draw = jax.jit(normal.truncated_draw)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-6), (np.float64, 1e-13)])
def test_tail_functions_match_scipy(x64, dtype, tolerance):
    x = np.concatenate([np.linspace(0, 40, 500), np.logspace(2, 12, 50)]).astype(dtype)
    ratio = special.erfcx(x.astype(float) / np.sqrt(2)) * np.sqrt(np.pi / 2)
    np.testing.assert_allclose(jax.jit(normal.mills_ratio)(x), ratio, rtol=tolerance)
    log_tail = special.log_ndtr(-x.astype(float)).astype(dtype)
    quantile = jax.jit(normal.upper_quantile)(log_tail)
    np.testing.assert_allclose(quantile, x, rtol=tolerance, atol=tolerance)


def tail(x):
    return mpmath.erfc(x / mpmath.sqrt(2)) / 2


def mass(a, b):
    return tail(a) - tail(b) if a + b > 0 else tail(-b) - tail(-a)


@given(lower=st.floats(-60, 60), log_width=st.floats(-12, 2), u=st.floats(0.001, 0.999))
def test_a_draw_is_the_quantile_of_its_interval(lower, log_width, u):
    width = 10.0**log_width
    a, b = mpmath.mpf(lower), mpmath.mpf(lower) + width
    for dtype, tolerance in ((np.float64, 1e-9), (np.float32, 2e-5)):
        with jax.enable_x64(True):
            result = draw(*map(dtype, (lower, lower + width, width)), False, dtype(u))
        assert float(result.log_mass) == pytest.approx(
            float(mpmath.log(mass(a, b))), rel=tolerance, abs=tolerance
        )
        reach = tolerance * max(1, abs(lower))
        value = mpmath.mpf(float(result.value))
        assert mass(a, value - reach) <= u * mass(a, b) <= mass(a, value + reach)


@given(lower=st.floats(-30, 30), log_width=st.floats(-5, 1.5), u=st.floats(0.01, 0.99))
def test_slopes_are_the_derivatives(lower, log_width, u):
    with jax.enable_x64(True):
        point = np.array([lower, lower + 10.0**log_width])
        result, jacobian = draw(*point, point[1] - point[0], False, u), _jacobian(point, u)
    for slopes, (by_lower, by_upper) in zip(result[2:], np.asarray(jacobian)):
        expected = [by_lower + by_upper, point @ [by_lower, by_upper], by_upper]
        np.testing.assert_allclose(np.array(slopes), expected, rtol=1e-5, atol=1e-5)


@jax.jit
@jax.jacfwd
def _jacobian(point, u):
    return jnp.stack(normal.truncated_draw(*point, point[1] - point[0], jnp.array(False), u)[:2])


@pytest.mark.parametrize(("order", "x"), [(1, 1000), (200, 0.5), (0, 1e-6), (-30, 3), (0.5, 1e4)])
def test_log_bessel_k_and_its_derivative_in_the_order(x64, order, x):
    value, slope = jax.jit(jax.value_and_grad(log_bessel_k))(float(order), float(x))
    assert value == pytest.approx(float(mpmath.log(mpmath.besselk(order, x))), rel=1e-11)
    expected = mpmath.diff(lambda v: mpmath.log(mpmath.besselk(v, x)), order, h=mpmath.mpf("1e-15"))
    assert slope == pytest.approx(float(expected), rel=1e-8, abs=1e-9)
