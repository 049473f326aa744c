"""What both samplers do around an epoch: seed it, shard it and state its length."""

import json
import os
import secrets
import zlib
from collections.abc import Callable
from typing import Any

from keras_eum._base import arguments
from keras_eum._base.backend import Tensor, tf


def shared_seed(seed: int | None, input_context: Any) -> int:
    """The given seed, or a fresh one; among several workers, one that all arrive at."""
    if seed is not None:
        return arguments.integer("seed", seed, least=0)
    cluster = json.loads(os.environ.get("TF_CONFIG") or "{}").get("cluster", {})
    pipelines = 1 if input_context is None else input_context.num_input_pipelines
    if pipelines > 1 or sum(len(hosts) for hosts in cluster.values()) > 1:
        return zlib.crc32(json.dumps(cluster, sort_keys=True).encode())
    return secrets.randbits(62)


def untuned(dataset: Any) -> Any:
    """For one with nothing to tune: closing an iterator can wait a minute for the tuner."""
    options = tf.data.Options()
    options.autotune.enabled = False
    return dataset.with_options(options)


class Epochs:
    def __init__(self, batch_size: Any, balance: Any, seed: Any, input_context: Any) -> None:
        most = arguments.MOST_BATCH_ROWS
        self.batch_size = arguments.integer("batch_size", batch_size, least=1, most=most)
        self.balance = balance
        if balance is not None:
            self.balance = arguments.number("balance", balance, least=0, most=1)
        self.seed, self._context = shared_seed(seed, input_context), input_context

    def of(self, one_epoch: Callable[[Tensor], Any], fetch: Callable[..., Any], steps: int) -> Any:
        """`one_epoch(key)` with a new key on each pass. `fetch` sees this worker's rows only."""
        batches = self._batches(one_epoch, steps)
        policy = tf.data.experimental.AutoShardPolicy.DATA
        if self._context is not None:
            batches, local_replicas = _own_replicas(batches, self.batch_size, self._context)
            steps, policy = steps * local_replicas, tf.data.experimental.AutoShardPolicy.OFF
        options = tf.data.Options()
        options.experimental_distribute.auto_shard_policy = policy
        length = tf.data.experimental.assert_cardinality(self._length(steps))
        return untuned(batches.map(fetch).apply(length).prefetch(2).with_options(options))

    def _batches(self, one_epoch: Callable[[Tensor], Any], steps: int) -> Any:
        return _epoch_keys(self.seed).take(1).flat_map(one_epoch)

    def _length(self, steps: int) -> int:
        return steps


class EndlessEpochs(Epochs):
    """From the batch `start` on. Every pass is the same, so a look at one changes no other."""

    def __init__(self, batch_size: int, seed: int, start: int) -> None:
        super().__init__(batch_size, None, seed, None)
        self._start = start

    def _batches(self, one_epoch: Callable[[Tensor], Any], steps: int) -> Any:
        # Made within a function, the generator of keys is new in each pass.
        keys = tf.data.Dataset.range(1).flat_map(lambda _: _epoch_keys(self.seed).take(1).repeat())
        done, begun = divmod(self._start, steps)
        # With the first key, a seed would no longer give its published figures.
        return keys.skip(1 + done).flat_map(one_epoch).skip(begun)

    def _length(self, steps: int) -> int:
        return int(tf.data.INFINITE_CARDINALITY)


def _epoch_keys(seed: int) -> Any:
    # `Dataset.random` would mix in TensorFlow's global seed, which workers need not share.
    spec = tf.TensorSpec([], tf.int64)
    variant = tf.raw_ops.RandomDatasetV2(
        seed=seed % 2**63,
        seed2=1,
        seed_generator=tf.raw_ops.DummySeedGenerator(),
        rerandomize_each_iteration=True,
        output_types=[spec.dtype],
        output_shapes=[spec.shape],
    )
    return tf.data.experimental.from_variant(variant, spec)


def _own_replicas(batches: Any, batch_size: int, context: Any) -> tuple[Any, int]:
    """Of each global batch, the parts of this worker's replicas, one after another."""
    replicas = context.num_replicas_in_sync
    if batch_size % replicas or replicas % context.num_input_pipelines:
        raise ValueError(
            f"batch_size={batch_size} cannot be split evenly over {replicas} replicas on "
            f"{context.num_input_pipelines} workers. Use a multiple of {replicas}."
        )
    local = replicas // context.num_input_pipelines
    first = context.input_pipeline_id * local

    def own(part: Tensor) -> Tensor:
        return tf.stack(tf.split(part, replicas)[first : first + local])

    return batches.map(lambda *batch: tf.nest.map_structure(own, batch)).unbatch(), local
