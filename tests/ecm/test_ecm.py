import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qmix
from tests.support import LAWS, SCATTER, simulate

START = qmix.Gaussian(loc=np.zeros(2), scatter=np.eye(2))


def test_one_step_on_exact_rows_gives_the_sample_moments(x64):
    x = simulate(LAWS["gaussian"], 50) / 100
    data = qmix.Boxes.exact(x)
    model, log_likelihood = qmix.ecm_step(START, data, qmix.make_plan(START, data))
    np.testing.assert_allclose(model.loc, x.mean(0))
    np.testing.assert_allclose(model.scatter, np.cov(x.T, bias=True))
    assert log_likelihood == pytest.approx(-50 * np.log(2 * np.pi) - (x**2).sum() / 2)


def counted(law, rows=4000):
    codes, counts = np.unique(
        np.digitize(simulate(law, rows), np.arange(-4, 5)), axis=0, return_counts=True
    )
    grid = np.indices((10, 10)).reshape(2, -1).T
    return qmix.Quantizer(np.arange(-4, 5)).boxes(grid, np.bincount(codes @ [10, 1], counts, 100))


@pytest.mark.parametrize("name", LAWS)
def test_ecm_under_squarem_reaches_the_maximum_that_fit_does(x64, name):
    law, data = LAWS[name], counted(LAWS[name])
    solution = qmix.solve(
        law, data, qmix.make_plan(law, data, points=512), solver=qmix.Squarem(1e-6, 1e-6)
    )
    result = qmix.fit(type(law), data)
    assert solution.converged and result.converged
    for field, value in vars(solution.model).items():
        assert (
            np.abs(value - getattr(result.model, field)) < 0.1 * getattr(result.stderr, field)
        ).all()


@pytest.mark.parametrize("name", ["gaussian", "skew-t", "gh"])
def test_plain_ecm_does_not_lower_the_likelihood(name):
    model, data = LAWS[name], counted(LAWS["nig"])
    model = jax.tree.map(lambda leaf: jnp.asarray(1.5 * leaf), model)
    plan, trace = qmix.make_plan(model, data, points=256), []
    for _ in range(25):
        model, log_likelihood = qmix.ecm_step(model, data, plan)
        trace.append(float(log_likelihood))
    assert np.diff(trace).min() > -0.01 and trace[-1] > trace[0] + 50
    assert model.scatter.dtype == np.float32


def test_one_bit_problems_under_jit_and_vmap_have_the_arcsine_solution():
    x = np.stack(
        [simulate(LAWS["gaussian"], 200, seed) - LAWS["gaussian"].loc for seed in range(3)]
    )
    traces = []

    @jax.jit
    @jax.vmap
    def solve(x, key):
        traces.append(1)
        sign = qmix.Quantizer.sign()
        return qmix.solve(START, sign.boxes(sign(x)), fixed=("loc",), key=key, points=64)

    solution = solve(x, jax.random.split(jax.random.key(0), 3))
    solve(x + 1, jax.random.split(jax.random.key(1), 3))
    assert solution.converged.all() and len(traces) == 1
    np.testing.assert_array_equal(solution.model.scatter[:, 0, 0], 1)
    np.testing.assert_allclose(
        solution.model.scatter[:, 0, 1], np.sin(np.pi / 2 * np.sign(x).prod(-1).mean(1)), atol=2e-3
    )


def test_thresholds_coefficients_and_masks_agree_with_fit(x64):
    rng = np.random.default_rng(0)
    covariates = rng.normal(size=(300, 2))
    latent = covariates @ [[0.5, 0], [-0.3, 0.4]] + rng.multivariate_normal([0, 0], SCATTER, 300)
    data = qmix.Ordinal(np.digitize(latent, [-1, 0.5])).with_covariates(covariates)
    start = qmix.Parameters(START, np.zeros((2, 2)), [[-0.5, 0.5]] * 2)
    mask = np.array([[False, True], [False, False]])
    model = qmix.solve(
        start, data, qmix.make_plan(start, data, points=256), fixed={"coef": mask}
    ).model
    result = qmix.fit(qmix.Gaussian, data, fixed={"coef": np.where(mask, 0, np.nan)})
    assert model.coef[0, 1] == result.coef[0, 1] == 0
    np.testing.assert_allclose(model.coef, result.coef, atol=2e-3)
    np.testing.assert_allclose(model.thresholds, result.thresholds, atol=2e-3)
    np.testing.assert_allclose(model.family.scatter, result.model.scatter, atol=2e-3)


def test_an_unfinished_solve_says_so_and_has_no_gradient():
    x = simulate(LAWS["t"], 40)

    def estimate(weights):
        solution = qmix.solve(LAWS["t"], qmix.Boxes.exact(x, weights), fixed=("df",), max_steps=2)
        return solution.model.loc[0], solution.converged

    (value, converged), gradient = jax.value_and_grad(estimate, has_aux=True)(jnp.ones(40))
    assert np.isfinite(value) and not converged and np.isnan(gradient).all()


def test_an_unknown_name_is_refused():
    data = qmix.Boxes.exact(np.eye(2))
    with pytest.raises(ValueError, match=r"'df'.*loc, scatter"):
        qmix.solve(START, data, fixed=("df",))
