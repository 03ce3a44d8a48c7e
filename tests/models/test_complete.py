import datetime
import json
import uuid

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, stats

import qmix
from qmix.models.ratings import converge, propagate
from tests.support import case_file

CUTS = np.array([-1.5, -0.5, 0.5, 1.5])


def simulate(users=120, items=80, share=0.5, noise=lambda rng, n: rng.normal(0, 0.5, n)):
    """Training and test rows of user, item, rating from 1 to 5, and the true m."""
    rng = np.random.default_rng(0)
    m = rng.normal(size=(users, 2)) @ rng.normal(size=(2, items)) + rng.normal(0, 0.5, items)
    rating = 1 + np.digitize(m.ravel() + noise(rng, m.size), CUTS)
    rows = np.array([*np.indices(m.shape).reshape(2, -1), rating])[:, rng.permutation(m.size)]
    return *np.split(rows, [int(share * m.size)], axis=1), m


def log_loss(shares, rating):
    return -np.log(shares[np.arange(len(rating)), rating - 1]).mean()


TRAIN, TEST, TRUTH = simulate()


@pytest.fixture(scope="module")
def result():
    return qmix.complete(*TRAIN)


def test_the_default_comes_near_the_true_model_and_finds_its_rank(result):
    shares = result.predict_proba(*TEST[:2])
    edges = np.r_[-np.inf, CUTS, np.inf]
    best = np.diff(stats.norm.cdf(edges, TRUTH[*TEST[:2]][:, None], 0.5))
    assert log_loss(shares, TEST[2]) < log_loss(best, TEST[2]) + 0.08
    assert shares.max(1).mean() == pytest.approx(np.mean(shares.argmax(1) + 1 == TEST[2]), abs=0.03)
    np.testing.assert_allclose(result.predict(*TEST[:2]), shares @ result.levels)
    assert result.converged and (result.strengths() > 0.2).sum() == 2
    assert "4,800 ratings of 80 items by 120 users" in str(result)


def test_given_thresholds_set_the_scale_of_the_noise():
    result = qmix.complete(*TRAIN, thresholds=1e6 + 100 * CUTS, rank=3)
    assert np.sqrt(result.noise.scatter.item()) == pytest.approx(50, rel=0.1)
    np.testing.assert_array_equal(result.thresholds, 1e6 + 100 * CUTS)


def test_the_plain_model_maximises_its_penalised_likelihood():
    (user, item, rating), _, _ = simulate(12, 10, 0.8)
    noise = qmix.Gaussian(loc=0.0, scatter=0.8)
    options = {"family": noise, "fixed": True, "thresholds": CUTS, "ridge": 1.0}
    result = qmix.complete(user, item, rating, rank=2, **options)
    edges = np.r_[-np.inf, CUTS, np.inf]

    def loss(flat):
        m = (flat.reshape(-1, 2)[user] * flat.reshape(-1, 2)[12 + item]).sum(1)
        upper, lower = (stats.norm.cdf(edges[k], m, 0.8**0.5) for k in (rating, rating - 1))
        return flat @ flat / 2 - np.log(upper - lower).sum()

    left, right = result.user_factors, result.item_factors
    found = np.r_[left[np.argsort(result.users)], right[np.argsort(result.items)]].ravel()
    assert result.trace[-1] == pytest.approx(-loss(found), abs=1e-3)
    assert (np.diff(result.trace) > -1e-3).all()
    assert loss(found) - optimize.minimize(loss, found).fun < 0.1


def test_heavy_tails_are_learned_and_predict_better():
    train, test, _ = simulate(noise=lambda rng, n: 0.3 * rng.standard_t(1.5, n))
    normal, heavy = (
        qmix.complete(*train, rank=3, family=family) for family in (qmix.Gaussian, qmix.StudentT)
    )
    losses = [log_loss(r.predict_proba(*test[:2]), test[2]) for r in (normal, heavy)]
    assert losses[1] < losses[0] - 0.05 and 1 < heavy.noise.df < 3


@pytest.mark.slow
@pytest.mark.parametrize(
    "family",
    [qmix.SkewT, qmix.Hyperbolic, qmix.NormalInverseGaussian, qmix.GeneralizedHyperbolic],
)
def test_a_skew_is_learned_and_predicts_better(family):
    train, test, _ = simulate(noise=lambda rng, n: 0.8 * rng.wald(1, 1, n) + rng.normal(-1, 0.2, n))
    normal, skewed = (qmix.complete(*train, rank=3, family=f) for f in (qmix.Gaussian, family))
    losses = [log_loss(r.predict_proba(*test[:2]), test[2]) for r in (normal, skewed)]
    assert losses[1] < losses[0] - 0.05 and skewed.noise.skew > 0


def test_each_users_thresholds_are_learned():
    user, item, rating = TRAIN
    extreme = np.where(user % 2, np.array([1, 1, 3, 5, 5])[rating - 1], rating)
    shares = qmix.complete(user, item, extreme).predict_proba(*TEST[:2])[:, [1, 3]].sum(1)
    assert shares[TEST[0] % 2 == 1].mean() < 0.05 < 0.25 < shares[TEST[0] % 2 == 0].mean()


def test_ids_that_differ_only_in_spelling_stay_apart_with_a_note():
    result = qmix.complete(["Zoë", "ZOE\u0308", "Bo", "Bo"], [1, 2, 1, 2], [1, 2, 3, 1])
    assert len(result.users) == 3 and "'Zoë' and" in str(result) and "two users" in str(result)


def test_ids_and_labels_keep_their_types_through_a_file(result, tmp_path):
    odd = ["1", 1, (1, "a"), 2.5, b"x", datetime.date(2020, 1, 2), uuid.UUID(int=3), 2**70]
    names, words = odd + [f"user {k}" for k in range(112)], np.array([*"edcba"])
    users = [names[k] for k in TRAIN[0]]
    ratings = pd.Series(pd.Categorical(words[TRAIN[2] - 1], words, ordered=True))
    renamed = qmix.complete(users, TRAIN[1], ratings)
    renamed.save(tmp_path / "fit.json")
    loaded = qmix.load(tmp_path / "fit.json")
    assert [(type(u), u) for u in loaded.users] == [(type(u), u) for u in dict.fromkeys(users)]
    assert loaded.levels.tolist() == [*"edcba"] and str(loaded) == str(renamed)
    wanted = result.predict_proba(*TRAIN[:2])
    np.testing.assert_array_equal(loaded.predict_proba(users, TRAIN[1]), wanted)
    assert loaded.predict((1, "a"), 3) == pytest.approx(result.predict(2, 3) - 1)
    folded = [r.fold_in("new", [1, 2], ["a", "e"]).predict("new", 3) for r in (loaded, renamed)]
    assert folded[0] == folded[1]

    record = json.loads((tmp_path / "fit.json").read_text())
    record["arrays"]["user_table"]["base64"] = "AAAA"
    (tmp_path / "fit.json").write_text(json.dumps(record))
    with pytest.raises(ValueError, match="damaged"):
        qmix.load(tmp_path / "fit.json")


def test_recommendations_are_the_best_unrated_items(result):
    unrated = np.setdiff1d(np.arange(80), TRAIN[1, TRAIN[0] == 7])
    ranked = unrated[np.argsort(-result.predict(7, unrated))].tolist()
    assert result.recommend(7, 5) == ranked[:5] and result.recommend(7, 1000) == ranked
    assert len(result.recommend("stranger", 1000)) == 80 and result.recommend(7, 0) == []


def test_a_whole_row_is_predicted_like_its_pairs(result):
    items = np.arange(400) % 90
    pairs = result.predict_proba([7] * 400 + [8], [*items, 0])[:-1]
    np.testing.assert_allclose(result.predict_proba(7, items), pairs, atol=1e-5)


def test_strangers_get_the_average(result):
    by_item = np.bincount(TRAIN[1], TRAIN[2]) / np.bincount(TRAIN[1])
    assert np.corrcoef(result.predict("who", np.arange(80)), by_item)[0, 1] > 0.8
    assert result.predict("who", "what") == pytest.approx(TRAIN[2].mean(), abs=0.2)
    assert result.predict_proba([], []).shape == (0, 5)


@pytest.mark.parametrize("options", [{}, {"rank": 3, "ridge": 2.0}])
def test_folding_in_is_as_good_as_refitting(options):
    whole = qmix.complete(*TRAIN, **options)
    folded = before = qmix.complete(*TRAIN[:, TRAIN[0] >= 8], **options)
    for user in [*range(8), 3, 50]:
        folded = folded.fold_in(user, *TRAIN[1:, TRAIN[0] == user])
    test = TEST[:, (TEST[0] < 8) | (TEST[0] == 50)]
    losses = [log_loss(r.predict_proba(*test[:2]), test[2]) for r in (folded, whole)]
    assert losses[0] == pytest.approx(losses[1], abs=0.03)
    assert (len(before.users), len(folded.users)) == (112, 120)
    for user in (3, 49, 50, 51):
        assert sorted(folded.recommend(user, 80)) == sorted(whole.recommend(user, 80))
    with pytest.raises(ValueError, match="not among the levels"):
        before.fold_in("new", [1], [4.5])


def test_two_levels_half_stars_and_exact_values():
    m, truth = TRUTH[*TRAIN[:2]], TRUTH[*TEST[:2]]
    noisy = m + np.random.default_rng(1).normal(0, 0.3, len(m))
    liked = qmix.complete(*TRAIN[:2], noisy > 0)
    assert np.mean((liked.predict(*TEST[:2]) > 0.5) == (truth > 0)) > 0.88
    levels = np.arange(1, 12) / 2
    halves = qmix.complete(*TRAIN[:2], np.clip(np.round(2 * noisy) / 2 + 3, 0.5, 5), levels=levels)
    assert halves.predict_proba(*TEST[:2])[:, -1].mean() < 0.02
    exact = qmix.complete(*TRAIN[:2], noisy)
    assert np.std(exact.predict(*TEST[:2]) - truth) < 0.15 and "exact" in exact.notes[0]
    twin = exact.fold_in("twin", np.arange(40), TRUTH[0, :40]).predict("twin", np.arange(80))
    assert np.std(twin - TRUTH[0]) < 0.15


def test_missing_ratings_and_duplicates_are_left_out(result):
    extra = np.array([[500, 0, np.nan], [*TRAIN[:2, 0], 1 + TRAIN[2, 0] % 5]]).T
    cleaned = qmix.complete(*np.c_[extra, TRAIN], duplicates="last")
    np.testing.assert_array_equal(cleaned.predict(*TEST[:2]), result.predict(*TEST[:2]))
    assert len(cleaned.notes) == 2 and 500 not in cleaned.users


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"items": [0, 0, 0, 1]}, "User 'a' rates item 0 twice, in row 0 and row 1"),
        ({"ratings": [3, 3, np.nan, 3]}, "Every rating is 3"),
        ({"ratings": [np.nan, None, pd.NA, np.nan]}, "all are missing"),
        ({"users": [], "items": [], "ratings": []}, "no ratings"),
        ({"ratings": [1, 2, np.inf, 1]}, "row 2: the rating inf is infinite"),
        ({"ratings": [*"xyxy"]}, "give their order"),
        ({"levels": [1, 2]}, "row 2: the rating 3 is not among"),
        ({"users": ["a", None, "b", "b"]}, "row 1: the user is missing"),
        ({"users": [[1], [1], [2], [2]]}, "hashable"),
        ({"items": [0, 1]}, "2 items for 4 ratings"),
        ({"rank": 3}, "from 1 to 2"),
        ({"rank": 1.5}, "whole number"),
        ({"thresholds": [0.0]}, "3 levels need 2 thresholds"),
        ({"thresholds": [1.0, 0.0]}, "increasing"),
        ({"ridge": 0}, "positive"),
        ({"family": "t"}, "qmix.StudentT"),
        ({"fixed": {"df": 3}}, "df"),
        ({"fixed": {"scatter": -1}}, "positive definite"),
    ],
)
def test_bad_input_is_named(change, words):
    arguments = {"users": [*"aabb"], "items": [0, 1, 0, 1], "ratings": [1, 2, 3, 1]}
    with pytest.raises(ValueError, match=words):
        qmix.complete(**arguments | change)


def test_a_fit_that_is_cut_short_says_so(monkeypatch, capsys):
    monkeypatch.setattr(converge, "MAX_SWEEPS", 2)
    with pytest.warns(qmix.FitWarning, match="still moving"):
        assert qmix.complete(*TRAIN, progress=True).status == "max_steps"
    assert "fitting" in capsys.readouterr().err


def test_sweeps_that_go_astray_are_taken_back(result, monkeypatch):
    sweep = propagate.Propagation.sweep

    def spoiled(state, progress):
        state.sweeps = getattr(state, "sweeps", 0) + 1
        state.messages *= np.nan if state.sweeps == 6 else 1
        return sweep(state, progress)

    monkeypatch.setattr(propagate.Propagation, "sweep", spoiled)
    with pytest.warns(qmix.FitWarning, match="unstable"):
        early = qmix.complete(*TRAIN)
    np.testing.assert_array_equal(early.trace, result.trace[:4])
    assert np.corrcoef(early.predict(*TEST[:2]), result.predict(*TEST[:2]))[0, 1] > 0.99


@settings(max_examples=25)
@given(
    st.dictionaries(st.tuples(*[st.integers(0, 6)] * 2), st.integers(1, 4), min_size=2).filter(
        lambda ratings: len(set(ratings.values())) > 1
    )
)
def test_any_small_matrix_gives_probabilities(ratings):
    result = qmix.complete(*zip(*ratings), list(ratings.values()))
    shares = result.predict_proba(*np.indices((8, 8)).reshape(2, -1))
    assert result.converged and (shares >= 0).all() and np.allclose(shares.sum(1), 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "rmse", "accuracy", "loss"),
    [("ml-100k", 0.915, 0.452, 1.25), ("ml-1m", 0.850, 0.485, 1.15)],
)
def test_movielens(name, rmse, accuracy, loss):
    rows = pd.read_csv(case_file("ratings", f"{name}.csv.gz")).to_numpy()
    rows = rows[np.random.default_rng(0).permutation(len(rows))].T
    train, test = np.split(rows, [int(0.4 * rows.shape[1])], axis=1)
    shares = qmix.complete(*train).predict_proba(*test[:2])
    assert np.sqrt(np.mean((shares @ np.arange(1, 6) - test[2]) ** 2)) <= rmse
    assert np.mean(shares.argmax(1) + 1 == test[2]) >= accuracy
    assert log_loss(shares, test[2]) <= loss
