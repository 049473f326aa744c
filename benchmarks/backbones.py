"""MiniLM on R52's texts, and ResNet-18 on a long-tailed Fashion-MNIST, whole or from a cache."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from benchmarks import datasets

TEXT, IMAGES = "MiniLM", "ResNet-18"
PRESETS = {
    TEXT: "hf://sentence-transformers/all-MiniLM-L6-v2",
    IMAGES: "hf://timm/resnet18.a1_in1k",
}
CLASSES = {TEXT: 52, IMAGES: 10}
CACHED_TOKENS, WHOLE_TOKENS, PIXELS = 64, 32, 64
# Fashion's classes have from 2,000 training rows down to 20.
FASHION_ROWS, FASHION_TEST_ROWS = (2000 * 0.01 ** np.linspace(0, 1, 10)).round().astype(int), 300
QUICK_ROWS = 300
_LAST_FROZEN = {TEXT: "transformer_layer_4", IMAGES: "stack3_block0_out"}


@dataclass(frozen=True)
class Rows:
    x: np.ndarray
    y: np.ndarray
    is_test: np.ndarray
    weights: np.ndarray  # which give the test rows the training rows' mix of classes


def rows_of(model: str, quick: bool) -> Rows:
    x, y, is_test = datasets.read("r52_text" if model == TEXT else "fashion_mnist")
    weights = np.ones(len(y))
    if model == IMAGES:
        ranks = np.zeros(len(y), int)
        for group in np.unique(groups := 2 * y + is_test):
            ranks[groups == group] = np.arange((groups == group).sum())
        kept = ranks < np.where(is_test, FASHION_TEST_ROWS, FASHION_ROWS[y])
        x, y, is_test = x[kept].reshape(-1, 28, 28, 1).repeat(3, axis=-1), y[kept], is_test[kept]
        weights = FASHION_ROWS[y]
    kept = np.random.default_rng(0).permutation(len(y))[:QUICK_ROWS] if quick else slice(None)
    return Rows(x[kept], y[kept], is_test[kept], weights[kept])


def task_of(model: str, tokens: int = WHOLE_TOKENS, **backbone_options: Any) -> Any:
    import keras_hub  # which reading the records does not need

    kind = keras_hub.models.TextClassifier if model == TEXT else keras_hub.models.ImageClassifier
    options = {"num_classes": CLASSES[model]}
    if backbone_options:
        options["backbone"] = keras_hub.models.Backbone.from_preset(
            PRESETS[model], **backbone_options
        )
    task = kind.from_preset(PRESETS[model], **options)
    if model == TEXT:
        task.preprocessor.sequence_length = tokens
    else:
        task.preprocessor.image_size = (PIXELS, PIXELS)
    return task


def preprocessed(task: Any, x: np.ndarray) -> Any:
    batches = tf.data.Dataset.from_tensor_slices(x).batch(64).map(task.preprocessor)
    return tf.nest.map_structure(lambda *parts: np.concatenate(parts), *batches)


def from_cache(model: str, x: np.ndarray) -> tuple[keras.Model, Any]:
    """The task's last block and head, and what its frozen layers give for these rows."""
    task = task_of(model, CACHED_TOKENS)
    body, path = task.backbone, Path(os.environ["BENCHMARK_RUNS"]) / f"{model}.npz"
    frozen = keras.Model(body.input, cut := body.get_layer(_LAST_FROZEN[model]).output)
    if not path.exists():
        inputs = preprocessed(task, x)
        masks = {"mask": inputs["padding_mask"]} if model == TEXT else {}
        partial = path.with_suffix(f".{os.getpid()}.npz")
        np.savez(partial, features=frozen.predict(inputs, verbose=0).astype("float16"), **masks)
        partial.replace(path)
    cached = dict(np.load(path))
    inputs = {
        name: keras.Input(one.shape[1:], dtype=one.dtype, name=name) for name, one in cached.items()
    }
    features = ops.cast(inputs["features"], "float32")
    if model == TEXT:
        pooled = body.pooled_dense(
            _FirstToken(body.transformer_layers[-1])(features, inputs["mask"])
        )
    else:
        pooled = task.pooler(keras.Model(cut, body.output)(features))
    tail = keras.Model(inputs, task.output_dense(task.output_dropout(pooled)))
    own = tail({name: one[:4] for name, one in cached.items()})
    np.testing.assert_allclose(own, task(task.preprocessor(x[:4])), atol=5e-3)
    return tail, cached


class _FirstToken(keras.layers.Layer):
    """An encoder layer's output for the one token that the head reads, which is far cheaper."""

    def __init__(self, encoder: Any) -> None:
        super().__init__()
        self.encoder, self.dropout = encoder, keras.layers.Dropout(encoder.dropout)

    def call(self, tokens: Any, is_token: Any) -> Any:
        parts = {name.lstrip("_"): part for name, part in vars(self.encoder).items()}
        attention, first = parts["self_attention_layer"], tokens[:, :1]
        keys, values = attention.key_dense, attention.value_dense
        query = attention.query_dense(first)[:, 0] / attention.key_dim**0.5
        # A key's bias adds the same to all of a query's scores, and the shares sum to 1.
        scores = ops.einsum("bhd,btd->bht", ops.einsum("bhk,dhk->bhd", query, keys.kernel), tokens)
        shares = ops.softmax(ops.where(is_token[:, None], scores + 0 * ops.sum(keys.bias), -1e9))
        mixed = ops.einsum("bhd,dhk->bhk", ops.matmul(shares, tokens), values.kernel) + values.bias
        attended = self.dropout(attention.output_dense(mixed[:, None]))
        first = parts["self_attention_layer_norm"](first + attended)
        more = parts["feedforward_output_dense"](parts["feedforward_intermediate_dense"](first))
        return parts["feedforward_layer_norm"](first + self.dropout(more))[:, 0]
