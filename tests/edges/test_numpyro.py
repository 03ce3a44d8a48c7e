import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import paramax
import pytest
from numpyro.infer import SVI, Predictive, Trace_ELBO, autoguide, log_likelihood
from scipy import stats

import qmix
from qmix import numpyro as qdist
from tests.support import LAWS, LOC, SCATTER, fresh, simulate

QUANTIZER = qmix.Quantizer([-1.0, 0.0, 1.0])


@pytest.mark.parametrize("name", LAWS)
def test_each_family_is_a_distribution(name):
    law = fresh(name)
    wrapped = getattr(qdist, type(law).__name__)(**vars(law), validate_args=True)
    x = simulate(law, 6).reshape(2, 3, 2)
    found = jax.jit(lambda wrapped: wrapped.log_prob(x))(wrapped)
    np.testing.assert_allclose(found, law.log_prob(x), rtol=1e-5)
    assert (wrapped.batch_shape, wrapped.event_shape) == ((), (2,))


def test_scalar_events_broadcast_over_every_parameter():
    loc, scatter, df = np.array([[0.0], [2.0]]), np.array([1.0, 4, 9]), np.array([5.0, 8, 30])
    law, exact = qdist.StudentT(loc, scatter, df=df), stats.t(df, loc, scatter**0.5)
    np.testing.assert_allclose(law.log_prob(1.0), exact.logpdf(1), rtol=1e-4)
    np.testing.assert_allclose(law.variance, exact.var(), rtol=1e-3)
    cells = qdist.Quantized(law, QUANTIZER)
    np.testing.assert_allclose(cells.log_prob(2), np.log(exact.cdf(1) - exact.cdf(0)), rtol=1e-4)
    codes = cells.sample(jax.random.key(0), (200,))
    assert codes.shape == (200, 2, 3)
    np.testing.assert_allclose((codes == 3).mean(0), exact.sf(1), atol=0.12)


def test_far_tails_gaps_and_impossible_codes():
    normal = qdist.Gaussian(0.0, 1.0)
    boxes = qmix.Boxes([9, 10, 1, np.nan], [10, np.inf, 1, np.nan])
    found = qdist.Quantized(normal).log_prob(qdist.bounds(boxes)[:, 0])
    np.testing.assert_allclose(found, [-43.6282, -53.2313, stats.norm.logpdf(1), 0], atol=1e-3)
    found = qdist.Quantized(normal, QUANTIZER).log_prob(jnp.array([-1, 4, 0.5, 0]))
    np.testing.assert_allclose(found, [0, -np.inf, -np.inf, stats.norm.logcdf(-1)], rtol=1e-5)


@pytest.mark.slow
def test_svi_on_subsamples_and_predictive_draws():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(4000, 1))
    codes = jnp.asarray(QUANTIZER(simulate(LAWS["gaussian"], 4000) + x * [1, -0.5]))

    def model(x, codes=None, batch=None):
        slope = numpyro.sample("slope", dist.Normal(0, 3).expand([2]).to_event(1))
        with numpyro.plate("rows", len(x), subsample_size=batch) as rows:
            law = qdist.Gaussian(LOC + jnp.asarray(x)[rows] * slope, SCATTER)
            seen = None if codes is None else codes[rows]
            numpyro.sample("codes", qdist.Quantized(law, QUANTIZER, points=8), obs=seen)

    guide = autoguide.AutoNormal(model)
    svi = SVI(model, guide, numpyro.optim.Adam(0.02), Trace_ELBO())
    params = svi.run(jax.random.key(0), 400, x, codes, 128, progress_bar=False).params
    slope = guide.median(params)["slope"]
    np.testing.assert_allclose(slope, [1, -0.5], atol=0.12)
    draws = {"slope": jnp.tile(slope, (3, 1))}
    replicas = Predictive(model, draws)(jax.random.key(1), x)["codes"]
    assert replicas.shape == (3, 4000, 2)
    np.testing.assert_allclose((replicas == 0).mean((0, 1)), (codes == 0).mean(0), atol=0.03)
    assert log_likelihood(model, draws, x[:50], codes[:50])["codes"].shape == (3, 50)


@pytest.mark.parametrize("name", LAWS)
def test_a_trainable_model_unwraps_to_itself_and_stays_valid_anywhere(name):
    model = qmix.Parameters(fresh(name), np.ones((1, 2)), [[-1.0, 0.5], []])
    free = qmix.trainable(model, fixed="coef")
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5), paramax.unwrap(free), model
    )
    moved = paramax.unwrap(jax.tree.map(lambda leaf: -3 * leaf - 1, free))
    type(model.family)(**vars(moved.family))  # which checks every field
    assert np.diff(moved.thresholds[0]) > 0
    slopes = jax.grad(
        lambda free: sum(leaf.sum() for leaf in jax.tree.leaves(paramax.unwrap(free)))
    )(free)
    assert not paramax.unwrap(slopes).coef.any() and slopes.family.loc.all()
