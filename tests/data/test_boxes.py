import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from qmix import Boxes, Ordinal, Quantizer
from qmix.data.merge import merge_rows

ZEROS = np.zeros((3, 2))


def with_entry(value):
    table = ZEROS.copy()
    table[2, 1] = value
    return table


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Boxes(with_entry(1), ZEROS), "row 2, column 1.*lower bound is above"),
        (lambda: Boxes(with_entry(np.nan), ZEROS), "row 2, column 1.*only one bound"),
        (lambda: Boxes.exact(with_entry(np.inf), names=["a", "b"]), "row 2, column 'b'.*infinite"),
        (lambda: Boxes(ZEROS, ZEROS, [1, -1, 1]), "row 1 is -1"),
        (lambda: Boxes(ZEROS, ZEROS, [1, 1]), "3 rows"),
        (lambda: Boxes(ZEROS, ZEROS.T), r"\(3, 2\).*\(2, 3\)"),
        (lambda: Boxes.exact(np.zeros((0, 2))), "no rows"),
        (lambda: Boxes.exact(["a", "b"]), "numbers"),
        (lambda: Boxes.rounded(ZEROS, 0), "positive"),
        (lambda: Boxes.exact(ZEROS).with_covariates(with_entry(np.nan)), "row 2, column 1"),
        (lambda: Quantizer([[0, 1], [1, 0]]), "column 1 must be sorted"),
        (lambda: Quantizer([0, 0]), "sorted"),
        (lambda: Quantizer([0, 1]).boxes(with_entry(3)), "row 2, column 1.*0 to 2"),
        (lambda: Quantizer([0, 1]).boxes(with_entry(0.5)), "row 2, column 1"),
        (lambda: Quantizer([0, 1]).boxes(with_entry(-1)), "row 2, column 1"),
        (lambda: Quantizer([[0], [1], [2]]).boxes(ZEROS), "shape"),
        (lambda: Ordinal(["low", "high"]), "text.*levels="),
        (lambda: Ordinal(["low", "top"], levels=["low", "high"]), "row 1.*'top'"),
    ],
)
def test_bad_input_names_its_cause(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@given(
    x=arrays(float, (5, 2), elements=st.floats(-4, 4) | st.sampled_from([-1.0, 0.0, np.nan])),
    shape=st.sampled_from([(), (2,), (5, 2)]),
)
def test_a_value_lies_in_the_box_of_its_code(x, shape):
    quantizer = Quantizer(np.arange(np.prod(shape)).reshape(*shape, 1) / 4 + [-1.0, 0.0, 1.0])
    boxes = quantizer.boxes(quantizer(x))
    np.testing.assert_array_equal(boxes.is_missing, np.isnan(x))
    assert (((boxes.lower <= x) & (x < boxes.upper)) | np.isnan(x)).all()


def test_quantizing_under_jit_agrees():
    quantizer, x = Quantizer.uniform(2, -2, 2), np.array([[-3.0, 0.0], [np.nan, 1.5]])
    np.testing.assert_array_equal(quantizer.thresholds, [-1, 0, 1])
    traced = jax.jit(lambda q, x: q.boxes(q(x)))(quantizer, x)
    np.testing.assert_array_equal(traced.lower, [[-np.inf, 0], [-np.inf, 1]])
    np.testing.assert_array_equal(traced.upper, [[-1, 1], [np.inf, np.inf]])


def test_float32_cannot_turn_a_cell_into_a_point():
    boxes = jax.jit(lambda boxes: boxes)(Boxes([1e6], [1e6 + 0.01]))
    assert boxes.lower == boxes.upper and not boxes.is_exact.any()
    assert float(boxes.width[0, 0]) == pytest.approx(0.01)


@given(
    codes=arrays(int, (30, 2), elements=st.integers(0, 2)),
    weights=arrays(float, 30, elements=st.integers(0, 3)),
)
def test_merging_keeps_each_kind_of_row_with_its_total_weight(codes, weights):
    merged = merge_rows(Boxes(codes, codes + 1, weights))
    totals = np.bincount(codes @ [3, 1], weights, 9)
    kinds = (merged.lower @ [3, 1]).astype(int)
    assert sorted(kinds) == list(np.flatnonzero(totals))
    np.testing.assert_array_equal(merged.weights, totals[kinds])


def test_ordinal_levels_are_those_that_occur():
    data = Ordinal([[10, 0.5], [30, np.nan], [10, 2]])
    assert data.levels == ((10, 30), (0.5, 2))
    np.testing.assert_array_equal(data.is_missing, [[0, 0], [0, 1], [0, 0]])
    assert Ordinal(["high", None, "low"], levels=["low", "mid", "high"]).levels == (
        ("low", "high"),
    )
