"""Models with a task's preprocessor, as release 0.3.0 wrote them, must keep opening."""

import keras
import numpy as np
import pytest

from tests.support import ROOT

FOLDER = ROOT / "tests" / "releases" / "0.3.0" / "hub"


@pytest.mark.parametrize("name", ["fitted", "chained"])
def test_a_stored_model_takes_raw_pixels(name):
    stored, model = (
        np.load(FOLDER / "expected.npz"),
        keras.saving.load_model(FOLDER / f"{name}.keras"),
    )
    assert stored[name].any(axis=0).sum() > 1
    np.testing.assert_array_equal(model.predict(stored["x"], verbose=0), stored[name])
