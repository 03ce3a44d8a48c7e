import io

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline

import qmix
from qmix.estimation.margins import margins
from qmix.sklearn import QuantizedCovariance, QuantizedImputer
from tests.support import LAWS, SCATTER, quantize, simulate

X = simulate(LAWS["gaussian"], 1500)


def test_the_covariance_estimator_cross_validates():
    codes, cuts = np.digitize(X, [-1, 0, 1]), [-1, 0, 1]
    estimator = QuantizedCovariance(thresholds=cuts)
    truth = LAWS["gaussian"].log_mass(quantize(X, cuts)).mean()
    assert cross_val_score(estimator, codes, cv=3).mean() == pytest.approx(float(truth), abs=0.01)
    np.testing.assert_allclose(estimator.fit(codes).covariance_, SCATTER, atol=0.15)


def test_the_imputer_in_a_pipeline_undoes_censoring():
    frame, y = pd.DataFrame(np.maximum(X, 0), columns=["a", "b"]), X.sum(1)
    frame.loc[::10, "b"] = np.nan
    imputer = QuantizedImputer(limits=[0, 0]).set_output(transform="pandas")
    score = cross_val_score(make_pipeline(imputer, LinearRegression()), frame, y, cv=3).mean()
    assert (
        score
        > cross_val_score(LinearRegression(), frame.fillna(frame.mean()), y, cv=3).mean() + 0.05
    )
    assert list(imputer.fit_transform(frame).columns) == ["a", "b"]


def test_the_imputer_gives_ordinal_columns_their_own_scale():
    codes = 10.0 + np.digitize(X, [-1, 0, 1])
    codes[:100, 0] = np.nan
    filled = QuantizedImputer(ordinal=True).fit_transform(codes)
    np.testing.assert_array_equal(filled[100:], codes[100:])
    assert stats.spearmanr(filled[:100, 0], codes[:100, 1]).statistic > 0.95
    assert filled.min() == 10 and filled.max() == 13


def test_plots_show_the_shares_and_take_names_literally():
    codes = np.digitize(X, [-1, 0, 1])
    data = qmix.Quantizer([-1, 0, 1]).boxes(codes, names=[r"$\oops$", "b"])
    result = qmix.fit(qmix.Gaussian, data)
    (margin,) = margins(result, data, [1])
    np.testing.assert_allclose(margin.observed, np.bincount(codes[:, 1]) / 1500)
    law = stats.norm(result.model.loc[1], np.sqrt(result.model.scatter[1, 1]))
    np.testing.assert_allclose(margin.fitted, np.diff(law.cdf([-np.inf, -1, 0, 1, np.inf])))
    for figure in (
        qmix.plot.shares(result, data),
        qmix.plot.correlation(result),
        qmix.plot.trace(result),
    ):
        figure.savefig(io.BytesIO())
    np.testing.assert_array_equal(
        qmix.plot.correlation(result).axes[0].images[0].get_array(), result.model.correlation
    )
