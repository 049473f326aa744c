"""What a call may be given."""

import keras
import numpy as np
import pytest

from keras_eum.layers import OMMA
from tests.support import (
    counts_in,
    stream,
)


def test_bad_requests_are_named():
    p, y = stream("multilabel", 6)
    omma = OMMA("f1_macro", task="multilabel")
    with pytest.raises(ValueError, match="nan"):
        omma.decide(np.full((1, 9), np.nan))  # and does not fix the number of labels
    omma.decide(p)
    for call, message in [
        (lambda: omma.decide(p[:, :3]), "3 column.*4"),
        (lambda: omma.decide(p[0]), "even for one row"),
        (lambda: omma.feedback(y, probabilities=p, decisions=p), "`decisions` must be 0 or 1"),
        (lambda: omma.feedback(y, probabilities=p, decisions=y[:1]), "`decisions` does not fit"),
        (lambda: omma.feedback(y, probabilities=p, decisions=y, receipt=p), "`receipt` must be"),
        (lambda: omma.replay(p, None), "`y_true` is None"),
        (lambda: OMMA("f1_macro").decide(p), "task="),
        (lambda: OMMA("f1_macro", task="multilabel", top_k=5).decide(p), "top_k=5"),
        (lambda: OMMA("f1", smoothing=0), "smoothing=0"),
        (lambda: OMMA("f1").get_state(), "num_labels="),
        (lambda: OMMA(lambda c: keras.ops.sqrt(-c.tp)).decide([0.5]), "finite gradient"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert counts_in(omma.get_state(), 4).sum() == 24


def test_one_multilabel_row_is_not_taken_for_a_column():
    with pytest.raises(ValueError, match="even for one row"):
        OMMA("f1_macro", task="multilabel").decide([0.9, 0.1, 0.3])
