"""Per-pixel classes, trained for mean intersection over union, with unlabelled pixels."""

import argparse

import keras
import numpy as np

import keras_eum as eum

SIZE, CLASSES, UNLABELLED = 24, 3, 255

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--images", type=int, default=2000)
parser.add_argument("--epochs", type=int, default=10)
arguments = parser.parse_args()
keras.utils.set_random_seed(0)


def draw(count):
    """A bright square and a small dark one on noise. The border has no labels."""
    masks = np.zeros((count, SIZE, SIZE), "int32")
    for mask in masks:
        for label, side in ((1, 8), (2, 3)):
            top, left = np.random.randint(SIZE - side, size=2)
            mask[top : top + side, left : left + side] = label
    images = np.array([0, 1, -1])[masks] + np.random.normal(0, 0.5, masks.shape)
    masks[:, [0, -1]] = masks[:, :, [0, -1]] = UNLABELLED
    return images[..., None].astype("float32"), masks


model = keras.Sequential(
    [
        keras.Input((SIZE, SIZE, 1)),
        keras.layers.Conv2D(8, 3, padding="same", activation="relu"),
        keras.layers.Conv2D(CLASSES, 3, padding="same"),
    ]
)
# Every pixel is a row, so plain batches already hold enough of each class.
options = {"from_logits": True, "ignore_class": UNLABELLED}
model.compile(
    keras.optimizers.Adam(1e-2),
    loss=eum.losses.UtilityLoss("jaccard_macro", **options),
    weighted_metrics=[eum.metrics.UtilityScore("jaccard_macro", **options)],
)
model.fit(*draw(arguments.images), batch_size=16, epochs=arguments.epochs, verbose=2)
scores = model.evaluate(*draw(200), return_dict=True, verbose=0)
print(f"Test mean IoU: {scores['jaccard_macro']:.3f}")
