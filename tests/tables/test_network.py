"""What the estimator puts around a table: scaling, bins and the default network."""

import importlib.util
import tracemalloc

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from keras_eum._fit.batches import Batches
from keras_eum._tables import default_network
from keras_eum._tables.layers.bins import Bins, fitted_bins
from keras_eum._tables.scaling import fitted_scaling
from keras_eum.sklearn import EUMClassifier
from tests.support import missing, run_python


@given(st.integers(0, 99), st.integers(-20, 20), st.sampled_from([0, 1, 1e6]))
def test_scaling_forgets_unit_and_origin_on_the_host_and_in_the_model(seed, power, origin):
    x = np.random.default_rng(seed).lognormal(size=(60, 3))
    x[::7, 1] = np.nan
    changed = (x + origin) * 10.0**power
    layer, expected = fitted_scaling(changed), fitted_scaling(x).on_host(x)
    np.testing.assert_array_equal(expected[:, 3], np.isnan(x[:, 1]))
    for found in (layer.on_host(changed), layer(changed)):
        np.testing.assert_allclose(found, expected, atol=1e-3, equal_nan=False)


def test_counts_get_one_length_and_stay_sparse_whether_or_not_they_came_so(rng):
    counts = rng.poisson(0.05, (200, 300)).astype("float32")
    x = np.c_[counts, rng.normal(5, 1, 200)]
    found = fitted_scaling(sparse.csr_array(x)).on_host(x)
    np.testing.assert_allclose(found, fitted_scaling(x)(x), atol=1e-5)
    np.testing.assert_allclose(np.linalg.norm(found[:, :300], axis=1), 3, rtol=1e-5)
    np.testing.assert_array_equal(found[:, :300] > 0, counts > 0)
    assert np.median(found[:, 300]) == pytest.approx(0, abs=0.05)


def test_a_columns_bins_add_up_to_its_place_among_the_edges(rng):
    values = np.where(rng.random(2000) < 0.9, 0, rng.lognormal(size=2000)).astype("float32")
    weights = fitted_bins({1: values}, 20)
    layer, x = Bins(count=len(weights[0])), np.c_[values * 0, values]
    layer.set_weights(weights)
    edges = np.append(weights[1], values.max())
    places = np.interp(values, edges, np.arange(len(edges)))
    assert 10 <= len(edges) <= 21
    np.testing.assert_allclose(np.sum(layer(x)[:, 2:], 1), places - places.mean(), atol=1e-3)


@pytest.mark.parametrize(
    ("positives", "columns", "earned"), [(4000, 3, True), (900, 3, False), (4000, 99, False)]
)
def test_bins_are_earned_by_positives_and_by_rows_for_each_column(positives, columns, earned, rng):
    x, y = rng.normal(size=(10_000, columns)), (np.arange(10_000) < positives).astype(int)
    rows = Batches.of("x", x, y, None, 64)
    trains = [rows.only(rows.rows[::2]), rows.only(rows.rows[1::2])]
    build = default_network.builder(x, [[fitted_scaling(x)]] * 2, trains, 1, 4)
    first, second = build(), build()
    assert isinstance(first.layers[0], Bins) == earned
    assert [one.shape for one in first.weights] == [one.shape for one in second.weights]


@pytest.mark.slow
def test_sparse_rows_never_become_dense_as_a_whole(rng):
    rows, width = 12_000, 8000
    places = np.repeat(np.arange(rows), 5), rng.integers(width, size=5 * rows)
    x = sparse.csr_array((np.ones(5 * rows, "float32"), places), (rows, width))
    y = x[:, :800].sum(axis=1) > 0
    estimator = EUMClassifier("f1", hidden_units=4, max_epochs=2, folds=1, learning_rate=0.03)
    tracemalloc.start()
    score = estimator.fit(x, y).score(x, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert score > 0.75 and peak < 4 * rows * width / 2
    member = estimator.model_.layers[0].layers[-1].get_layer("member_0")
    assert sum(isinstance(layer, keras.layers.Dense) for layer in member.layers) == 2


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_the_estimator_on_other_backends(backend):
    if importlib.util.find_spec(backend) is None:
        missing(f"No {backend}; install the extra of that name.")
    scores = run_python(
        "-m", "tests.estimator.on_backend", KERAS_BACKEND=backend, JAX_PLATFORMS="cpu"
    )
    assert len(scores.split()) == 3 and min(map(float, scores.split())) > 0.9
