"""A BentoML service around an export with OMMA. It needs TensorFlow, and not keras_eum."""

import logging
import math
import os
import threading
from functools import reduce

import bentoml
import numpy as np
import snapshots
import tensorflow as tf
from bentoml.exceptions import InvalidArgument


# One process holds the state; the export's own lock keeps its threads apart.
@bentoml.service(workers=1, threads=8)
class Decider:
    def __init__(self):
        self.export = tf.saved_model.load(os.environ["EUM_EXPORT"])
        if "state" in self.inputs_of("decide"):
            raise ValueError("This service keeps the state itself. Export with state='internal'.")
        self.path = os.environ["EUM_STATE"]
        self.owner = snapshots.identify(os.environ["EUM_EXPORT"])
        if (state := snapshots.resume(self.path, os.environ["EUM_EXPORT"])) is not None:
            self.export.signatures["set_state"](state=tf.constant(state))
        self.writing, self.stopping = threading.Lock(), threading.Event()
        self.snapshot()  # fails now, rather than later, if the path cannot be written
        threading.Thread(target=self.keep_snapshots, daemon=True).start()

    @bentoml.api
    def decide(self, inputs: dict[str, list]) -> dict:
        return self.call("decide", inputs)

    @bentoml.api
    def feedback(self, inputs: dict[str, list]) -> dict:
        each_row = np.ravel(self.call("feedback", inputs)["utility"]).tolist()
        return {"utility": each_row[0] if each_row else None}

    @bentoml.api
    def state(self) -> dict:
        return self.call("get_state", {})

    @bentoml.api
    def report(self) -> dict:
        nested = {}
        for path, value in self.call("report", {}).items():
            *parents, name = path.split(".")
            entry = reduce(lambda entry, key: entry.setdefault(key, {}), parents, nested)
            flag = name in ("exact", "met", "holds")
            entry[name] = None if math.isnan(value) else bool(value) if flag else value
        return nested

    @bentoml.on_shutdown
    def stop(self):
        self.stopping.set()
        self.snapshot()

    def inputs_of(self, signature):
        return self.export.signatures[signature].structured_input_signature[1]

    def call(self, signature, inputs):
        specs = self.inputs_of(signature)
        if set(specs) == {"request"}:  # which is not read, and which older exports lack
            inputs = {"request": 1}
        if set(inputs) != set(specs):
            raise InvalidArgument(
                f"`inputs` must have the keys {sorted(specs)}, not {sorted(inputs)}."
            )
        try:
            tensors = {name: as_tensor(inputs[name], spec) for name, spec in specs.items()}
            outputs = self.export.signatures[signature](**tensors)
        except (tf.errors.InvalidArgumentError, TypeError, ValueError) as error:
            raise InvalidArgument(str(error).rpartition("assertion failed: ")[2]) from None
        return {name: value.numpy().tolist() for name, value in outputs.items()}

    def snapshot(self):
        with self.writing:
            state = np.array(self.call("get_state", {})["state"])
            snapshots.write(self.path, state, self.owner)

    def keep_snapshots(self):
        while not self.stopping.wait(float(os.environ["EUM_SNAPSHOT_SECONDS"])):
            try:
                self.snapshot()
            except OSError:
                logging.exception("No snapshot was written; the previous one stands.")


def as_tensor(values, spec):
    if not values:  # JSON cannot show the width of an empty batch
        return tf.constant(
            np.zeros([size or 0 for size in spec.shape]).astype(spec.dtype.as_numpy_dtype)
        )
    return tf.constant(values, spec.dtype)
