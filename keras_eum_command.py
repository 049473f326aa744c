"""Starts `keras-eum`. It is outside the package, whose import loads TensorFlow."""

import os


def main() -> None:
    # TensorFlow would log the values of each refused request.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    from keras_eum._service import command

    command.main()
