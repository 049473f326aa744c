"""What can be checked for GPUs and TPUs without one."""

import functools
import importlib.util
import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import kernels

import keras_eum as eum
from tests import on_backend
from tests.support import missing, money, network, run_python, stream, table

# Calls of functions that are checked themselves, and shape-only plumbing.
STRUCTURE = {"PartitionedCall", "StatefulPartitionedCall"}
STRUCTURE |= {"Placeholder", "NoOp", "Const", "VarHandleOp"}


def nodes_of(function):
    """Each node, and whether XLA compiles it."""
    graph = function.graph.as_graph_def()
    bodies = {inner.signature.name: inner for inner in graph.library.function}
    waiting, seen = [(node, False) for node in graph.node], set()
    while waiting:
        node, xla = waiting.pop()
        yield node, xla
        for name in {value.func.name for value in node.attr.values()} - {""}:
            inside = xla or bodies[name].attr["_XlaMustCompile"].b
            if (name, inside) not in seen:
                seen.add((name, inside))
                waiting += [(inner, inside) for inner in bodies[name].node_def]


def has_gpu_kernel(node, xla):
    for kernel in kernels.get_registered_kernels_for_op(node.op).kernel:
        if kernel.device_type in (("XLA_GPU_JIT",) if xla else ("GPU", "DEFAULT")) and all(
            {node.attr[rule.name].type, *node.attr[rule.name].list.type} - {0}
            <= set(rule.allowed_values.list.type)
            for rule in kernel.constraint
        ):
            return True
    return False


def without_gpu_kernel(function):
    tf.function(lambda: tf.constant(1) + 1, jit_compile=True)()  # registers XLA's kernels
    return {
        node.op
        for node, xla in nodes_of(function)
        if node.op not in STRUCTURE and not has_gpu_kernel(node, xla)
    }


def test_the_kernel_check_can_fail():
    assert without_gpu_kernel(
        tf.function(tf.strings.as_string).get_concrete_function(tf.ones(1))
    ) == {"AsString"}

    def only_in_xla(x):
        return tf.pad(x, [[0, 1]])

    for xla, expected in ((False, {"Pad"}), (True, set())):
        outer = tf.function(lambda x, xla=xla: tf.function(only_in_xla, jit_compile=xla)(x))
        assert without_gpu_kernel(outer.get_concrete_function(tf.ones(2, tf.int64))) == expected


@pytest.mark.parametrize("policy", ["float32", "mixed_float16", "mixed_bfloat16"])
@pytest.mark.parametrize(
    ("task", "utility", "gradient"),
    [
        ("binary", eum.utilities.Constrained("precision", at_least={"recall": 0.9}), "log"),
        ("multiclass", "g_mean", "log"),
        ("multiclass", "quadratic_kappa", "exact"),
        ("multilabel", "f1_macro", "log"),
    ],
)
@pytest.mark.sweep
def test_a_training_step_suits_accelerators(task, utility, gradient, policy):
    keras.config.set_dtype_policy(policy)
    batch = next(iter(eum.data.stratified_batches(*table(task), batch_size=16, task=task)))
    model = eum.EUMModel(network(task), weight_decay=0.01, count_momentum=0.9)
    loss = eum.losses.UtilityLoss(utility, task=task, gradient=gradient)
    model.compile("sgd", loss=loss, metrics=[eum.metrics.UtilityScore(utility, task=task)])
    step = tf.function(model.train_step).get_concrete_function(batch)
    assert not without_gpu_kernel(step)
    for op in step.graph.get_operations():
        for output in op.outputs:
            assert output.dtype != tf.float64, op.name
            assert output.shape.is_fully_defined() or output.dtype == tf.int32, op.name
    hlo = tf.function(model.train_step, jit_compile=True).experimental_get_compiler_ir(batch)("hlo")
    assert "f32[16," in hlo and "f64" not in hlo and "custom-call" not in hlo


@pytest.mark.parametrize(
    ("utility", "options"),
    [("f1_macro", {"top_k": 2}), (money, {"half_life": 9, "correction_rate": 0.1})],
)
def test_omma_stays_on_the_host_whatever_the_default_device(utility, options):
    p, y = map(tf.constant, stream("multiclass"))
    with tf.device("CPU:1"):
        omma = eum.layers.OMMA(utility, task="multiclass", num_labels=4, stateful=True, **options)
    assert omma.weights[0].value.device.endswith("CPU:0")

    def everything(p, y):
        omma.feedback(y, probabilities=p, decisions=omma(p))
        candidates = (
            {} if utility is money else {"indices": tf.tile([[0, 1, 2, 3]], [p.shape[0], 1])}
        )
        return omma.replay(p, y, **candidates), omma.decide(p), omma(p, training=True)

    graph = tf.function(lambda *rows: on_another_device(everything, *rows), autograph=False)
    graph = graph.get_concrete_function(p, y).graph
    for kind in ("MutexLock", "PartitionedCall"):
        assert {op.device for op in graph.get_operations() if kind in op.type} == {"/device:CPU:0"}
    assert {op.type for op in graph.get_operations() if "CPU:1" in op.device} <= {"Const", "Tile"}


def on_another_device(function, *arguments):
    with tf.device("CPU:1"):
        return function(*arguments)


@functools.cache
def on_tensorflow():
    return on_backend.numbers()


@pytest.mark.parametrize("backend", ["jax", "torch"])
@pytest.mark.slow
def test_other_backends_give_the_same_numbers_without_tensorflow(backend):
    if importlib.util.find_spec(backend) is None:
        missing(f"No {backend}; install the extra of that name.")
    script = "import runpy, sys; sys.modules['tensorflow'] = None;"
    script += "runpy.run_module('tests.on_backend', run_name='__main__')"
    found = json.loads(run_python("-c", script, KERAS_BACKEND=backend, JAX_PLATFORMS="cpu"))
    assert found.keys() == on_tensorflow().keys()
    for part, expected in on_tensorflow().items():
        np.testing.assert_allclose(found[part], expected, atol=1e-5, equal_nan=False, err_msg=part)
