"""`OMMA`: decides row by row for a utility, from the counts so far."""

import threading
from collections.abc import Mapping
from functools import partial
from typing import Any, Self

import keras
import numpy as np

from keras_eum._base import arguments
from keras_eum._base.backend import Tensor, tf
from keras_eum._base.keras_private import HostVariable, is_inferring_shapes, mask_of
from keras_eum._goal.gains import Line
from keras_eum._goal.objective import SMOOTHING, Objective, views_of
from keras_eum._goal.trade_offs import warn_if_gamed
from keras_eum._online import handover, loading, monitoring, step
from keras_eum._online.policy import Policy, Walk
from keras_eum._online.requests import Reader, Request, from_arguments
from keras_eum._online.runner import Runner
from keras_eum._online.steering import Steered
from keras_eum._online.stores import Locked, Passed
from keras_eum._rows.confusion import Counts
from keras_eum._rows.context import View, names_in, picked
from keras_eum._rows.tasks import Task, column_count, resolve_task
from keras_eum._statistics.figures import Report
from keras_eum.layers._recording import Call, recorded, recording
from keras_eum.layers._rule import DecisionRule, Shift, break_even, make_rule, thresholds_for
from keras_eum.layers._streaming import StreamingLayer
from keras_eum.utilities._lookup import UtilityLike

_BUILDING = threading.RLock()
_RESTARTS = [partial(handover.restarted, expects_labels=one) for one in (False, True)]


@keras.saving.register_keras_serializable(package="keras_eum")
class OMMA(StreamingLayer):
    """Online metric maximization: probabilities in, 0/1 decisions out.

    Calling the layer applies today's rule and changes nothing. `decide`, `feedback` and
    `replay` move the state; they are thread-safe, and a call that fails changes nothing.
    Under bounds, the plain call is refused until the layer has seen enough rows to heed them.
    Under `flags_per_period` it always is, unless the layer is `stateful`.

    For very many labels, pass each row's candidates: `indices=` beside their
    probabilities, or a dict with those two keys when calling the layer. Pad short rows
    with -1, to one fixed width: each width is compiled once.
    `y_true` then lists each row's true label numbers, padded the same way.

    For a `Weighted` utility, pass `context=` with each row's weights by name, or a dict of those
    and `"probabilities"` when calling the layer. `period` is passed in the same ways.

    >>> omma, p = eum.layers.OMMA("f1"), [0.9, 0.1, 0.45]
    >>> decisions = omma.decide(p)
    >>> decisions.numpy().tolist()
    [1.0, 0.0, 1.0]
    >>> omma.feedback([1, 0, 0], probabilities=p, decisions=decisions)
    >>> print(f"{omma.running_utility():.3f}")
    0.667

    Args:
        utility: A name, a `Utility`, or a function of a `Confusion`.
        task: `"multiclass"` or `"multilabel"`. Needed with several columns.
        top_k: Predict exactly this many labels for each row.
        from_logits: Whether every `probabilities` argument holds logits.
        ignore_class: A label value that means "not observed". Its entry stays pending.
        smoothing: The count that each label's tp, fp, fn and tn start from.
        stateful: Makes a call outside training act as `decide`.
        num_labels: The number of labels. Needed with candidates; otherwise the first
            probabilities set it.
        half_life: Forget: a row counts half after this many later rows.
        calibrate: Learns a line on each label's logit from the labels, and applies it once they
            show that the probabilities are off. `False` is the paper's algorithm.
        correction_rate: The pace of that calibration: the step of an offset for each unit of
            surprise. 0 is automatic: 0.05, once the labels call for it. With any other, it waits
            for no evidence, and follows each shift in full.
        flags_per_period: The most rows to flag in one period, such as a day, for a two-way
            decision. `decide` and `replay` then need each row's `period`.
        recent_rows: Makes `report` also show about this many of the latest rows, apart.
    """

    _OPTIONS = (*StreamingLayer._OPTIONS, "stateful", "num_labels", "half_life", "correction_rate")  # noqa: SLF001
    _OPTIONS += ("recent_rows", "calibrate", "flags_per_period")

    def __init__(
        self,
        utility: UtilityLike,
        *,
        task: Task | None = None,
        top_k: int | None = None,
        from_logits: bool = False,
        ignore_class: int | None = None,
        smoothing: float = SMOOTHING,
        stateful: bool = False,
        num_labels: int | None = None,
        half_life: float | None = None,
        calibrate: bool = True,
        correction_rate: float = 0.0,
        recent_rows: int | None = None,
        flags_per_period: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(utility, task, top_k, from_logits, ignore_class, smoothing, **kwargs)
        self.stateful = bool(stateful)
        self.num_labels = arguments.optional_integer(
            "num_labels", num_labels, least=1, most=arguments.MOST_LABELS
        )
        self.half_life = (
            None if half_life is None else arguments.number("half_life", half_life, least=1)
        )
        self.correction_rate = arguments.number("correction_rate", correction_rate, least=0, most=1)
        self.recent_rows = arguments.optional_integer("recent_rows", recent_rows, least=2)
        self.calibrate = arguments.one_of("calibrate", calibrate, (True, False))
        if self.correction_rate and not calibrate:
            raise ValueError(
                f"With calibrate=False, correction_rate={correction_rate} would have no effect. "
                "Drop one of the two."
            )
        self.flags_per_period = arguments.optional_integer(
            "flags_per_period", flags_per_period, least=1
        )
        self._context_names = tuple(names_in(views_of(self.utility)))
        if flags_per_period and "period" in self._context_names:
            raise ValueError(
                "Beside `flags_per_period`, no weight can be named 'period'. Change its `by`."
            )
        self.supports_masking = True
        # XLA can neither hold the lock, nor read the host's state from a GPU.
        self.supports_jit = not (self.stateful or tf.config.get_visible_devices("GPU"))
        self._runner: Runner | None = None
        if self.num_labels is not None:
            self.build((None, self.num_labels))

    def build(self, input_shape: Any) -> None:
        with _BUILDING:
            if self._runner is not None:
                return
            if isinstance(input_shape, Mapping):
                if "indices" in self._named(input_shape):
                    raise _no_label_count()
                input_shape = input_shape["probabilities"]
            policy = self._policy(column_count("probabilities", input_shape))
            if not self.flags_per_period:
                warn_if_gamed(policy.objective)
            initial = policy.layout.initial()
            with keras.name_scope(self.name, caller=self):
                self._state = HostVariable(
                    lambda shape, dtype: tf.constant(initial),
                    shape=initial.shape,
                    dtype="float64",
                    trainable=False,
                    autocast=False,
                    name="state",
                )
            self.num_labels = policy.objective.num_labels
            self._runner = Runner(policy, self._reader(policy), Locked.around(self._state, policy))

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape["probabilities"] if isinstance(input_shape, Mapping) else input_shape

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Keras's bookkeeping costs as much as a decision, and a plain call needs none of it."""
        is_plain = isinstance(inputs, np.ndarray | tf.Tensor) and mask_of(inputs) is None
        if is_plain and tf.executing_eagerly() and not (args or kwargs or self.stateful):
            return self.call(inputs)
        return super().__call__(inputs, *args, **kwargs)

    def call(self, inputs: Any, training: bool | None = None) -> Tensor:
        request = self._request(**self._named(inputs))
        runner, exporting = self._running(request), recording.get()
        if self.stateful and not (training or exporting or is_inferring_shapes()):
            return runner.run(Runner.advance, request, xla=tf.executing_eagerly())["decisions"]
        if exporting is None or exporting.needs_decisions:
            is_served = not (training or is_inferring_shapes())
            decisions = runner.run(Runner.peek, request, must_be_settled=is_served)["decisions"]
        else:
            decisions = tf.zeros_like(request["probabilities"], tf.float32)
        if isinstance(inputs, Mapping):
            inputs = {name: inputs[name] for name in request if name != "mask"}
        return recorded(Call(self, inputs, request.get("mask"), decisions))

    def decide(
        self,
        probabilities: Any,
        *,
        indices: Any = None,
        return_receipt: bool = False,
        context: Any = None,
        period: Any = None,
    ) -> Any:
        """Decides row by row, and counts each row as pending, with its probabilities as labels.

        With `return_receipt`, returns `(decisions, receipt)`. With its receipt, a row's feedback
        counts once however often it comes, and at its true age. `period` is for
        `flags_per_period`: a whole number for each row, such as its day.
        """
        request = self._request(probabilities, context, indices=indices, period=period)
        runner = self._running(request)
        got = runner.run(Runner.advance, request, xla=True, with_receipt=bool(return_receipt))
        return (got["decisions"], got["receipt"]) if return_receipt else got["decisions"]

    def replay(
        self,
        probabilities: Any,
        y_true: Any,
        *,
        indices: Any = None,
        context: Any = None,
        period: Any = None,
    ) -> Tensor:
        """Decides row by row, and learns each label right after. Also the warm start."""
        request = self._request(
            probabilities, context, y_true=y_true, indices=indices, period=period
        )
        return self._running(request).run(Runner.advance, request, xla=True)["decisions"]

    def feedback(
        self,
        y_true: Any,
        *,
        probabilities: Any,
        decisions: Any,
        indices: Any = None,
        receipt: Any = None,
        context: Any = None,
    ) -> None:
        """Adds rows to the labelled counts, and takes them off the pending ones.

        Send any rows in any order. With their `receipt`, rows that came lately are left out.
        Without it, a call that came lately is refused; `half_life` takes the rows for those most
        recently decided, and `recent_rows` for those that have waited longest.
        """
        given = {"y_true": y_true, "decisions": decisions, "indices": indices, "receipt": receipt}
        request = self._request(probabilities, context, **given)
        self._running(request).run(Runner.feedback, request)

    def freeze(self) -> DecisionRule:
        """Today's rule as a pure layer."""
        runner, (line, shift) = self._running(), self._line()
        if self.flags_per_period:
            raise ValueError(
                "No fixed rule can keep `flags_per_period`. Export the layer itself, or tune a "
                "rule for a cap on 'positive_rate'."
            )
        if runner.policy.has_bounds:
            step.check_settled(runner.policy, runner.state())
        task = runner.policy.objective.task
        options: dict[str, Any] = {"from_logits": self.from_logits, "views": views_of(self.utility)}
        return make_rule([line], task, self.top_k, shift=shift, **options)

    def thresholds(self, *, context: Any = None) -> np.ndarray:
        """Today's probability above which each label gains, or each row of `context`.

        Under a budget, gains are ranked.
        """
        line, shift = self._line()
        if context := picked("context", context, self._context_names):
            return thresholds_for(context, views_of(self.utility), line, shift)
        if line.offset is None:
            raise ValueError(
                f"utility={self.utility.name!r} prices the full matrix, so a class has no "
                "threshold. Use `freeze()` to inspect today's decisions."
            )
        return break_even(line, shift)

    def report(self, *, confidence: float = arguments.CONFIDENCE, by_label: bool = False) -> Report:
        """As `keras_eum.report`, for the rows so far, with how many of them await labels.

        The flagged share is of all rows, and the rest is of those with labels. If flagged rows get
        labels more or less often than the others, all but that share and precision is unknown.
        Each figure also has the value that is `expected` if the probabilities stand in for the
        missing labels, and a rate has its `count` and what that is `out_of`. `by_label` adds a
        line for each class or label. Under a cap or a budget, `allowed`, `unspent` and `budget`
        count flags. `scores` has the mean score in `replay`, and of late in `decide`.
        """
        runner = self._running()
        return monitoring.report_of(
            runner.policy, runner.state(), arguments.confidence(confidence), by_label=by_label
        )

    def restart_count(self, *, expect_labels: bool = True) -> None:
        """Keeps today's rule, but counts the bounds and the report from the next row on.

        Call it after a warm start, or where a period begins. Late feedback for earlier rows is left
        out. Only a `receipt` tells those rows from new ones, so all feedback needs one while any of
        them awaits a label, unless `expect_labels=False` says that none will get one.
        """
        self._running().change(_RESTARTS[bool(expect_labels)])

    def for_new_model(self, *, num_labels: int | None = None) -> Self:
        """A layer that goes on from this one, for a retrained model. This one does not change.

        It keeps the counts, and with them the rule, the bounds' balance and the report. It drops
        the calibration, and learns none from late labels whose `receipt` is the old model's.

        Args:
            num_labels: The new number of labels or classes, if some were added at the end.
        """
        store = self._running().store
        before = store.layout.outputs
        after = arguments.optional_integer("num_labels", num_labels, least=before) or before
        if after > before and store.layout.task == "binary":
            raise ValueError(
                f"A binary task cannot gain labels. Received: num_labels={after}. Make a new OMMA."
            )
        new = type(self)(self.utility, **{**self._options(), "num_labels": after})
        layout = runner_of(new).store.layout
        new.set_state(
            layout.pack(handover.for_new_model(store.layout.unpack(self.get_state()), layout))
        )
        return new

    def for_new_goal(
        self, utility: UtilityLike | None = None, *, expect_labels: bool = True, **options: Any
    ) -> Self:
        """A layer that goes on from this one, for other bounds or options. This one is kept.

        It keeps the calibration. Unless there is a new kind of bound, or a bounded goal gets
        another objective, it also keeps the counts that set prices, and so the threshold.
        A new goal is counted afresh, as after `restart_count`.

        Args:
            utility: The new goal. Unless given, the same.
            expect_labels: As in `restart_count`.
            **options: Those of OMMA's arguments that change.
        """
        old = self._running().policy
        new = type(self)(self.utility if utility is None else utility, **self._options() | options)
        policy = runner_of(new).policy
        if (policy.layout.task, policy.layout.outputs) != (old.layout.task, old.layout.outputs):
            raise ValueError(
                f"A new goal keeps the task and the labels. Received: {options}. Use "
                "`for_new_model` to add labels."
            )
        state = old.layout.unpack(self.get_state())
        state = handover.for_new_goal(state, old, policy, expects_labels=bool(expect_labels))
        new.set_state(policy.layout.pack(state))
        return new

    def get_state(self) -> np.ndarray:
        """All that the layer has learned, as one float64 vector."""
        return self._running().store.vector().numpy()

    def set_state(self, state: Any) -> None:
        """Continues from a state of `get_state` or `merge_states`, if it fits.

        Under a `Constrained` utility, the state must have been counted for the same bounds;
        `for_new_goal` changes them. States of earlier releases are upgraded.
        """
        policy = self._policy(self.num_labels or loading.read("state", state)[0].outputs)
        vector = loading.loaded(policy, state)
        self.build((None, policy.layout.outputs))
        self._running().overwrite(vector)

    def reset_state(self) -> None:
        """Forgets every row."""
        if self._runner is not None:
            self._runner.overwrite(self._runner.store.layout.initial())

    def _policy(self, num_labels: int) -> Policy:
        objective = self._objective(num_labels)
        if self.flags_per_period and not objective.is_two_way:
            raise ValueError(
                f"`flags_per_period` counts rows that are flagged or not. Received: "
                f"task={objective.task!r} with {num_labels} columns. Pass one column, or bound "
                "'positive_rate_micro' with `Constrained`."
            )
        rates = self.smoothing, self.correction_rate or None, self.flags_per_period
        memory: dict[str, Any] = {
            "half_life": self.half_life or 0.0,
            "recent_rows": self.recent_rows or 0.0,
        }
        return Policy.of(objective, *rates, calibrates=self.calibrate, **memory)

    def _objective(self, num_labels: int) -> Objective:
        task, views = resolve_task(self.task, num_labels), views_of(self.utility, with_squares=True)
        plain = Objective(self.utility, task, num_labels, self.top_k, views)
        if plain.limits and plain.is_two_way:
            return Steered(self.utility, task, num_labels, self.top_k, views)
        return plain

    def _reader(self, policy: Policy) -> Reader:
        task, num_labels = policy.objective.task, policy.objective.num_labels
        return Reader(task, num_labels, self.from_logits, self.ignore_class, policy.objective.views)

    def _named(self, inputs: Any) -> dict[str, Any]:
        names, is_named = self._context_names, isinstance(inputs, Mapping)
        if names or (is_named and self.flags_per_period):
            context = picked("inputs", inputs, ["probabilities", *names])
            own = (
                {"period": inputs["period"]} if self.flags_per_period and "period" in inputs else {}
            )
            return {
                "probabilities": context.pop("probabilities"),
                "context": context or None,
                **own,
            }
        if not is_named:
            return {"probabilities": inputs}
        if set(inputs) != {"probabilities", "indices"}:
            raise ValueError(
                "Candidates must be a dict with the keys 'probabilities' and 'indices', and "
                f"context needs a `Weighted` utility. Received: keys {list(inputs)}."
            )
        return dict(inputs)

    def _request(self, probabilities: Any, context: Any = None, **others: Any) -> Request:
        if others.get("period") is not None and not self.flags_per_period:
            raise ValueError(
                "`period` was given, but the layer has no `flags_per_period`. Drop it."
            )
        context = picked("context", context, self._context_names)
        return from_arguments({"probabilities": probabilities, **others, **context}, self.task)

    def _running(self, request: Request | None = None) -> Runner:
        if self._runner is None and request is not None:
            if "indices" in request:
                raise _no_label_count()
            # A bad first request must not fix the number of labels.
            shape = request["probabilities"].shape
            policy = self._policy(column_count("probabilities", shape))
            Runner(policy, self._reader(policy), Passed(policy, None)).check(request)
            self.build(shape)
        if self._runner is None:
            raise ValueError(
                f"{type(self).__name__} has no state before it knows the number of labels. "
                "Pass `num_labels=`, or give it some probabilities first."
            )
        return self._runner

    def _labelled(self) -> tuple[Objective, Counts]:
        runner = self._running()
        return runner.policy.objective, Counts(runner.state().labelled.numpy())

    def _line(self) -> tuple[Line, Shift | None]:
        policy, state = self._running().policy, self._running().state()
        return rule_from(policy.line(Walk.of(state)), state.line.numpy(), views_of(self.utility))


def rule_from(
    line: Line, calibration: np.ndarray, views: tuple[View, ...]
) -> tuple[Line, Shift | None]:
    """From a policy's line and a state's, for a goal with those views."""
    if views:  # Squared ones come last, and have no price.
        assert line.offset is not None
        line = Line(line.slope[: len(views)], line.offset[: len(views)])
    return line, Shift(*calibration) if calibration.any() else None


def runner_of(omma: OMMA) -> Runner:
    return omma._running()  # noqa: SLF001


def _no_label_count() -> ValueError:
    return ValueError("Candidates do not show how many labels there are. Pass `num_labels=`.")
