"""`fit_pmf` against the full tensor, closed forms and bad input."""

import functools
import io

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import qmix
from benchmarks.low_rank_cases import simulate_classes
from qmix.models.pmf import cells
from qmix.models.pmf.step import Classes, Problem, em_step

CODES = simulate_classes(300, 4, 3, 2)[0]
WORDS = np.array(["nan", "007", " $x$ ", None], object)[np.nan_to_num(CODES, nan=4).astype(int) - 1]


@functools.cache
def fitted():
    return qmix.fit_pmf(CODES, 2, smoothing=0.5, starts=6)


def tensor(result):
    return np.einsum("k,ak,bk,ck,dk->abcd", result.weights, *result.factors)


def slices(row):
    return tuple(slice(None) if np.isnan(code) else slice(int(code) - 1, int(code)) for code in row)


def test_probabilities_are_those_of_the_full_tensor():
    result, full = fitted(), tensor(fitted())
    masses = np.array([full[slices(row)].sum() for row in CODES])
    np.testing.assert_allclose(result.log_prob(CODES), np.log(masses), atol=1e-12)
    assert result.log_likelihood == pytest.approx(np.log(masses).sum())
    np.testing.assert_allclose(result.marginal(3, 1), full.sum((0, 2)).T)
    laws = result.predict_proba(CODES)
    for row, law in zip(CODES, laws[0]):
        joint = full[slices([np.nan, *row[1:]])].sum((1, 2, 3))
        np.testing.assert_allclose(law, joint / joint.sum())
    np.testing.assert_allclose(result.predict(CODES)[:, 2], laws[2] @ [1, 2, 3])
    np.testing.assert_array_equal(result.predict(CODES, 2, method="mode"), laws[2].argmax(1) + 1)
    costs = laws[2] @ np.abs(np.subtract.outer(range(3), range(3)))
    np.testing.assert_array_equal(result.predict(CODES, 2, method="median"), costs.argmin(1) + 1)
    joint = result.weights * result.factors[1][2]
    shares = result.memberships([[None, 3, None, None], [None] * 4])
    np.testing.assert_allclose(shares, [joint / joint.sum(), result.weights])


def test_samples_follow_the_tensor():
    drawn = fitted().sample(jax.random.key(1), 100_000)
    counts, _ = np.histogramdd(drawn[:50_000], [np.arange(0.5, 4)] * 4)
    expected = 50_000 * tensor(fitted())
    assert ((counts - expected) ** 2 / expected).sum() < 130  # chi-square with 80 degrees


_compiled_step = jax.jit(em_step)


@given(st.integers(0, 1000), st.sampled_from([8, 60, 400]), st.sampled_from([0.0, 0.3]))
def test_a_step_is_that_of_the_one_hot_matrix(seed, rows, smoothing):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, 4, 4).tolist()
    codes, weights = rng.integers(-1, sizes, (rows, 4)), rng.random(rows)
    codes[0] = 0
    factors = np.vstack([rng.dirichlet(np.ones(size), 3).T for size in sizes])
    shares, packed = rng.dirichlet(np.ones(3)), cells.pack(codes, weights, sizes)
    padded = np.pad(factors, [(0, len(packed.variable) - len(factors)), (0, 0)])
    with jax.enable_x64(True):
        problem = Problem(packed, smoothing, np.ones(3, bool))
        stepped, objective = jax.device_get(_compiled_step(Classes(shares, padded), problem))
    blocks = [codes[:, [j]] == np.arange(size) for j, size in enumerate(sizes)]
    joint = shares * np.exp(np.hstack(blocks) @ np.log(factors))
    assert objective == pytest.approx(
        weights @ np.log(joint.sum(1)) + smoothing * np.log(factors).sum()
    )
    posterior = joint * (weights / joint.sum(1))[:, None]
    counts = [block.T @ posterior + smoothing for block in blocks]
    expected = np.vstack([count / count.sum(0) for count in counts])
    np.testing.assert_allclose(stepped.factors[: len(factors)], expected)
    np.testing.assert_allclose(stepped.weights, posterior.sum(0) / weights.sum())


def test_rank_one_is_the_smoothed_frequencies():
    counts = np.array([(CODES[:, 0] == level).sum() for level in (1, 2, 3, 9)]) + 0.5
    result = qmix.fit_pmf(CODES, 1, levels={0: [1, 2, 3, 9]}, smoothing=0.5)
    np.testing.assert_allclose(result.marginal(0), counts / counts.sum())


def test_weights_are_repeats_and_empty_rows_change_nothing():
    weights = np.arange(300) % 3
    repeated = np.vstack([np.repeat(CODES, weights, axis=0), np.full((5, 4), np.nan)])
    one, other = qmix.fit_pmf(CODES, 2, weights=weights), qmix.fit_pmf(repeated, 2)
    assert one.bic == pytest.approx(other.bic, abs=1e-5)


def test_a_start_ends_alike_whatever_runs_beside_it():
    alone = qmix.fit_pmf(CODES, 2, smoothing=0.5, starts=1)
    assert alone.trace[-1] in fitted().start_objectives and alone.steps in fitted().start_steps
    again = qmix.fit_pmf(CODES, 2, smoothing=0.5, start=fitted())
    assert again.steps <= 5 and again.log_likelihood == pytest.approx(fitted().log_likelihood)


@pytest.mark.parametrize("library", [pd, pl])
def test_labels_keep_their_types_through_a_file(library, tmp_path):
    columns = {
        "word": WORDS[:, 0].tolist(),
        "flag": (CODES[:, 1] > 1).tolist(),
        "id": (2**60 + (CODES[:, 2] > 1)).tolist(),
        "half": CODES[:, 3] / 2,
    }
    frame = library.DataFrame(columns)
    result = qmix.fit_pmf(frame, [1, 2], starts=4)
    result.save(tmp_path / "pmf.json")
    loaded = qmix.load(tmp_path / "pmf.json")
    levels = ((" $x$ ", "007", "nan"), (False, True), (2**60, 2**60 + 1), (0.5, 1, 1.5))
    assert repr(loaded.levels) == repr(levels) and repr(loaded) == repr(result)
    assert loaded.bic_by_rank == result.bic_by_rank
    reordered = frame[["half", "id", "word", "flag"]]
    np.testing.assert_array_equal(
        loaded.predict(reordered, average=True), result.predict(frame, average=True)
    )
    assert set(loaded.sample(0, 50)[:, 2]) == set(levels[2])
    with pytest.raises(ValueError, match="'word' are text"):
        result.predict(frame, method="mean")
    figure = qmix.plot.classes(loaded)
    figure.savefig(io.BytesIO())
    assert figure.axes[0].patches[0].get_height() == pytest.approx(result.factors[0][0, 0])


def test_lists_of_words_and_ordinal_data_fit_like_numbers():
    for data in (WORDS.tolist(), qmix.Ordinal(CODES), np.ma.masked_invalid(CODES)):
        result = qmix.fit_pmf(data, 2, smoothing=0.5, starts=6)
        assert result.log_likelihood == pytest.approx(fitted().log_likelihood, abs=1e-4)


def test_an_unseen_level_is_refused_or_ignored():
    with pytest.raises(ValueError, match=r"row 0, column 1: 7\.0 is not among the levels 1, 2, 3"):
        fitted().predict(np.array([[1, 7, 2, 2]]))
    np.testing.assert_array_equal(
        fitted().predict([[1, 7, 2, 2]], unseen="missing"), fitted().predict([[1, None, 2, 2]])
    )


def test_a_row_that_no_class_allows_still_has_a_prediction():
    result = qmix.fit_pmf(np.repeat([[0] * 4, [1] * 4], 10, axis=0), 2)
    np.testing.assert_allclose(result.predict([[0, 0, 1, None]], 3), 0, atol=1e-6)
    assert np.isfinite(result.predict([[0, 1, None, None]])).all()


def test_a_variable_with_one_level_changes_nothing():
    result = qmix.fit_pmf(np.column_stack([CODES, np.ones(300)]), 2, smoothing=0.5)
    assert result.converged and "one level in column 4" in result.notes[0]
    assert result.log_likelihood == pytest.approx(fitted().log_likelihood, abs=1e-4)


@pytest.mark.parametrize(
    ("codes", "options", "status", "note"),
    [
        (CODES[:, :2], {}, "not_identified", "9 parameters"),
        (CODES * [1, 1, 1, np.nan], {"levels": [1, 2, 3]}, "not_identified", "column 3"),
        (CODES, {"max_steps": 3}, "max_steps", "3 steps"),
    ],
)
def test_trouble_is_reported(codes, options, status, note):
    with pytest.warns(qmix.FitWarning, match=note):
        result = qmix.fit_pmf(codes, 2, **options)
    assert result.status == status and repr(result).startswith("Status")
    assert result.log_prob(codes).sum() == pytest.approx(result.log_likelihood)


@pytest.mark.parametrize(
    ("codes", "options", "message"),
    [
        (CODES * [1, np.nan, 1, 1], {}, "Nothing is observed in column 1"),
        (CODES * [1, 1, np.inf, 1], {}, "column 2 is infinite"),
        (CODES[:, 0], {}, "shape"),
        (CODES[:0], {}, "no rows"),
        (np.arange(40_004.0).reshape(-1, 4), {}, "10,001 levels"),
        (CODES + 1j, {}, "Labels are numbers"),
        (np.zeros((9, 3)), {"rank": 2}, "only 1 distinct"),
        (CODES, {"rank": 0}, "at least 1"),
        (CODES, {"rank": 2.5}, "whole number"),
        (CODES, {"rank": 10**6}, "limit is 1,000"),
        (CODES, {"weights": -np.ones(300)}, "weight of row 0"),
        (CODES, {"weights": np.zeros(300)}, "No row"),
        (CODES, {"weights": [1]}, "300 rows"),
        (CODES, {"levels": [1, 2]}, "3.0 is not among"),
        (CODES, {"smoothing": -1}, "smoothing"),
        (CODES, {"solver": "newton"}, "solver"),
        (CODES, {"rank": 2, "start": ([1, 1], np.ones((4, 2, 2)))}, "The start must"),
    ],
)
def test_bad_input_is_refused(codes, options, message):
    with pytest.raises(ValueError, match=message):
        qmix.fit_pmf(codes, **options)
