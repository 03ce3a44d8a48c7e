"""The L1 fit, against its optimality conditions and scikit-learn, and under `jit` and `vmap`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.sparse import BCOO
from scipy import stats
from sklearn.linear_model import Lasso

import qmix

SIGN = qmix.Quantizer.sign()
BITS = qmix.Quantizer([-2.0, -1.0, 0.0, 1.0, 2.0])
PENALTY = 15.0


def draw(seed=0):
    rng = np.random.default_rng(seed)
    matrix = (rng.standard_normal((400, 60)) + 0.5) * rng.uniform(0.5, 2, 60)
    return matrix, matrix[:, :4] @ [0.5, -0.5, 0.3, -0.3] + 0.2 + 0.6 * rng.standard_t(4, 400)


def scipy_law(noise):
    loc, scale = noise.loc.item(), noise.scatter.item() ** 0.5
    if isinstance(noise, qmix.Gaussian):
        return stats.norm(loc, scale)
    if isinstance(noise, qmix.StudentT):
        return stats.t(float(noise.df), loc, scale)
    beta, delta, gamma = noise.skew.item() / scale, float(noise.delta), float(noise.gamma)
    return stats.norminvgauss(delta * np.hypot(gamma, beta), delta * beta, loc, delta * scale)


def log_masses(law, boxes, image):
    return np.log(law.cdf(boxes.upper[:, 0] - image) - law.cdf(boxes.lower[:, 0] - image))


def assert_optimal(result, matrix, boxes, tolerance, intercept=True):
    law, image = scipy_law(result.noise), matrix @ result.signal
    density = law.pdf(boxes.lower[:, 0] - image) - law.pdf(boxes.upper[:, 0] - image)
    slope = density / np.exp(log_masses(law, boxes, image))
    gradient, active = slope @ matrix / PENALTY, result.support
    assert result.converged and 0 < len(active) < 60
    np.testing.assert_allclose(gradient[active], np.sign(result.signal[active]), atol=tolerance)
    assert np.abs(gradient).max() < 1 + tolerance
    assert not intercept or abs(slope.sum()) < tolerance * PENALTY
    objective = log_masses(law, boxes, image).sum() - PENALTY * np.abs(result.signal).sum()
    assert result.trace[-1] == pytest.approx(objective, abs=10 * tolerance)
    assert np.diff(result.trace).min() > -1e-9


@pytest.mark.parametrize("quantizer", [SIGN, BITS], ids=["one bit", "six levels"])
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize(
    ("family", "tolerance"),
    [
        (qmix.Gaussian, 1e-6),
        (qmix.Gaussian(loc=0.1, scatter=0.7), 1e-6),
        (qmix.StudentT(loc=0.0, scatter=0.4, df=4.0), 1e-3),
        pytest.param(qmix.StudentT, 1e-3, marks=pytest.mark.slow),
    ],
)
def test_it_meets_its_optimality_conditions(family, tolerance, intercept, quantizer):
    matrix, latent = draw()
    boxes = quantizer.boxes(quantizer(latent))
    result = qmix.recover_sparse(matrix, boxes, family=family, penalty=PENALTY, intercept=intercept)
    assert_optimal(result, matrix, boxes, tolerance, intercept)
    if not isinstance(family, type):
        assert result.noise.scatter == pytest.approx(family.scatter)
        assert intercept or result.noise.loc == pytest.approx(family.loc)
    elif quantizer is SIGN:
        assert "norm undetermined" in result.notes[0] and result.noise.scatter == pytest.approx(1)


@pytest.mark.slow
def test_a_skewed_fit_meets_its_optimality_conditions():
    matrix, latent = draw()
    boxes = BITS.boxes(BITS(latent))
    result = qmix.recover_sparse(matrix, boxes, family=qmix.NormalInverseGaussian, penalty=PENALTY)
    assert_optimal(result, matrix, boxes, 1e-3)
    assert float(result.noise.delta / result.noise.gamma) == pytest.approx(1, abs=1e-4)  # E z


def test_the_learned_scatter_is_a_maximum():
    matrix, latent = draw()
    boxes = BITS.boxes(BITS(latent))
    result = qmix.recover_sparse(matrix, boxes, penalty=PENALTY)
    loc, scale, image = result.intercept, result.noise.scatter.item() ** 0.5, matrix @ result.signal
    values = [log_masses(stats.norm(loc, scale * c), boxes, image).sum() for c in (0.999, 1, 1.001)]
    assert np.argmax(values) == 1


def test_exact_gaussian_measurements_give_the_lasso():
    matrix, latent = draw()
    weights = np.random.default_rng(0).integers(0, 4, 400)
    boxes = qmix.Boxes.exact(latent, weights)
    result = qmix.recover_sparse(matrix, boxes, fixed={"scatter": 2.0}, penalty=PENALTY)
    lasso = Lasso(2 * PENALTY / weights.sum(), tol=1e-12).fit(matrix, latent, weights)
    np.testing.assert_allclose(result.signal, lasso.coef_, atol=1e-7)
    assert result.intercept == pytest.approx(lasso.intercept_, abs=1e-7)


def test_a_huge_penalty_gives_zero_and_a_tiny_one_reaches_the_boundary():
    matrix, latent = draw()
    assert not qmix.recover_sparse(matrix, BITS.boxes(BITS(latent)), penalty=1e6).signal.any()
    with pytest.warns(qmix.FitWarning, match="Raise the penalty"):
        result = qmix.recover_sparse(matrix[:30], qmix.Boxes.exact(latent[:30]), penalty=0.1)
    assert result.status == "boundary" and np.isfinite(result.signal).all()


def test_jit_and_vmap_agree_with_the_host_and_keep_a_status_in_each_lane():
    matrix, latent = draw()

    def recover(matrix, codes, penalty):
        return qmix.recover_sparse(matrix, BITS.boxes(codes), penalty=penalty)

    codes = np.stack([BITS(latent), 5 * SIGN(latent), np.full(400, 5), BITS(latent)])
    penalties = np.array([PENALTY, 25.0, PENALTY, np.nan])
    batch = jax.jit(jax.vmap(recover, (None, 0, 0)))(matrix, codes, penalties)
    assert batch.signal.dtype == jnp.float32 and "shape (4, 60)" in str(batch)
    assert batch.status.tolist() == ["converged"] * 2 + ["not_identified"] * 2
    assert batch.converged.tolist() == [True, True, False, False]
    for lane in 0, 1:
        host = recover(matrix, codes[lane], penalties[lane])
        one = jax.tree.map(lambda leaf, lane=lane: leaf[lane], batch)
        np.testing.assert_allclose(one.signal, host.signal, atol=1e-3)
        np.testing.assert_array_equal(one.support, host.support)
        assert one.status == "converged" and str(one).startswith("Sparse recovery (L1")
    with pytest.raises(ValueError, match="inclusion"):
        _ = batch.support


@pytest.mark.slow
@pytest.mark.parametrize("form", ["pair", "sparse"])
def test_transforms_and_sparse_matrices_work_under_jit(form, x64):
    matrix, latent = draw()
    boxes, noise = SIGN.boxes(SIGN(latent)), qmix.StudentT(loc=0.0, scatter=0.4, df=4.0)

    @jax.jit
    def recover(values, boxes, noise):
        given = (lambda x: values @ x, lambda y: y @ values) if form == "pair" else values
        return qmix.recover_sparse(given, boxes, family=noise, penalty=PENALTY)

    result = recover(matrix if form == "pair" else BCOO.fromdense(matrix), boxes, noise)
    assert_optimal(jax.device_get(result), matrix, boxes, 1e-3)


def test_the_default_says_that_it_cannot_be_traced():
    matrix, latent = draw()
    with pytest.raises(ValueError, match="give penalty=number"):
        jax.jit(qmix.recover_sparse)(matrix, SIGN.boxes(SIGN(latent)))
