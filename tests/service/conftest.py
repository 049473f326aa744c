import uuid

import keras
import pytest

import keras_eum as eum
from benchmarks import postgres
from tests.service.cases import capped
from tests.support import missing


@pytest.fixture(scope="session")
def cluster():
    if not postgres.programs():
        missing("PostgreSQL is not installed.")
    with postgres.cluster() as running:
        yield running


@pytest.fixture
def sqlite(tmp_path):
    return f"sqlite:///{tmp_path}/ledger.sqlite"


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)])
def database(request, sqlite):
    if request.param == "sqlite":
        return sqlite
    return request.getfixturevalue("cluster").new_database(f"test_{uuid.uuid4().hex}")


@pytest.fixture(scope="session")
def plain(tmp_path_factory):
    """An export of `OMMA("f1")` alone."""
    eum.export_saved_model(
        eum.layers.OMMA("f1", num_labels=1), path := tmp_path_factory.mktemp("f1")
    )
    return path


@pytest.fixture(scope="session")
def with_cap(tmp_path_factory):
    """The sigmoid of the input `logit`, and then `capped()`."""
    layers = [keras.Input((1,), name="logit"), keras.layers.Activation("sigmoid"), capped()]
    eum.export_saved_model(keras.Sequential(layers), path := tmp_path_factory.mktemp("cap"))
    return path
