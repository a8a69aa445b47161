"""The loops that remain do in each iteration only what changes, and branches that are settled are taken."""

import numpy as np
import pytest
import tensorflow as tf

from lab.cases.onnx_layers import random_array
from support import assert_close, attributes, nodes, ops, run
from tf2onnx_ctpad import CtpadError, convert, fix
from tf_support import agree, converted, keras_of, stacked

KERNEL = random_array([3, 3, 2, 2])


def the_loop(model):
    (loop,) = (node for node in nodes(model) if node.op_type == "Loop")
    return loop, attributes(loop)["body"]


def assert_lean(model):
    loop, body = the_loop(model)
    assert loop.input[0] and not loop.input[1] and not {"Transpose", "Less", "Shape"} & set(ops(body))
    assert all(len(tensor.dims) < 2 for tensor in body.initializer)
    assert fix(model, fold=True, verify=False) == fix(fix(model, fold=True, verify=False), fold=True, verify=False)


def test_conv_lstm_and_map_fn(place):
    models = []
    for keras, rank in ((keras_of(3), 2), (keras_of(2), 2), (keras_of(3), 1)):
        layer = getattr(keras.layers, f"ConvLSTM{rank}D")(2, 3, padding="same", return_sequences=rank == 2)
        signature = [None, None, *[4, 6][:rank], 2]
        models.append(
            agree(stacked(keras, signature, layer), signature, [1, 3, *signature[2:]], [2, 1, *signature[2:]])
        )

    def each_image(x):
        return tf.map_fn(lambda image: tf.nn.relu(tf.nn.conv2d(image[None], KERNEL, 1, "SAME"))[0], x)

    models.append(agree(each_image, [None, None, None, 2], [1, 4, 6, 2], [3, 2, 3, 2], plugin=True))
    for model in models:
        assert_lean(model)
    assert [answer.copies for answer in place(*models)] == [0] * 4


def counting(condition, start=0, step=1, limit=None):
    def body(x):
        def advance(index, value):
            return index + step, tf.sin(value) + tf.cast(index, tf.float32)

        return tf.while_loop(
            lambda index, value: condition(index, tf.shape(x)[0], value), advance, (start, x), maximum_iterations=limit
        )

    return body


LOOPS = {
    "to a size": (counting(lambda i, n, value: i < n), True),
    "to less than none": (counting(lambda i, n, value: n - 3 > i), True),
    "through a size": (counting(lambda i, n, value: i <= n), False),
    "from one": (counting(lambda i, n, value: i < n, start=1), False),
    "in twos": (counting(lambda i, n, value: i < n, step=2), False),
    "with another limit": (counting(lambda i, n, value: i < n, limit=2), False),
    "until a value": (counting(lambda i, n, value: (i < n) & (tf.reduce_sum(value) < 3)), False),
}


@pytest.mark.parametrize("name", LOOPS)
def test_only_a_plain_count_becomes_a_trip_count(name):
    body, is_counted = LOOPS[name]
    shapes = [0, 2], [1, 2], [5, 2]
    model = agree(lambda x: body(x)[1], [None, 2], *shapes)
    assert (not the_loop(model)[0].input[1]) == is_counted
    agree(body, [None, 2], *shapes)  # Here the counter is a result too.


@pytest.mark.parametrize("opset", [9, 17])
def test_a_computed_limit_beside_a_condition_on_the_data(opset):
    def body(x):
        return tf.while_loop(
            lambda y: tf.reduce_sum(y) < 9, lambda y: (y + 1,), (x,), maximum_iterations=tf.shape(x)[0] * 2
        )

    agree(body, [None, 2], [1, 2], [4, 2], opset=opset)
    agree(lambda x: tf.foldr(lambda total, step: tf.sin(total) + step, x), [None, 2], [1, 2], [4, 2], opset=17)


def test_what_would_fail_on_an_empty_input_stays_inside():
    def body(x):
        return tf.while_loop(lambda i, _: i < tf.shape(x)[0], lambda i, total: (i + 1, total + x[0]), [0, tf.zeros(2)])[
            1
        ]

    agree(body, [None, 2], [0, 2], [3, 2])


def writing(position, size=lambda n: n):
    def body(x):
        n = tf.shape(x)[0]

        def advance(index, results):
            return index + 1, results.write(position(index, n), tf.sin(x[index]))

        results = tf.TensorArray(tf.float32, size(n), element_shape=[2])
        return tf.while_loop(lambda index, _: index < n, advance, (0, results))[1].stack()

    return body


def test_a_list_is_stacked_in_the_order_of_its_indices(place):
    bodies = writing(lambda i, n: i), writing(lambda i, n: n - 1 - i), writing(lambda i, n: 0, lambda n: 1)
    models = [agree(body, [None, 2], [1, 2], [4, 2], plugin=True) for body in bodies]
    assert [answer.copies for answer in place(*models)] == [0, 0, 0]


@pytest.mark.parametrize("position", [lambda i, n: i * 2, lambda i, n: i + 1, lambda i, n: 0, lambda i, n: i * 3 % n])
def test_a_list_that_is_written_in_another_order(position):
    agree(writing(position, lambda n: 2 * n), [None, 2], [3, 2], [4, 2])


def until_large(position, **options):
    def body(x):
        count = tf.shape(x)[0]

        def step(i, top, rows):
            return i + 1, tf.reduce_max(x[i]), rows.write(position(i, count), x[i] * 2)

        rows = tf.TensorArray(tf.float32, **{"size": count, **options})
        return tf.while_loop(lambda i, top, rows: (i < count) & (top < 5.0), step, (0, 0.0, rows))[2].stack()

    return body


def counted_by_data(x):
    def step(i, k, rows):
        return i + 1, k + tf.cast(tf.reduce_max(x[i]) < 5.0, tf.int32), rows.write(k, x[i])

    rows = tf.TensorArray(tf.float32, 0, dynamic_size=True)
    return tf.while_loop(lambda i, k, rows: i < tf.shape(x)[0], step, (0, 0, rows))[2].stack()


def reading_its_own(x):
    def step(i, rows):
        return i + 1, rows.write(i, rows.read(i - 1) * 0.5 + x[i]).write(0, x[i])

    rows = tf.TensorArray(tf.float32, tf.shape(x)[0], clear_after_read=False).unstack(x)
    return tf.while_loop(lambda i, rows: i < tf.shape(x)[0], step, (1, rows))[1].stack()


LISTS = {
    "stops early": until_large(lambda i, n: i),
    "stops early, from the back": until_large(lambda i, n: n - 1 - i),
    "stops early, and grows": until_large(lambda i, n: i, size=0, dynamic_size=True),
    "outgrows its size": until_large(lambda i, n: i, size=4, dynamic_size=True),
    "counted by its data": counted_by_data,
    "reads what it wrote": reading_its_own,
}


@pytest.mark.parametrize("width", [4, None])
@pytest.mark.parametrize("name", LISTS)
def test_a_list_that_is_not_filled_once_in_order(name, width):
    model = converted(LISTS[name], [None, width])
    plain = random_array([6, 4])
    for x in (plain, np.where(np.arange(6)[:, None] == 2, np.float32(9), plain)):
        assert_close(run(model, x), tf.function(LISTS[name], autograph=False)(x))


@pytest.mark.parametrize("body", [lambda x: writing(lambda i, n: i)(x[:, :2]), LISTS["stops early"], counted_by_data])
def test_a_tensorflow_1_loop_is_right_or_refused(body):
    tf.compat.v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default() as graph:
            tf.identity(body(tf.compat.v1.placeholder(tf.float32, [6, 4], "x")), "y")
    finally:
        tf.compat.v1.enable_control_flow_v2()
    arguments = {"input_names": ["x:0"], "output_names": ["y:0"], "verify": False}
    if body in LISTS.values():
        with pytest.raises(CtpadError, match="once and in order"):
            convert.from_graph_def(graph.as_graph_def(), **arguments)
        return
    x = random_array([6, 4])
    assert_close(run(convert.from_graph_def(graph.as_graph_def(), **arguments)[0], x), body(tf.constant(x)))


def initialised_on_first_call(is_ready, is_reset=False):
    ready, gain = tf.Variable(is_ready, name="ready"), tf.Variable(2.0)

    def initialise():
        gain.assign(3.0)
        ready.assign(True)

    def body(x):
        tf.cond(tf.logical_not(ready), initialise, lambda: None)
        if is_reset:
            ready.assign(False)
        return x * gain

    return body


@pytest.mark.filterwarnings("error::tf2onnx_ctpad.CtpadWarning")
@pytest.mark.parametrize("plugin", [False, True])
def test_a_branch_that_has_run_for_the_last_time_is_dropped(plugin):
    assert ops(agree(initialised_on_first_call(True), [None], [3], plugin=plugin)) == ["Mul"]


@pytest.mark.parametrize("options", [(False,), (True, True)], ids=["not yet initialised", "reset in each call"])
def test_a_branch_that_may_still_run_is_refused(options):
    with pytest.raises(CtpadError, match="is assigned, and the If"):
        converted(initialised_on_first_call(*options), [None])
