import keras
import numpy as np
import pytest
from scipy import special
from sklearn.linear_model import LogisticRegression

from keras_eum.layers import Calibration
from tests.support import stream


@pytest.mark.parametrize("task", ["binary", "multiclass", "multilabel"])
@pytest.mark.parametrize("from_logits", [False, True])
def test_it_recovers_the_true_probabilities_and_saves(task, from_logits, tmp_path):
    p, y = stream(task, 20_000)
    multiclass = task == "multiclass"
    logits = 1.7 * (np.log(p) if multiclass else special.logit(p)) + np.linspace(2, 0, p.shape[1])
    outputs = (
        logits
        if from_logits
        else special.softmax(logits, 1)
        if multiclass
        else special.expit(logits)
    )
    layer = Calibration(
        task="multilabel" if task == "multilabel" else None, from_logits=from_logits
    )
    layer.adapt(outputs, y)
    assert abs(layer(outputs).numpy() - p).mean() < 0.007
    keras.Sequential([keras.Input(p.shape[1:]), layer]).save(tmp_path / "model.keras")
    np.testing.assert_array_equal(
        keras.saving.load_model(tmp_path / "model.keras")(outputs), layer(outputs)
    )


def test_it_equals_weighted_logistic_regression(rng):
    p, y = stream("binary", 5000)
    z, w = 40 * special.logit(p) + 7, np.where(y == 1, 3.0, 1) * rng.random(5000)
    layer = Calibration(from_logits=True)
    layer.adapt(z, y, sample_weight=w)
    expected = (
        LogisticRegression(C=1e9, tol=1e-9).fit(z, y, sample_weight=w).predict_proba(z)[:, 1:]
    )
    np.testing.assert_allclose(layer(z), expected, atol=2e-3)


@pytest.mark.parametrize("task", ["binary", "multiclass", "multilabel"])
def test_separable_rows_and_absent_classes_stay_finite(task):
    y = np.eye(3)[[0, 1] * 10][:, : 1 if task == "binary" else 3]
    layer = Calibration(task=task)
    layer.adapt(y, y)
    found = layer(y).numpy()
    assert ((found > 0) & (found < 1)).all()
    np.testing.assert_array_equal(found > 0.5, y)


def test_it_is_the_identity_until_adapted_and_keeps_its_width():
    p, y = stream("multilabel")
    layer = Calibration(task="multilabel")
    np.testing.assert_allclose(layer(p), p, atol=1e-6)
    with pytest.raises(ValueError, match="2 columns"):
        layer.adapt(p[:, :2], y[:, :2])
