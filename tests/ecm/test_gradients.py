import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, PartitionSpec

import qmix
from tests.support import LAWS, fresh, quantize, simulate

slow = pytest.mark.slow


def central(function, at=0.0, step=1e-4):
    return (np.asarray(function(at + step)) - np.asarray(function(at - step))) / (2 * step)


def nudged(tree, t, rng):
    """Every finite number moved along its own random direction. Scatters stay symmetric."""

    def move(leaf):
        direction = rng.uniform(0.2, 1, np.shape(leaf))
        is_square = direction.shape == (2, 2)
        return leaf + t * ((direction + direction.T) / 2 if is_square else direction)

    return jax.tree.map(move, tree)


def mixed_rows(law):
    x = simulate(law, 12)
    lower, upper = np.floor(x), np.floor(x) + 1
    lower[:4], upper[:4] = np.where(x[:4] > 0, 0, -np.inf), np.where(x[:4] > 0, np.inf, 0)
    lower[4, 0], upper[4, 0] = -np.inf, np.inf
    upper[5] = lower[5] + 0.01
    return lower, upper


@pytest.mark.parametrize("name", LAWS)
def test_log_mass_gradients_match_differences_in_every_parameter_and_bound(x64, name):
    law, bounds = fresh(name), mixed_rows(LAWS[name])
    plan = qmix.make_plan(law, qmix.Boxes(*bounds), points=16)

    def total(arguments):
        model, bounds = arguments
        return model.log_mass(qmix.Boxes(*bounds), plan).sum()

    both = jax.jit(jax.value_and_grad(total))
    leaves, structure = jax.tree.flatten((law, bounds))
    for k, slope in enumerate(jax.tree.leaves(both((law, bounds))[1])):

        def along(t, k=k):
            return [*leaves[:k], nudged(leaves[k], t, np.random.default_rng(k)), *leaves[k + 1 :]]

        direction = nudged(np.zeros_like(leaves[k]), 1, np.random.default_rng(k))
        expected = central(lambda t: both(structure.unflatten(along(t)))[0], step=1e-6)
        assert float((slope * direction).sum()) == pytest.approx(expected, rel=1e-4)


def solved(law, one_bit):
    """An estimate as a function of the thresholds, the weights and a held parameter."""
    x = simulate(law, 4000)
    cuts = np.array([0.3]) if one_bit else np.arange(-3.0, 4)
    codes, counts = np.unique(np.digitize(x, cuts), axis=0, return_counts=True)
    plan = qmix.make_plan(law, qmix.Quantizer(cuts).boxes(codes, counts), points=16)
    free = ("loc", "scatter") if one_bit else tuple(vars(law))[1:]
    held = [field for field in vars(law) if field not in free]
    shares = np.cos(np.arange(len(counts)))

    def estimate(t):
        data = qmix.Quantizer(cuts + t[0] * (1 + cuts)).boxes(codes, counts * (1 + t[1] * shares))
        solution = qmix.solve(nudged(law, t[2], np.random.default_rng(0)), data, plan, fixed=held)
        return solution.model.scatter[0, 1] + solution.model.loc[0]

    return estimate


@pytest.mark.parametrize(
    ("name", "one_bit"),
    [("gaussian", True)]
    + [pytest.param(name, False, marks=slow) for name in LAWS]
    + [pytest.param("t", True, marks=slow)],
)
def test_solve_gradients_match_differences(x64, name, one_bit):
    traces, estimate = [], solved(fresh(name), one_bit)

    def counted(t):
        traces.append(1)
        return estimate(t)

    both = jax.jit(jax.value_and_grad(counted))
    expected = [central(lambda t, axis=axis: both(t * axis)[0]) for axis in np.eye(3)]
    np.testing.assert_allclose(both(np.zeros(3))[1], expected, rtol=1e-4, atol=1e-5)
    assert len(traces) == 1


@slow
def test_forward_mode_vmap_and_grad_of_jit_agree(x64):
    estimate = jax.jit(solved(fresh("gaussian"), one_bit=True))
    expected = [central(lambda t, axis=axis: estimate(t * axis)) for axis in np.eye(3)]
    np.testing.assert_allclose(jax.grad(estimate)(np.zeros(3)), expected, rtol=1e-4, atol=1e-5)
    forward = jax.vmap(lambda axis: jax.jvp(estimate, (jnp.zeros(3),), (axis,))[1])(np.eye(3))
    np.testing.assert_allclose(forward, expected, rtol=1e-4, atol=1e-5)


def test_a_lane_that_fails_has_nan_gradients_and_spares_the_others(x64):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(3, 30, 1)), rng.normal(size=(3, 30))
    y[1, 0] = 1e200  # its square overflows
    start = qmix.Parameters(qmix.Gaussian(loc=0.0, scatter=1.0), np.zeros((1, 1)))

    def slope(x, y):
        data = qmix.Boxes.exact(y).with_covariates(x)
        solution = qmix.solve(start, data, max_steps=20)
        return solution.model.coef[0, 0], solution.converged

    def least_squares(x, y):
        return jnp.cov(x[:, 0], y)[0, 1] / jnp.var(x, ddof=1)

    found, converged = jax.jit(jax.vmap(jax.grad(slope, (0, 1), has_aux=True)))(x, y)
    assert converged.tolist() == [True, False, True]
    for ours, exact in zip(found, jax.vmap(jax.grad(least_squares, (0, 1)))(x, y)):
        assert np.isnan(ours[1]).all()
        np.testing.assert_allclose(ours[::2], exact[::2], atol=1e-7)


def test_the_pure_layer_runs_under_shard_map():
    law, data = LAWS["t"], quantize(simulate(LAWS["t"], 32))
    mesh = jax.make_mesh((1,), ("rows",), axis_types=(AxisType.Auto,))

    def total(law, data):
        return law.log_mass(data, points=16).sum()

    sharded = jax.shard_map(
        lambda law, data: jax.lax.psum(total(law, data), "rows"),
        mesh=mesh,
        in_specs=(PartitionSpec(), PartitionSpec("rows")),
        out_specs=PartitionSpec(),
    )
    ours, plain = (jax.jit(jax.grad(f))(law, data) for f in (sharded, total))
    np.testing.assert_allclose(ours.scatter, plain.scatter, rtol=1e-3)
    np.testing.assert_allclose(ours.df, plain.df, rtol=1e-3)


def test_the_pure_layer_lowers_for_cuda_and_tpu_in_float32_without_callbacks():
    law, data = LAWS["gh"], quantize(simulate(LAWS["gh"], 32))

    def everything(law, data, key):
        def estimate(weights):
            return qmix.solve(law, data.replace(weights=weights), plan).model.loc.sum()

        plan = qmix.make_plan(law, data, key=key)
        return (
            jax.grad(lambda law: law.log_mass(data, plan).sum())(law),
            law.moments(data, plan).mean,
            law.sample(key, 3),
            qmix.ecm_step(law, data, plan, structure=qmix.Toeplitz()),
            jax.grad(estimate)(data.weights),
        )

    export = jax.export.export(jax.jit(everything), platforms=("cuda", "tpu"))
    module = export(law, data, jax.random.key(0)).mlir_module()
    module = re.sub(r"(?m)^#loc.*", "", module)
    assert not re.search(r"[<x]f64|callback", module)
    products = [line for line in module.splitlines() if "stablehlo.dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)
