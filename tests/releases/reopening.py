"""A stored export beside a new one, and a state that resumes."""

import numpy as np
import tensorflow as tf

import keras_eum as eum


def state_of(served):
    """The exports of 0.1.0 and 0.2.0 take no `request`."""
    signature = served.signatures["get_state"]
    return signature(**dict.fromkeys(signature.structured_input_signature[1], 0))["state"]


def stored_and_fresh(folder, model, scratch):
    """The release's export, and the same model exported today."""
    eum.export_saved_model(model, scratch)
    return [tf.saved_model.load(str(path)) for path in (folder / "export", scratch)]


def pause_and_resume(omma, p, y, context=None):
    """A state with labels pending, and what follows from it, for `check_resumed`."""
    decided, receipt = omma.decide(p, return_receipt=True, context=context)
    stored = {"p": p, "y": y, "decided": decided, "receipt": receipt, "state": omma.get_state()}
    omma.feedback(y, probabilities=p, decisions=decided, receipt=receipt, context=context)
    stored |= {"decisions": omma.decide(p, context=context), "next_state": omma.get_state()}
    return stored | (context or {})


def check_resumed(omma, stored):
    p, context = stored["p"], {"amount": stored["amount"]} if "amount" in stored else None
    omma.set_state(stored["state"])
    np.testing.assert_array_equal(omma.get_state(), stored["state"])
    pending = {"probabilities": p, "decisions": stored["decided"], "receipt": stored["receipt"]}
    omma.feedback(stored["y"], **pending, context=context)
    np.testing.assert_array_equal(omma.decide(p, context=context), stored["decisions"])
    for state in (omma.get_state(), eum.merge_states(stored["state"], [omma.get_state()])):
        np.testing.assert_allclose(state, stored["next_state"], atol=1e-9)
