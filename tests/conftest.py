import gc
import os
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("MPLBACKEND", "Agg")
# Tests run side by side, on tensors too small to share out.
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import HealthCheck, settings
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import context
from tensorflow.python.util import tf_stack

from tests.support import missing, turn_off_the_tuner

# Logical devices can only be made before TensorFlow starts.
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 4
)
turn_off_the_tuner()

settings.register_profile(
    "quick",
    max_examples=15,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")

# Tracing makes millions of objects, and each full collection would walk the libraries too.
gc.freeze()
gc.set_threshold(50_000, 20, 100)

# Slow tests do not record where each operation was made, so their errors in graphs point here.
STACK_OF_ALL_OPERATIONS = tf_stack.extract_stack()


def pytest_sessionfinish():
    gc.freeze()  # or pytest and Python walk all the graphs several times, only to exit


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    seen = set()
    for item in items:
        if item.get_closest_marker("sweep") and item.function in seen:
            item.add_marker(pytest.mark.slow)
        seen.add(getattr(item, "function", None))


@pytest.fixture(autouse=True)
def _seeded(monkeypatch, request):
    if request.node.get_closest_marker("slow"):
        context.context().clear_kernel_cache()  # which keeps 35 kB for each variable ever made
        monkeypatch.setattr(tf_stack, "extract_stack", lambda **_: STACK_OF_ALL_OPERATIONS)
    # Seeding also drops every kernel that TensorFlow has built, which tests would build again.
    monkeypatch.setattr(pywrap_tfe, "TFE_ContextClearCaches", lambda _: None)
    keras.utils.set_random_seed(0)
    yield
    keras.config.set_dtype_policy("float32")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def shared():
    folder = Path(os.environ.get("KERAS_EUM_DATA", Path(__file__).parents[2] / "shared"))
    if not (folder / "reference").is_dir():
        missing(f"No reference data in {folder}; set KERAS_EUM_DATA.")
    return folder
