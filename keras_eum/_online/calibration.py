"""OMMA's own calibration: a line on each label's logit, learned from the labels as they come.

Labels add to a quadratic model of the log loss, and the line moves to its minimum after every
`BLOCK` rows. It depends on no decision, so a request is calibrated before its rows are walked. A
line stays the identity until the evidence against that is strong.

A pending row's calibrated probability is not stored: its label takes back its share of the
correction to all pending rows with its decision.
"""

from typing import Any, NamedTuple

from keras_eum._base.backend import Tensor, in_xla, tf, when
from keras_eum._base.ops import ops
from keras_eum._online.requests import Batch
from keras_eum._online.state import State
from keras_eum._rows.tasks import Task, logits_of, shift_logits

BLOCK = 64
# The step of an offset for each unit of surprise. A slope drifts less, and is harder to measure.
USUAL_RATE, _SLOPE_MEMORY = 0.05, 300.0
# By the time its labels come, a spell may be over. So the line goes this part of the way from its
# usual place, which is its mean over the latest share of the curvature, up to a limit.
_TRUST, _USUAL_SHARE, _USUAL_MEMORY = 0.5, 0.25, 2000.0
# A line takes over once it has foretold the labels better than the identity by this many nats, or
# fits them better by the second number. It gives way once its lead, at most the third, is gone.
_LEAD, _FIT, _LONGEST_LEAD = 9.0, 10.0, 30.0
# The curvature that pulls toward the identity.
_OFFSET_PRIOR, _SLOPE_PRIOR = 0.1, 0.7
# A quadratic model no longer holds where the logits have moved this far.
_REACH = 0.8
_LEAST_SLOPE, _MOST_SLOPE, _LARGEST_OFFSET = 0.05, 8.0, 30.0


class Learner(NamedTuple):
    """The calibration's parts of the state."""

    line: Tensor
    trial: Tensor
    usual: Tensor
    evidence: Tensor
    fresh: Tensor


def applied(task: Task, line: Tensor, rows: Batch) -> Tensor:
    """The rows' probabilities, calibrated if there is a line."""
    return _calibrated(task, line, rows, logits_of(rows.p, task))[0] if line.shape[0] else rows.p


def learned(
    task: Task, rate: Any, state: State, rows: Batch, length: Tensor, *, keeps_rows: bool
) -> tuple[Tensor | None, State]:
    """From the first `length` rows, and with `keeps_rows` what each was calibrated to in its turn.

    `rows.observed` says which labels teach. Without a `rate`, only evident errors are corrected.
    """
    learner = Learner(*(getattr(state, name) for name in Learner._fields))
    lessons = state.lessons + tf.cast(length, tf.float64)
    if rows.p.shape[0] == 1:
        q, learner = _taught(task, learner, rows, None, lessons % BLOCK == 0, rate)
        return q, state._replace(lessons=lessons, **learner._asdict())
    begun, size = tf.cast(state.lessons % BLOCK, tf.int32), tf.shape(rows.p)[0]
    teaching = Batch(rows.p, rows.labels, rows.observed, rows.indices)

    def next_block(i: Tensor, learner: Learner, log: Any) -> tuple[Any, ...]:
        first, is_row = i * BLOCK - begun, None
        if in_xla():  # which needs one shape
            places = first + tf.range(BLOCK)
            block = teaching.take(tf.clip_by_value(places, 0, size - 1))
            is_row = (places >= 0) & (places < length)
        else:
            block = teaching.take(slice(tf.maximum(first, 0), tf.minimum(first + BLOCK, length)))
        q, learner = _taught(task, learner, block, is_row, first + BLOCK <= length, rate)
        return i + 1, learner, log.write(i, q) if keeps_rows else log

    blocks, width = (begun + length + BLOCK - 1) // BLOCK, rows.p.shape[1]
    log: Any = ()
    if keeps_rows and in_xla():
        log = tf.TensorArray(rows.p.dtype, size // BLOCK + 2, element_shape=[BLOCK, width])
    elif keeps_rows:
        log = tf.TensorArray(rows.p.dtype, blocks, element_shape=[None, width], infer_shape=False)
    _, learner, log = tf.while_loop(lambda i, *_: i < blocks, next_block, (0, learner, log))
    state = state._replace(lessons=lessons, **learner._asdict())
    if keeps_rows and in_xla():
        # XLA would compile again for each start of a slice.
        each = tf.gather(tf.reshape(log.stack(), [-1, width]), begun + tf.range(size))
        return tf.ensure_shape(each, rows.p.shape), state
    return log.concat() if keeps_rows else None, state


def of_offsets(offsets: Tensor) -> dict[str, Tensor]:
    """The parts that apply these, until labels say otherwise."""
    nothing, curvature = 0 * offsets, 0 * offsets + 1 / USUAL_RATE
    evidence = [curvature, nothing, nothing, (curvature + _OFFSET_PRIOR) * offsets, nothing]
    trial = [offsets, nothing, nothing + _LONGEST_LEAD]
    return {
        "line": ops.stack(trial[:2]),
        "trial": ops.stack(trial),
        "usual": ops.stack([offsets, nothing, curvature]),
        "evidence": ops.stack(evidence),
    }


def _calibrated(task: Task, line: Tensor, rows: Batch, logits: Tensor) -> tuple[Tensor, Tensor]:
    """And what was added to the logits. All that is done for each entry is in its own float32."""
    own = tf.cast(line, rows.p.dtype)
    if rows.indices is not None:
        own = tf.gather(own, tf.minimum(rows.indices, line.shape[1] - 1), axis=1)
    shift = own[0] + own[1] * logits
    q = shift_logits(rows.p, shift, task)
    return tf.where(tf.reduce_any(line != 0), q, rows.p) if task == "multiclass" else q, shift


def _taught(
    task: Task, learner: Learner, rows: Batch, is_row: Tensor | None, ends: Tensor, rate: Any
) -> tuple[Tensor, Learner]:
    """By rows of one block, which they may end."""
    line, p, logits = learner.line, rows.p, logits_of(rows.p, task)
    q, shift = _calibrated(task, line, rows, logits)
    teaches = (p > 0) & (p < 1)  # no line moves the others
    teaches &= True if is_row is None else is_row[:, None]
    teaches &= True if rows.observed is None else rows.observed > 0
    error = tf.where(teaches, tf.cast(rows.labels, p.dtype) - q, 0)
    # A surprise has little curvature of its own, and would throw the line far.
    curvature = tf.where(teaches, tf.maximum(q * (1 - q), error * error / 4), 0)
    # A softmax moves a class twice: by its own line, and by the others'.
    error = error / 2 if task == "multiclass" else error
    pull = error + curvature * shift
    terms = curvature, curvature * logits, curvature * logits * logits, pull, pull * logits
    sums = tf.cast(tf.stack([rows.by_label(one, line.shape[1]) for one in terms]), tf.float64)
    learner = learner._replace(fresh=learner.fresh + sums)
    if not in_xla():
        return q, when(ends, lambda: _solved(learner, rate), learner)
    pairs = zip(_solved(learner, rate), learner, strict=True)
    return q, Learner(*(tf.where(ends, new, old) for new, old in pairs))


def _solved(learner: Learner, rate: Any) -> Learner:
    evidence = tf.unstack(learner.evidence + learner.fresh)
    weight, mixed, spread, pull, tilt = evidence
    own, other = weight + _OFFSET_PRIOR, spread + _SLOPE_PRIOR
    stretch = (own * tilt - mixed * pull) / (own * other - mixed * mixed)
    stretch = tf.clip_by_value(stretch, _LEAST_SLOPE - 1, _MOST_SLOPE - 1)
    offset = tf.clip_by_value((pull - mixed * stretch) / own, -_LARGEST_OFFSET, _LARGEST_OFFSET)
    *tried, lead = tf.unstack(learner.trial)
    lead = tf.clip_by_value(lead + _gain(tf.unstack(learner.fresh), *tried), 0, _LONGEST_LEAD)
    line, news = tf.stack([offset, stretch]), learner.fresh[0]
    memory = tf.minimum(learner.usual[2] + _USUAL_SHARE * news, _USUAL_MEMORY)
    usual = learner.usual[:2]
    usual += tf.minimum(tf.math.divide_no_nan(news, memory), 1) * (line - usual)
    if rate is None:
        line = usual + _TRUST * (line - usual)
        stays = ((learner.line[0] != 0) | (learner.line[1] != 0)) & (lead > 0)
        line = tf.where(stays | (lead > _LEAD) | (_gain(evidence, offset, stretch) > _FIT), line, 0)
    moved = _squares(evidence, *tf.unstack(line - learner.line)) / own
    kept = 1 / tf.maximum((spread - mixed * mixed / own) / _SLOPE_MEMORY, 1 + moved / _REACH**2)
    # The offset is forgotten faster, at the rows' mean logit, where that leaves the slope alone.
    lost = tf.nn.relu(kept - 1 / (weight * (USUAL_RATE if rate is None else rate) + 1e-30))
    centre = tf.math.divide_no_nan(mixed, weight)
    of_offset = weight, mixed, centre * mixed, pull, centre * pull
    evidence = [kept * one - lost * part for one, part in zip(evidence, of_offset, strict=True)]
    trial, usual = tf.stack([offset, stretch, lead]), tf.concat([usual, memory[None]], 0)
    return Learner(line, trial, usual, tf.stack(evidence), 0 * learner.fresh)


def _squares(sums: list[Tensor], offset: Tensor, stretch: Tensor) -> Tensor:
    """Of what that line adds to the logits, weighed by their curvature."""
    return sums[0] * offset * offset + (2 * sums[1] * offset + sums[2] * stretch) * stretch


def _gain(sums: list[Tensor], offset: Tensor, stretch: Tensor) -> Tensor:
    """In log-likelihood, of that line over the identity."""
    return sums[3] * offset + sums[4] * stretch - _squares(sums, offset, stretch) / 2
