"""Batches, streams, devices and hosts all give the answer of a plain fit."""

import dataclasses
import json
import socket
import subprocess
import sys

import jax
import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

import qmix
from qmix.data import pilot
from qmix.estimation import batch, devices, fit
from tests.support import LAWS, ROOT, quantize, simulate

FINE = qmix.Quantizer.uniform(6, -4, 4)


def assert_close(model, reference, tolerance=0.1):
    for name, value in vars(model).items():
        error = getattr(reference.stderr, name)
        assert (np.abs(value - getattr(reference.model, name)) <= tolerance * error + 1e-9).all()


def problems(name, count, rows):
    sizes = np.arange(1, count + 1)[:, None, None] ** 0.3
    return np.stack([simulate(LAWS[name], rows, seed) for seed in range(count)]) * sizes


@pytest.mark.parametrize("name", ["gaussian", pytest.param("nig", marks=pytest.mark.slow)])
def test_a_batch_equals_separate_fits_and_bad_problems_stay_alone(name):
    x, weights = problems(name, 6, 2000), np.ones((6, 2000))
    x[1, :, 0], x[2, :, 1], weights[3], x[4, 1000:] = 0.5, x[2, :, 0], 0, np.nan
    quantizer, family = qmix.Quantizer(np.arange(-4, 5)), type(LAWS[name])
    data = quantizer.boxes(quantizer(x), weights)
    with pytest.warns(qmix.FitWarning, match="3 of 6"):
        result = qmix.fit_batch(family, data)
    assert result.converged.tolist() == [True, False, False, False, True, True]
    assert result.status[1:4].tolist() == ["not_identified", "boundary", "not_identified"]
    assert np.isnan(result.model.loc[3]).all() and "weight" in result.notes[3][0]
    for k in np.flatnonzero(result.converged):
        alone = qmix.fit(family, data.take(k))
        assert_close(result[k].model, alone)
        np.testing.assert_allclose(result.model.scatter[k], result[k].model.scatter)
        np.testing.assert_allclose(result.model.correlation[k], result[k].model.correlation)
        np.testing.assert_allclose(result.stderr.scatter[k], alone.stderr.scatter, rtol=0.03)
        assert abs(result.bic[k] - alone.bic) < 8 * result.log_likelihood_error[k] + 0.02
    assert "not_identified" in str(result) and "std. error" in str(result[0])


def test_a_batch_pins_one_bit_columns_at_each_problem_s_own_threshold():
    x, thresholds = problems("gaussian", 3, 500), np.array([0.0, 0.5, -0.4])[:, None, None]
    quantizer = qmix.Quantizer.sign(thresholds)
    result = qmix.fit_batch(qmix.Gaussian, quantizer.boxes(quantizer(x)))
    for k in range(3):
        alone = qmix.fit(qmix.Gaussian, quantize(x[k], thresholds[k, 0]))
        assert_close(result[k].model, alone)
    with pytest.raises(ValueError, match="thresholds are for"):
        quantizer(x[0])


def test_a_list_of_tables_of_unequal_lengths_is_a_batch():
    samples = [x[:rows] for x, rows in zip(problems("gaussian", 3, 100), (100, 20, 55))]
    tables = list(map(qmix.Boxes.exact, samples))
    result = qmix.fit_batch(qmix.Gaussian, tables)
    assert result.rows.tolist() == [100, 20, 55]
    expected = [np.cov(x.T, bias=True) for x in samples]
    np.testing.assert_allclose(result.model.scatter, expected, rtol=1e-4)
    with pytest.raises(ValueError, match="Problem 1 has other columns"):
        qmix.fit_batch(qmix.Gaussian, [tables[0], tables[1].select([0])])


def test_a_batch_of_complex_factor_models_stacks_their_own_estimates():
    rng = np.random.default_rng(0)
    source, noise = (rng.normal(size=(2, 400, count, 2)) @ [1, 1j] for count in (1, 3))
    data = qmix.Boxes.exact(source * np.exp(0.7j * np.arange(3)) + noise)
    result = qmix.fit_batch(qmix.Gaussian, data, structure=qmix.Factor(1))
    alone = qmix.fit(qmix.Gaussian, data.take(1), structure=qmix.Factor(1))
    np.testing.assert_allclose(result.complex_loc[1], alone.complex_loc)
    for ours, theirs in ((result, alone), (result.stderr, alone.stderr)):
        np.testing.assert_allclose(ours.loadings[1], theirs.loadings)
        np.testing.assert_allclose(ours.hermitian_scatter[1], theirs.hermitian_scatter)


def test_a_batch_of_regressions_in_small_groups_is_least_squares(monkeypatch):
    monkeypatch.setattr(batch, "_GROUP_ENTRIES", 300)
    rng = np.random.default_rng(0)
    x = rng.normal(size=(7, 100, 2))
    y = 1e6 + x @ [[1.0], [-2.0]] + rng.normal(size=(7, 100, 1)) / 100
    result = qmix.fit_batch(qmix.Gaussian, qmix.Boxes.exact(y), covariates=x)
    expected = np.linalg.pinv(x - x.mean(1, keepdims=True)) @ (y - 1e6)
    np.testing.assert_allclose(result.coef, expected, atol=1e-5)
    with pytest.raises(ValueError, match="problems, rows, dim"):
        qmix.fit_batch(qmix.Gaussian, qmix.Boxes.exact(y[0]))


@pytest.fixture
def unmerged(monkeypatch):
    """Small limits, so that a small stream takes the path of a huge one."""
    monkeypatch.setattr(pilot, "_MERGED_ENTRIES", 10)
    monkeypatch.setattr(pilot, "PILOT_ROWS", 3000)
    monkeypatch.setattr("qmix.data.stream._SLAB_ENTRIES", 5000)


def test_parquet_with_nulls_streams_to_the_answer_in_memory(unmerged, tmp_path):
    codes = FINE(simulate(LAWS["gaussian"], 20_000)).astype(float)
    codes[::7, 0] = codes[::11, 1] = np.nan
    for part, rows in enumerate(np.array_split(codes, 2)):
        columns = {n: pa.array(c, from_pandas=True).cast(pa.int8()) for n, c in zip("ab", rows.T)}
        parquet.write_table(pa.table(columns), tmp_path / f"{part}.parquet")
    result = qmix.fit(qmix.Gaussian, qmix.Stream(tmp_path, FINE))
    expected = qmix.fit(qmix.Gaussian, FINE.boxes(codes))
    assert_close(result.model, expected)
    assert result.steps <= 5 and result.rows == expected.rows and result.names == ("a", "b")
    assert abs(result.log_likelihood - expected.log_likelihood) < 3 * result.log_likelihood_error
    np.testing.assert_allclose(result.stderr.scatter, expected.stderr.scatter, rtol=0.08)


def test_a_stream_with_few_distinct_rows_is_merged_in_one_pass(tmp_path):
    quantizer = qmix.Quantizer([[-1, 0, 1], [0, 1, np.inf]])
    codes = quantizer(simulate(LAWS["gaussian"], 5000)).astype(np.uint8)
    codes[::9, 1] = 255
    np.save(tmp_path / "codes.npy", codes)
    result = qmix.fit(qmix.Gaussian, qmix.Stream(tmp_path / "codes.npy", quantizer, missing=255))
    expected = qmix.fit(qmix.Gaussian, quantizer.boxes(np.where(codes == 255, np.nan, codes)))
    assert_close(result.model, expected, 0.02)
    with pytest.raises(ValueError, match=r"row 0, column 1.*missing="):
        qmix.fit(qmix.Gaussian, qmix.Stream(codes, quantizer))


def test_a_pilot_keeps_the_rare_rows_that_decide_what_is_identified(unmerged):
    codes = np.random.default_rng(0).integers(64, size=(200_000, 3))
    codes[:, 0], codes[::2, 1], codes[1::2, 2] = 5, -1, -1
    codes[123_456, 0], codes[150_001, 2] = 9, 30
    found = pilot.scan(qmix.Stream(codes, FINE, missing=-1)).pilot
    assert len(np.unique(found.lower[:, 0])) == 2 and (~found.is_missing).all(1).any()
    assert found.rows < 10_000 and found.weights.sum() == pytest.approx(200_000)


@pytest.mark.slow
def test_the_accelerator_s_layout_in_float32_gives_the_same_fit(monkeypatch):
    x = simulate(LAWS["t"], 5000) / 100 + 1e6
    samples = [qmix.Boxes.rounded(np.round(x, 4), 1e-4), qmix.Boxes.exact(x)]
    expected = [qmix.fit(qmix.StudentT, data) for data in samples]
    wide = dataclasses.replace(devices.placement_for(None), widest=4, has_float64=False)
    monkeypatch.setattr(fit, "placement_for", lambda mesh: wide)
    for data, reference in zip(samples, expected):
        assert_close(qmix.fit(qmix.StudentT, data).model, reference)


def test_the_accelerator_s_programs_lower_for_cuda_and_tpu_without_float64(monkeypatch):
    modules, wide = [], dataclasses.replace(devices.placement_for(None), widest=4)

    def exporting(function, options, placement, summed):
        def run(*arguments):
            plain = jax.jit(devices.program(function, options, wide, summed=summed).__wrapped__)
            exported = jax.export.export(plain, platforms=("cuda", "tpu"))(*arguments)
            modules.append(exported.mlir_module())
            if summed:
                raise InterruptedError
            return jax.tree.map(lambda s: np.zeros(s.shape, s.dtype), plain.eval_shape(*arguments))

        return run

    monkeypatch.setattr("qmix.estimation.sample.program", exporting)
    monkeypatch.setattr(fit, "placement_for", lambda mesh: wide)
    with pytest.raises(InterruptedError):
        qmix.fit(qmix.SkewT, quantize(simulate(LAWS["skew-t"], 4000), np.linspace(-4, 4, 500)))
    assert len(modules) == 2 and not any("xf64" in module for module in modules)


def launch(*arguments):
    script = ROOT / "tests" / "estimation" / "worker.py"
    command = [sys.executable, str(script), *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture
def spread(tmp_path):
    codes = FINE(simulate(LAWS["gaussian"], 30_001))
    np.save(tmp_path / "codes.npy", codes)
    return tmp_path / "codes.npy", qmix.fit(qmix.Gaussian, FINE.boxes(codes))


def answers(processes):
    try:
        outputs = [process.communicate(timeout=400) for process in processes]
    finally:
        for process in processes:
            process.kill()
    return [
        [json.loads(line) for line in out.splitlines() if line[:1] == "{"] for out, _ in outputs
    ], outputs


def test_four_devices_give_the_one_device_answer(spread):
    path, expected = spread
    ((answer,),), _ = answers([launch(path, 4)])
    np.testing.assert_allclose(answer["model"]["scatter"], expected.model.scatter, rtol=1e-5)
    assert answer["log_likelihood"] == pytest.approx(expected.log_likelihood, abs=0.05)


@pytest.mark.slow
def test_two_processes_agree_and_one_ends_clearly_when_the_other_dies(spread):
    (path, expected), port = spread, free_port()
    processes = [launch(path, 2, rank, port) for rank in range(2)]
    (first, second), outputs = answers(processes)
    assert len(first) == 1 and first == second, outputs
    model = first[0]["model"]
    assert_close(qmix.Gaussian(loc=model["loc"], scatter=model["scatter"]), expected)
    assert first[0]["rows"] == 30_001
    assert processes[0].returncode != 0 and "lost contact with another process" in outputs[0][1]
