import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import qmix
from qmix import Boxes, Gaussian, StudentT
from tests.support import LAWS, fresh

CASES = json.loads(Path(__file__).with_name("box-mass.json").read_text())


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['family']}-{len(case['loc'])}")
def test_one_factor_boxes_match_their_exact_masses(case):
    factor, skewed = np.array(case["factor"]), case["family"] not in ("Gaussian", "StudentT")
    fields = case["shape"] | ({"skew": case["skew"]} if skewed else {})
    scatter = np.diag(case["psi"]) + np.outer(factor, factor)
    law = getattr(qmix, case["family"])(loc=case["loc"], scatter=scatter, **fields)
    log_mass = law.log_mass(Boxes(case["lower"], case["upper"]), points=4096)
    np.testing.assert_allclose(log_mass, case["log_mass"], atol=0.002 if law.dim <= 5 else 0.01)


@pytest.mark.parametrize("seed", [0, 1])
def test_unlikely_signs_under_a_nearly_singular_scatter_match_quadrature(seed):
    rng = np.random.default_rng(seed)
    angles, noise = rng.uniform(0, np.pi, 12), 10 ** rng.uniform(-2, -1, 12)
    loadings = np.c_[np.cos(angles), np.sin(angles)]
    above = rng.normal(size=(60, 2)) @ loadings.T + 0.15 * rng.normal(size=(60, 12)) > 0

    grid = 5 * np.linspace(-1, 1, 401) ** 3
    weights = np.gradient(grid) * stats.norm.pdf(grid)
    z = np.stack(np.meshgrid(grid, grid), -1).reshape(-1, 2) @ loadings.T / noise
    given = special.log_ndtr(z) @ above.T + special.log_ndtr(-z) @ ~above.T
    expected = np.log(np.outer(weights, weights).ravel() @ np.exp(given))

    law = Gaussian(loc=np.zeros(12), scatter=loadings @ loadings.T + np.diag(noise**2))
    log_mass = law.log_mass(qmix.Quantizer.sign().boxes(above))
    np.testing.assert_allclose(log_mass, expected, atol=0.02)


def standard(dim, loc=0.0):
    return Gaussian(loc=np.full(dim, loc), scatter=np.eye(dim))


HARD = [
    (
        standard(2),
        [[9, 9], [-10, -10], [40, 40]],
        [[10, 10], [-9, -9], [41, 41]],
        [-87.2564332646, -87.2564332646, -1609.21688403],
    ),
    (standard(1), [1], [1 + 2**-40], [-29.1448257556]),
    (standard(1, 1e6), [1e6], [1e6 + 1], [-1.07486232686]),
    (StudentT(loc=0, scatter=1, df=4.5), [2], [np.inf], [-2.91638604977]),
]


@pytest.mark.parametrize("double", [True, False])
@pytest.mark.parametrize(("law", "lower", "upper", "expected"), HARD)
def test_far_tails_and_narrow_cells(law, lower, upper, expected, double):
    with jax.enable_x64(double):
        boxes = Boxes(lower, upper)
        np.testing.assert_allclose(law.log_mass(boxes), expected, rtol=1e-9 if double else 1e-5)
        gradient = jax.grad(lambda law: law.log_mass(boxes).sum())(law)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient))


def test_known_gradients(x64):
    def log_tail(loc, deviation):
        return Gaussian(loc=loc, scatter=deviation**2).log_mass(Boxes([1], [np.inf]))[0]

    np.testing.assert_allclose(jax.grad(log_tail, (0, 1))(0.0, 1.0), 1.52513527616, rtol=1e-9)
    by_df = jax.grad(lambda df: StudentT(loc=0, scatter=1, df=df).log_mass(Boxes([2], [np.inf]))[0])
    assert by_df(4.5) == pytest.approx(-0.129439641415, rel=1e-7)

    boxes = Boxes(np.zeros((1, 30)), np.full((1, 30), 0.6745))
    value, score = jax.value_and_grad(
        lambda loc: Gaussian(loc=loc, scatter=np.eye(30)).log_mass(boxes, points=8)[0]
    )(jnp.zeros(30))
    assert value == pytest.approx(-41.58844, rel=1e-6)
    np.testing.assert_allclose(score, 0.3246674, rtol=1e-6)


@pytest.mark.parametrize("df", [0.5, 1, 3, 30, 1e5])
def test_one_column_of_t_matches_scipy(x64, df):
    lower, upper = np.array([-np.inf, 0.1, 30, 20]), np.array([-1, 0.2, np.inf, 21])
    expected = np.log(stats.t(df).sf(lower) - stats.t(df).sf(upper))
    log_mass = StudentT(loc=0, scatter=1, df=df).log_mass(Boxes(lower, upper))
    np.testing.assert_allclose(log_mass, expected, rtol=1e-6)


def test_the_cells_of_a_quantizer_sum_to_one():
    boxes = qmix.Quantizer([-1, 0, 2]).boxes(np.indices((4, 4)).reshape(2, -1).T)
    for law in LAWS.values():
        assert np.exp(law.log_mass(boxes, points=4096)).sum() == pytest.approx(1, abs=1e-4)


def test_gradients_under_a_plan_match_differences(x64):
    law = fresh("gh")
    boxes = Boxes(
        [[-np.inf, 0], [0.5, 1], [np.nan, -1], [2, 2]],
        [[0, np.inf], [0.5, 2], [np.nan, 0], [2.0001, 5]],
    )
    plan = qmix.make_plan(law, boxes, key=jax.random.key(1), points=32)
    direction = jax.tree.map(lambda leaf: np.full(leaf.shape, 0.3), law)

    @jax.jit
    def along(t):
        moved = jax.tree.map(lambda leaf, step: leaf + t * step, law, direction)
        return moved.log_mass(Boxes(boxes.lower + t / 2, boxes.upper + t / 2), plan).sum()

    assert jax.grad(along)(0.0) == pytest.approx(float(along(1e-5) - along(-1e-5)) / 2e-5, rel=1e-6)


def test_a_location_for_each_row():
    locations, boxes = np.array([[0.0], [3.0]]), Boxes([0, 0], [np.inf, np.inf])
    log_mass = Gaussian(loc=locations, scatter=1).log_mass(boxes)
    np.testing.assert_allclose(log_mass, stats.norm.logcdf([0, 3]), atol=1e-6)


def test_mismatches_are_refused():
    law, boxes = LAWS["gaussian"], Boxes(np.zeros((4, 2)), np.ones((4, 2)))
    with pytest.raises(ValueError, match="2 columns, but the data have 1"):
        law.log_mass(Boxes([0], [1]))
    with pytest.raises(ValueError, match="other data"):
        law.log_mass(boxes.take(slice(2)), qmix.make_plan(law, boxes))
