from functools import partial

import numpy as np
import pytest
from matplotlib import pyplot
from scipy import special, stats
from sklearn import calibration, metrics

import keras_eum as eum
from keras_eum import plots
from keras_eum.baselines import OnlineFrankWolfe
from tests.support import stream


@pytest.fixture
def ax():
    yield pyplot.subplots()[1]
    pyplot.close("all")


def test_the_utility_curve_and_its_chosen_point(ax):
    p, y = stream("binary")
    assert plots.utility_curve("f1", y, p, ax=ax) is ax
    curve, _, point = ax.lines
    for threshold, value in curve.get_xydata()[::40]:
        assert value == pytest.approx(metrics.f1_score(y, p >= threshold))
    assert point.get_ydata()[0] == pytest.approx(max(metrics.f1_score(y, p >= t) for t in p))


def test_a_constraint_shows_its_parts(ax):
    p, y = stream("binary")
    goal = eum.utilities.Constrained("precision", at_least={"recall": 0.9})
    axes = plots.utility_curve(goal, y, p)
    assert axes.get_legend_handles_labels()[1][:2] == ["precision", "recall (≥ 0.9)"]
    assert metrics.recall_score(y, p >= axes.lines[-1].get_xdata()[0]) >= 0.9


@pytest.mark.parametrize("digits", [1, 9])
def test_the_reliability_diagram_equals_scikit_learns(digits, ax):
    p, y = stream("binary", 2000)
    p = p.astype("float64").round(digits)
    observed, predicted = calibration.calibration_curve(y, p[:, 0], n_bins=10)
    line = plots.reliability_diagram(y, p, ax=ax).lines[1]
    np.testing.assert_allclose(line.get_data(), [predicted, observed], rtol=1e-5)
    first = y[p[:, 0] <= 0.1]
    wanted = stats.binomtest(int(first.sum()), len(first)).proportion_ci()
    np.testing.assert_allclose(ax.collections[0].get_segments()[0][:, 1], wanted, rtol=1e-6)


@pytest.mark.parametrize(("columns", "top_k", "lines"), [(3, None, 4), (12, None, 2), (12, 2, 1)])
def test_the_stream_history_leaves_the_layer_alone(columns, top_k, lines, ax):
    p, y = stream("multilabel", 300, columns)
    omma = eum.layers.OMMA("f1_macro", task="multilabel", top_k=top_k)
    plots.stream_history(omma, y, p, n_points=5, ax=ax)
    assert not omma.built and len(ax.lines) == lines
    assert ax.lines[0].get_ydata()[-1] == pytest.approx(
        metrics.f1_score(y, omma.replay(p, y), average="macro")
    )


def test_the_stream_history_of_online_frank_wolfe(ax):
    p, y = stream("binary", 60)
    layer = OnlineFrankWolfe("f1")
    (line,) = plots.stream_history(layer, y, p, n_points=3, ax=ax).lines
    assert line.get_ydata()[-1] == pytest.approx(metrics.f1_score(y, layer.replay(p, y)))


def test_logits_are_drawn_as_their_probabilities(ax):
    p, y = stream("binary")
    for plot in (partial(plots.utility_curve, "f1"), plots.reliability_diagram):
        expected = plot(y, p).lines[-1].get_xydata()
        found = plot(y, special.logit(p), from_logits=True).lines[-1].get_xydata()
        np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.slow
def test_bands_are_the_reports_intervals_and_bounds_are_drawn():
    p, y = stream("binary", 300)
    goal = eum.utilities.Constrained("precision", at_least={"recall": 0.9})
    omma = eum.layers.OMMA(goal)
    curve = plots.utility_curve(goal, y, p, threshold=0.3)
    history = plots.stream_history(omma, y, p, n_points=3)
    for ax, place, decisions in ((curve, 0.3, p >= 0.3), (history, 300, omma.replay(p, y))):
        found = eum.report(goal, y, decisions)
        for band, name in zip(ax.collections, ("precision", "recall"), strict=True):
            edges = [height for at, height in band.get_paths()[0].vertices if at == place]
            assert [min(edges), max(edges)] == pytest.approx(
                [found[name]["low"], found[name]["high"]]
            )
        assert [0.9, 0.9] in [list(line.get_ydata()) for line in ax.lines]
    assert not plots.utility_curve(goal, y, p, confidence=None).collections
    pyplot.close("all")
