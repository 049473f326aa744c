import keras
import keras_hub
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from scipy import special
from sklearn import metrics

import keras_eum as eum
from keras_eum._fit.networks import layers_in
from keras_eum._fit.pretrained import pretrained_part
from tests.hub.conftest import image_task, images, text_task, texts, whole_text_task
from tests.service.cases import Client
from tests.support import Served, run_python

QUIET = {"seed": 0, "verbose": 0}


def macro_f1(y, decisions):
    return metrics.f1_score(y, np.argmax(decisions, axis=1), average="macro")


@pytest.mark.parametrize(("build", "rows"), [(whole_text_task, texts), (image_task, images)])
def test_the_defaults_fine_tune_from_raw_inputs_to_an_export(build, rows, tmp_path):
    (x, y), (x_new, y_new), task = rows(400), rows(100, seed=1), build()
    fitted = eum.fit("f1_macro", lambda: task, x, y, max_epochs=5, **QUIET)
    decisions = fitted.model.predict(x_new, verbose=0)
    assert len(fitted.scores) == 1 and macro_f1(y_new, decisions) > 0.9

    network, calibration, _ = fitted.model.layers
    logits = task.predict(x_new, verbose=0)
    np.testing.assert_allclose(network(x_new), logits, atol=1e-3)
    held_out = calibration(task.predict(np.array(x)[fitted.rows], verbose=0))
    np.testing.assert_allclose(fitted.probabilities, held_out, atol=1e-3)

    fitted.online().save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    served = Served(loaded, tmp_path / "export")("decide", inputs=x_new)
    np.testing.assert_allclose(served["probabilities"], calibration(logits), atol=1e-3)
    assert macro_f1(y_new, served["decisions"]) > 0.9

    client = Client(tmp_path / "export", f"sqlite:///{tmp_path}/ledger")
    assert client.decide([0], inputs=x_new[:1])["decisions"] == served["decisions"][:1].tolist()


def test_a_rate_that_destroys_the_encoder_is_refused():
    with pytest.raises(ValueError, match=r"no better than a constant.*lower `learning_rate`"):
        eum.fit("f1_macro", text_task, *texts(400), learning_rate=0.1, max_epochs=2, **QUIET)


def with_lora():
    task = whole_text_task()
    task.backbone.enable_lora(4)
    return task


def frozen():
    task = whole_text_task()
    task.backbone.trainable = False
    return task


def test_under_lora_the_other_weights_stay_and_are_stored_once_for_all_folds(tmp_path):
    (x, y), original = texts(300), with_lora()
    fitted = eum.fit("f1_macro", with_lora, x, y, folds=2, max_epochs=4, **QUIET)
    network, calibration, _ = fitted.model.layers
    (variants,) = (one for one in layers_in(network) if one.name.startswith("member_"))
    for name in ("token_embedding", "pooled_dense"):
        own, before = (one.backbone.get_layer(name) for one in (variants.network, original))
        np.testing.assert_equal(own.get_weights(), before.get_weights())

    tokens = original.preprocessor(x)
    each = np.stack(variants([tokens] * 2))
    distances = [abs(calibration(one) - fitted.probabilities).numpy().max(1) for one in each]
    assert np.min(distances, axis=0).max() < 1e-3
    assert np.bincount(np.argmin(distances, axis=0)).min() > 140

    fitted.model.save(tmp_path / "model.keras")
    assert (tmp_path / "model.keras").stat().st_size < 1.2 * 4 * original.count_params()
    loaded = keras.saving.load_model(tmp_path / "model.keras").layers[0]
    served = Served(loaded, tmp_path / "export")("serving_default", inputs=x)
    mean = special.softmax(each, axis=-1).mean(axis=0)
    np.testing.assert_allclose(special.softmax(*served.values(), axis=-1), mean, atol=1e-4)


def test_only_what_was_loaded_counts_as_pretrained():
    assert pretrained_part(whole_text_task(load_weights=False)) is None
    whole, adapted = pretrained_part(text_task()), pretrained_part(with_lora())
    assert {one.path.split("/")[0] for one in whole.new} == {"pooled_dense", "logits"}
    assert (whole.tuned_size, adapted.tuned_size) == (12 * 384**2, 12 * 384**2)
    assert sum("lora" in one.name for one in adapted.new) == 24


def test_a_functional_model_around_a_backbone():
    def build():
        tokens = (backbone := text_task().backbone).input
        features = keras.ops.mean(backbone(tokens)["sequence_output"], axis=1)
        return keras.Model(tokens, keras.layers.Dense(3, "softmax")(features))

    (x, y), (x_new, y_new), tokenize = texts(300), texts(100, seed=1), text_task().preprocessor
    fitted = eum.fit("f1_macro", build, tokenize(x), y, max_epochs=2, **QUIET)
    assert len(fitted.scores) == 1 and macro_f1(y_new, fitted.model(tokenize(x_new))) > 0.9


def test_pairs_of_texts(tmp_path):
    (x, y), others = texts(300), texts(300, seed=1)[0]
    task = text_task()
    fitted = eum.fit("f1_macro", lambda: task, (others, x), y, max_epochs=2, **QUIET)
    wanted = task.predict((others, x), verbose=0)
    served = Served(fitted.model.layers[0], tmp_path)(
        "serving_default", inputs_0=others, inputs_1=x
    )
    np.testing.assert_allclose(*served.values(), wanted, atol=1e-4)
    assert fitted.model.predict((others, x), verbose=0).shape == (300, 3)


def test_a_byte_pair_tokenizer(tmp_path):
    letters = ["<s>", "<pad>", "</s>", "<mask>", "Ġ", "a", "b", "ab", *"0123456789"]
    vocabulary = {letter: place for place, letter in enumerate(letters)}
    tokenizer = keras_hub.models.RobertaTokenizer(vocabulary=vocabulary, merges=["a b"])
    backbone = keras_hub.models.RobertaBackbone(len(letters), 1, 2, 16, 16, 0.0, 12)
    preprocessor = keras_hub.models.RobertaTextClassifierPreprocessor(tokenizer, sequence_length=12)
    task, y = keras_hub.models.RobertaTextClassifier(backbone, 2, preprocessor), np.arange(200) % 2
    x = [f"{'ab' if label else 'ba'} {number}" for number, label in enumerate(y)]
    options = {"folds": 1, "max_epochs": 2, "batch_size": 32, "learning_rate": 0.01, **QUIET}
    eum.fit("f1", lambda: task, x, y, **options).model.save(tmp_path / "model.keras")
    served = Served(keras.saving.load_model(tmp_path / "model.keras"), tmp_path / "export")
    np.testing.assert_array_equal(served("serving_default", inputs=x)["decisions"].argmax(1), y)


def test_a_frame_of_texts_and_one_task_for_several_folds():
    (x, y), task = texts(200), text_task()
    with pytest.raises(ValueError, match="Each network must be new"):
        eum.fit("f1_macro", lambda: task, x, y, folds=2, **QUIET)
    frame = pd.DataFrame({"text": x})
    model = eum.fit("f1_macro", text_task, frame, y, max_epochs=4, **QUIET).model
    assert macro_f1(y, model.predict(frame, verbose=0)) > 0.9


def test_masks_are_resized_with_their_images():
    def segmenter():
        backbone = keras.Sequential([keras.Input((8, 8, 3)), keras.layers.Conv2D(4, 1)])
        preprocessor = keras_hub.models.ImageSegmenterPreprocessor(
            keras_hub.layers.ImageConverter(image_size=(8, 8), scale=1 / 255),
            resize_output_mask=True,
        )
        return Segmenter(backbone, preprocessor)

    class Segmenter(keras_hub.models.ImageSegmenter):
        def __init__(self, backbone, preprocessor):
            self.backbone, self.preprocessor = backbone, preprocessor
            pixels = keras.Input((8, 8, 3))
            super().__init__(inputs=pixels, outputs=keras.layers.Conv2D(2, 1)(backbone(pixels)))

    small = np.random.default_rng(0).random((40, 4, 4)) < 0.3
    masks = small.repeat(4, axis=1).repeat(4, axis=2).astype("int32")
    x = np.repeat(255.0 * masks[..., None], 3, axis=-1)
    fitted = eum.fit("f1_macro", segmenter, x, masks, folds=2, learning_rate=0.1, **QUIET)
    np.testing.assert_array_equal(fitted.labels, masks[:, ::2, ::2])
    decided = fitted.model.predict(x, verbose=0).argmax(axis=-1)
    np.testing.assert_array_equal(decided, masks[:, ::2, ::2])


def test_a_folder_of_texts_on_two_replicas(tmp_path):
    for number, (text, label) in enumerate(zip(*texts(200), strict=True)):
        (tmp_path / str(label)).mkdir(exist_ok=True)
        (tmp_path / str(label) / f"{number}.txt").write_text(text)
    dataset, (x_new, y_new) = keras.utils.text_dataset_from_directory(tmp_path), texts(100, seed=1)
    devices = ["CPU:0", "CPU:1"]
    with tf.distribute.MirroredStrategy(devices, tf.distribute.ReductionToOneDevice()).scope():
        fitted = eum.fit("f1_macro", text_task, dataset, max_epochs=4, **QUIET)
    served = Served(fitted.online(), tmp_path / "export")("serving_default", inputs=x_new)
    assert macro_f1(y_new, served["decisions"]) > 0.9


def test_texts_on_jax():
    script = (
        "import keras_eum as eum\n"
        "from tests.hub.test_fine_tuning import *\n"
        "fitted = eum.fit('f1_macro', frozen, *texts(300), folds=2, **QUIET)\n"
        "x, y = texts(50, seed=1)\n"
        "print(macro_f1(y, fitted.model.predict(x, verbose=0)))"
    )
    assert float(run_python("-c", script, KERAS_BACKEND="jax")) > 0.9
