"""Keras 3's `fit` on several hosts."""

from typing import Any

from keras_eum._base.backend import require_tensorflow, tf

__all__ = ["multi_worker_strategy"]


def multi_worker_strategy(**kwargs: Any) -> Any:
    """A `tf.distribute.MultiWorkerMirroredStrategy` that Keras 3's `fit` works under.

    Keras reduces a nested batch while it builds, and scalar logs along an axis. The stock
    strategy refuses both. Call this first in the program, with the stock arguments.
    """
    require_tensorflow("multi_worker_strategy")

    # TensorFlow recognizes the strategy by this class name in places.
    class CollectiveAllReduceStrategy(tf.distribute.MultiWorkerMirroredStrategy):
        def reduce(self, reduce_op: Any, value: Any, axis: int | None = None) -> Any:
            stock = super().reduce

            def reduce_one(leaf: Any) -> Any:
                scalar = (
                    tf.convert_to_tensor(self.experimental_local_results(leaf)[0]).shape.rank == 0
                )
                return stock(reduce_op, leaf, None if scalar else axis)

            return tf.nest.map_structure(reduce_one, value)

    return CollectiveAllReduceStrategy(**kwargs)
