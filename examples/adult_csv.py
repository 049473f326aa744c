"""From the raw Adult CSV to a SavedModel that takes its columns as they are, text included."""

import argparse
import csv
import math
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from sklearn.metrics import f1_score

import keras_eum as eum

COLUMNS = (
    *("age", "workclass", "fnlwgt", "education", "education_num", "marital_status", "occupation"),
    *("relationship", "race", "sex", "capital_gain", "capital_loss", "hours_per_week"),
    "native_country",
)
NUMERIC = {"age", "fnlwgt", "education_num", "capital_gain", "capital_loss", "hours_per_week"}
INCOMES = {"<=50K": 0, ">50K": 1}


def read_adult(path):
    raw = Path(path).read_bytes()
    text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", "replace")
    lines = csv.reader(
        text.splitlines(), delimiter=max(",;\t|", key=text.count), skipinitialspace=True
    )
    rows, labels = [], []
    for number, line in enumerate(lines, 1):
        fields = [field.strip() for field in line]
        while fields and not fields[-1]:
            fields.pop()
        # Titles and a header come before the first row, and start with no number.
        if not fields or not (rows or fields[0][:1].isdigit() or fields[-1].rstrip(".") in INCOMES):
            continue
        try:
            row = [
                float(field) if name in NUMERIC else field
                for name, field in zip(COLUMNS, fields[:-1], strict=True)
            ]
            if not all(math.isfinite(value) for value in row if isinstance(value, float)):
                raise ValueError
            labels.append(INCOMES[fields[-1].rstrip(".").upper()])
        except (ValueError, KeyError):
            raise SystemExit(
                f"{path}, line {number}: expected Adult's 14 columns in their order, with plain "
                f"numbers, then <=50K or >50K. Found: {fields}"
            ) from None
        rows.append(row)
    if not rows:
        raise SystemExit(f"{path} has no rows. Pass the UCI file adult.data.")
    columns = {
        name: np.array(values, "float32" if name in NUMERIC else object)[:, None]
        for name, values in zip(COLUMNS, zip(*rows, strict=True), strict=True)
    }
    return columns, np.array(labels)


def build(train):
    inputs, features = {}, []
    for name in COLUMNS:
        inputs[name] = keras.Input(
            (1,), dtype="float32" if name in NUMERIC else "string", name=name
        )
        if name in NUMERIC:
            encode = keras.layers.Normalization()
        else:
            encode = keras.layers.StringLookup(output_mode="multi_hot")
        encode.adapt(train[name])
        features.append(keras.ops.cast(encode(inputs[name]), "float32"))
    hidden = keras.layers.Dense(64, activation="relu")(keras.layers.concatenate(features))
    return keras.Model(inputs, keras.layers.Dense(1, activation="sigmoid")(hidden))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", help="the UCI file adult.data")
    parser.add_argument("--export", default="saved_models/adult")
    parser.add_argument("--epochs", type=int, default=10)
    arguments = parser.parse_args()

    keras.utils.set_random_seed(0)
    columns, y = read_adult(arguments.csv)
    parts = np.split(np.random.permutation(len(y)), [int(0.7 * len(y)), int(0.85 * len(y))])
    (x, y), (x_val, y_val), (x_test, y_test) = (
        ({name: tf.constant(values[rows]) for name, values in columns.items()}, y[rows])
        for rows in parts
    )

    model = build(x)
    model.compile(keras.optimizers.AdamW(3e-3), loss=eum.losses.UtilityLoss("f1"))
    batches = eum.data.stratified_batches(x, y, batch_size=128, seed=0)
    model.fit(batches, epochs=arguments.epochs, shuffle=False, verbose=2)

    rule = eum.decisions.tune_thresholds("f1", y_val, model(x_val))
    eum.export_saved_model(keras.Model(model.input, rule(model.output)), arguments.export)

    served = tf.saved_model.load(arguments.export)
    decisions = served.signatures["serving_default"](**x_test)["decisions"]
    print(f"Test F1 from the export: {f1_score(y_test, decisions):.3f}")


if __name__ == "__main__":
    main()
