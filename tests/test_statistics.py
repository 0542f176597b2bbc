import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from upside.core.reports import student_quantile
from upside.report import statistics

scores = st.lists(st.integers(-50, 50), min_size=2, max_size=12).map(np.array)


def test_known_values():
    ours, theirs = np.array([1.0, 2, 4, 8, 100]), np.array([2.0, 3])
    assert statistics.mean(np.array([1.0, 2, 3])) == pytest.approx((2, -0.4841, 4.4841), abs=1e-4)
    assert statistics.interquartile_mean(ours).value == pytest.approx(14 / 3)
    assert statistics.probability_of_improvement(ours, theirs) == 0.65


@given(st.floats(1, 10) | st.integers(1, 10**7), st.sampled_from([0.8, 0.95, 0.9999]))
def test_students_quantile_agrees_with_scipy(freedom, confidence):
    expected = stats.t.ppf((1 + confidence) / 2, freedom)
    assert student_quantile(freedom, confidence) == pytest.approx(
        expected, rel=1e-5 if confidence < 0.99 else 1e-2
    )


@given(scores, scores)
def test_estimates_agree_with_scipy(ours, theirs):
    assert statistics.interquartile_mean(ours).value == pytest.approx(stats.trim_mean(ours, 0.25))
    wins = stats.mannwhitneyu(ours, theirs, method="asymptotic").statistic
    assert statistics.probability_of_improvement(ours, theirs) == pytest.approx(
        wins / ours.size / theirs.size
    )
    if ours.std() and theirs.std():
        welch = stats.ttest_ind(ours, theirs, equal_var=False, alternative="greater")
        assert statistics.clearly_above(ours, theirs) == (welch.pvalue < 0.025)


@pytest.mark.parametrize("seeds", [3, 5, 10])
@pytest.mark.parametrize("estimate", [statistics.mean, statistics.interquartile_mean])
def test_intervals_cover_the_truth(estimate, seeds):
    samples = np.random.default_rng(seeds).normal(size=(1500, seeds))
    assert 0.93 < np.mean([low < 0 < high for _, low, high in map(estimate, samples)]) < 0.985


def test_a_winner_is_named_only_where_the_seeds_show_one():
    near, far = np.array([9.0, 10, 12]), np.array([1.0, 2, 3])
    assert statistics.conclusion({"a": far, "b": near})[0] == "b"
    winner, sentence = statistics.conclusion({"a": far, "b": near, "c": near - 1})
    assert winner is None and "cannot tell b" in sentence and "clearly above a" in sentence
    assert statistics.conclusion({"a": far[:1], "b": near[:1]})[0] is None
    equals = np.random.default_rng(0).normal(size=(600, 3, 3))
    assert (
        np.mean([bool(statistics.conclusion(dict(zip("abc", x, strict=True)))[0]) for x in equals])
        < 0.05
    )
