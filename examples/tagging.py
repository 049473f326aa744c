"""Give each document exactly 3 tags, for macro F1, while the true tags arrive late."""

import argparse
from collections import deque

import keras
import numpy as np
from sklearn.datasets import make_multilabel_classification
from sklearn.metrics import f1_score

import keras_eum as eum

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rows", type=int, default=20_000)
rows = parser.parse_args().rows

keras.utils.set_random_seed(0)
words, tags = make_multilabel_classification(rows, 200, n_classes=30, n_labels=3, random_state=0)
x, x_val, x_live = np.split(np.log1p(words), [rows // 2, rows * 6 // 10])
y, y_val, y_live = np.split(tags, [rows // 2, rows * 6 // 10])

model = keras.Sequential([keras.Input((200,)), keras.layers.Dense(30)])
loss = eum.losses.UtilityLoss("f1_macro", task="multilabel", from_logits=True)
model.compile(keras.optimizers.AdamW(1e-2), loss=loss, steps_per_execution=50)
batches = eum.data.stratified_batches(x, y, batch_size=128, task="multilabel", seed=0)
model.fit(batches.repeat(), steps_per_epoch=1500, shuffle=False, verbose=0)

calibration = eum.layers.Calibration(task="multilabel", from_logits=True)
calibration.adapt(model(x_val), y_val)
probabilities = calibration(model(x_live)).numpy()

omma = eum.layers.OMMA("f1_macro", task="multilabel", top_k=3)
decisions = np.zeros_like(probabilities)
waiting = deque()
for request in np.array_split(np.arange(len(x_live)), len(x_live) // 50):
    decisions[request] = omma.decide(probabilities[request])
    waiting.append(request)
    if len(waiting) > 10:  # the true tags come 500 documents later
        late = waiting.popleft()
        omma.feedback(y_live[late], probabilities=probabilities[late], decisions=decisions[late])

most_probable = probabilities >= np.sort(probabilities, axis=1)[:, [-3]]
print(
    f"Macro F1 of the 3 most probable tags: {f1_score(y_live, most_probable, average='macro'):.3f}"
)
print(f"Macro F1 of OMMA's 3 tags: {f1_score(y_live, decisions, average='macro'):.3f}")
