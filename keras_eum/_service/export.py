"""A loaded export, called with arrays."""

import hashlib
import importlib.util
import json
from pathlib import Path
from typing import Any

import numpy as np

from keras_eum._base.assertions import reason_of
from keras_eum._base.backend import tf
from keras_eum._export import manifest
from keras_eum._service.refusal import Refusal

Arrays = dict[str, np.ndarray]


def checksum(folder: Path) -> str:
    """The index holds a checksum of each weight."""
    parts = ("saved_model.pb", "variables/variables.index")
    return hashlib.sha256(b"".join((folder / part).read_bytes() for part in parts)).hexdigest()


class Export:
    def __init__(self, folder: Path) -> None:
        if importlib.util.find_spec("tensorflow_text"):  # which has a tokenizer's operations
            importlib.import_module("tensorflow_text")
        self.folder, self.checksum = folder, checksum(folder)
        self._loaded = tf.saved_model.load(str(folder))
        self.signatures = self._loaded.signatures
        self.manifest = manifest.read(self._loaded)
        self.omma_config = json.dumps(self.manifest and self.manifest.omma)
        self.classes = self.manifest.classes if self.manifest else None

    def inputs(self, signature: str = "serving_default") -> dict[str, Any]:
        return self.signatures[signature].structured_input_signature[1]

    def outputs(self, signature: str = "serving_default") -> dict[str, Any]:
        return self.signatures[signature].structured_outputs

    def call(self, signature: str, given: dict[str, Any]) -> Arrays:
        """With what it takes of `given`."""
        given = {"request": 0} | given
        specs = self.inputs(signature)
        tensors = {name: tf.constant(given[name], spec.dtype) for name, spec in specs.items()}
        try:
            outputs = self.signatures[signature](**tensors)
        except tf.errors.InvalidArgumentError as error:
            # Before the reason comes the stack of the program that exported, and after it, nodes.
            reason = reason_of(error).partition("\n\t [[")[0].splitlines()[-1]
            raise Refusal(f"The model refused {', '.join(map(repr, specs))}: {reason}") from None
        except UnicodeDecodeError:  # of TensorFlow's own message
            texts = [name for name, spec in specs.items() if spec.dtype == tf.string]
            raise Refusal(f"The model refused bytes in {texts} that are no UTF-8.") from None
        return {name: np.asarray(one) for name, one in outputs.items()}
