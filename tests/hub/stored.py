"""Writes a tiny task's stored formats: `python -m tests.hub.stored FOLDER`."""

import sys
from pathlib import Path

import keras
import keras_hub
import numpy as np

import keras_eum as eum
from keras_eum._fit.networks import layers_in
from tests.hub.conftest import images


def tiny_task():
    backbone = keras_hub.models.ResNetBackbone([64], [1], [64], [1], [1], "basic_block")
    converter = keras_hub.layers.ResNetImageConverter(image_size=(8, 8), scale=1 / 255)
    preprocessor = keras_hub.models.ResNetImageClassifierPreprocessor(converter)
    return keras_hub.models.ResNetImageClassifier(backbone, 3, preprocessor)


if __name__ == "__main__":
    (folder := Path(sys.argv[1])).mkdir()  # refuses to write over a release's files
    x, y = images(200)
    options = {"folds": 1, "max_epochs": 10, "learning_rate": 0.03, "seed": 0, "verbose": 0}
    fitted, task = eum.fit("f1_macro", tiny_task, x, y, **options), tiny_task()
    task.set_weights(
        next(one for one in layers_in(fitted.model) if type(one) is type(task)).get_weights()
    )
    rule = eum.decisions.tune_thresholds("f1_macro", y, 1.0 * np.eye(3)[y], from_logits=True)
    outputs = {}
    for name, model in (("fitted", fitted.model), ("chained", keras.Sequential([task, rule]))):
        outputs[name] = model.predict(x[:20], verbose=0)
        model.save(folder / f"{name}.keras")
    np.savez_compressed(folder / "expected.npz", x=x[:20], **outputs)
