"""Stratified `tf.data` batches whose sample weights carry the class priors."""

from keras_eum.data._batches import stratified_batches
from keras_eum.data._streams import stratified_stream

__all__ = ["stratified_batches", "stratified_stream"]
