"""`convert` tries what it writes. Faults are planted as handlers that convert an op wrongly."""

import contextlib
import json
import logging
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import tf2onnx.convert
from tf2onnx import handler

import tf2onnx_ctpad
from lab.cases.onnx_layers import random_array
from support import assert_close, parsed_model, run
from tf2onnx_ctpad import CtpadError, CtpadWarning, check, convert
from tf2onnx_ctpad.validate import trials
from tf_support import keras_of, up

SPEC = [tf.TensorSpec([None, None, None, 2], name="x")]


def network(x):
    y = tf.nn.conv2d(tf.pad(up(x), [[0, 0], [1, 1], [1, 1], [0, 0]]), random_array([3, 3, 2, 2], 2), 1, "VALID")
    return up(tf.tanh(tf.subtract(y, random_array([2], 3), name="centre") * 0.3, name="squash"))


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def save(body, spec=SPEC):
        module = tf.Module()
        module.serve = tf.function(body, input_signature=spec, autograph=False)
        tf.saved_model.save(module, "saved", signatures=module.serve)
        return "saved"

    return save


@pytest.fixture
def plant(monkeypatch):
    def planted(op_type, onnx_type, log=None):
        def wrong(ctx, node, **_):
            node.type = onnx_type
            if log:
                logging.getLogger("tf2onnx.onnx_opset.nn").warning(log, node.name)

        monkeypatch.setitem(handler.tf_op.get_opsets()[""][15], op_type, (wrong, {}))

    return planted


def test_a_right_model_gets_one_line_and_no_warning(saved, cli):
    result = cli("convert", saved(network), "-o", "m.onnx")
    assert result.code == 0 and result.out.count("Verified against TensorFlow") == 1 and "WARNING" not in result.err
    with warnings.catch_warnings():
        warnings.simplefilter("error", CtpadWarning)
        convert.from_saved_model("saved")


@pytest.mark.parametrize("op_type, onnx_type, name", [("Tanh", "Sigmoid", "squash"), ("Sub", "Add", "centre")])
def test_a_planted_fault_is_named(op_type, onnx_type, name, saved, plant, cli, tmp_path):
    plant(op_type, onnx_type)
    (tmp_path / "m.onnx").write_bytes(b"earlier")
    result = cli("convert", saved(network), "-o", "m.onnx")
    assert result.code == 1 and f"{name}' ({op_type})" in result.out
    with pytest.raises(CtpadError, match=f"first op to diverge is '.*{name}'"):
        convert.from_saved_model("saved", output_path="m.onnx")
    assert (tmp_path / "m.onnx").read_bytes() == b"earlier"
    assert cli("convert", "saved", "-o", "m.onnx", "--no-verify").code == 0
    if op_type == "Tanh":  # the other is folded into the convolution, which `check` then names
        report = check("m.onnx", "saved", before=False)
        assert report.first_divergent_op.endswith(name)


@pytest.mark.parametrize("onnx_type, text", [("Not", "is not valid"), ("Det", "squash")])
def test_a_model_that_does_not_load_or_run_is_not_written(onnx_type, text, saved, plant, refused, tmp_path):
    plant("Tanh", onnx_type)
    (tmp_path / "m.onnx").write_bytes(b"earlier")
    message = refused("convert", saved(lambda x: tf.tanh(x, name="squash")), "-o", "m.onnx")
    assert text in message and "squash" in message and (tmp_path / "m.onnx").read_bytes() == b"earlier"
    with pytest.raises(CtpadError, match="squash"):
        convert.from_saved_model("saved")
    assert convert.from_saved_model("saved", verify=False)[0].graph.node


@pytest.mark.parametrize(
    "body, spec, flags, reason",
    [
        (tf.math.lgamma, SPEC, ["--custom-ops", "Lgamma"], "custom op"),
        (
            lambda x: tf.nn.conv2d(x, np.ones((1, 1, 2, 2)), 1, "SAME"),
            [tf.TensorSpec([1, 2, 2, 2], tf.float64)],
            [],
            "on the CPU",
        ),
        (lambda x: tf.reshape(x, [7, 11]), [tf.TensorSpec([None])], [], "no usable input"),
        (lambda x: tf.math.log(-1 - x * x), SPEC, [], "NaN"),
        (tf.tanh, [tf.TensorSpec([1, 9000, 9000, 3])], [], "too large"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_tried_says_why(body, spec, flags, reason, saved, cli, tmp_path):
    result = cli("convert", saved(lambda x: body(x), spec), "-o", "m.onnx", *flags)
    assert result.code == 0 and "not verified" in result.out and reason in result.out and (tmp_path / "m.onnx").exists()


def test_without_onnxruntime(saved, cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    result = cli("convert", saved(network), "-o", "m.onnx")
    assert result.code == 0 and "not verified: this needs onnxruntime" in result.out


@pytest.mark.parametrize(
    "body",
    [
        lambda x: up(x) + tf.random.normal([2]),
        lambda x: tf.argmax(tf.concat([up(x) * 3 * 7, up(x) * 21], -1), -1),
        lambda x: tf.floor(up(x) * 1000) % 2,
        lambda x: tf.reduce_mean((y := up(x)) - tf.reduce_mean(y, [1, 2], True), [1, 2]),
        lambda x: tf.cast(up(x) * 10 + 128, tf.uint8),
        lambda x: tf.cast(x * 255, tf.uint8),
    ],
    ids=["random", "tied labels", "rounding", "zero but for rounding", "pixels", "pixels that must not be negative"],
)
def test_a_right_model_that_cannot_agree_closely_still_passes(body, saved, cli):
    result = cli("convert", saved(body), "-o", "m.onnx")
    assert result.code == 0 and "Verified" in result.out, result


def test_integers_get_values_that_the_source_takes(saved, cli):
    result = cli("convert", saved(lambda a, b: a // b, [tf.TensorSpec([2, 7], tf.int32, name) for name in "ab"]))
    assert result.code == 0 and "Verified" in result.out


def test_the_warnings_of_tf2onnx_are_shown(saved, plant, cli):
    plant("Tanh", "Tanh", log="%s may be wrong")
    assert "squash may be wrong" in cli("convert", saved(network), "-o", "m.onnx").err


class Streaming(tf.Module):
    def __init__(self):
        self.tail = tf.Variable(np.ones((1, 2, 2), "f"), name="tail")
        self.calls = tf.Variable(0, name="calls")

    @tf.function(input_signature=[tf.TensorSpec([1, 3, 2], name="x")])
    def __call__(self, x):
        y = up(x)
        self.calls.assign_add(1)
        self.tail.assign_add(y[:, 4:])
        return y[:, :2] + self.tail


def test_state_is_frozen_only_on_purpose_and_is_left_as_it_was(caplog):
    module, x = Streaming(), random_array([1, 3, 2])
    signature = module.__call__.input_signature
    model, _ = convert.from_function(module.__call__, signature, state_as_io=False)
    assert "every call starts from the present values of tail" in caplog.text
    with pytest.raises(CtpadError, match=r"depend on them: tail\. .*plugin cannot carry state"):
        tf2onnx.convert.from_function(module.__call__, signature, extra_opset=[tf2onnx_ctpad.register()])
    report = check(model, module.__call__, before=False)
    assert not report.passed and "keeps state between calls" in report.notes[-1]
    assert module.calls.numpy() == 0
    assert_close(run(model, x), module(x))


def test_a_keras_layer_that_traces_to_something_else():
    keras = keras_of(3)
    halve = keras.layers.Lambda(lambda x: x / (x.shape[1] or 1), lambda shape: shape)
    with pytest.raises(CtpadError, match="differ"):
        convert.from_keras(keras.Sequential([keras.Input([None, 2]), halve]))


def squashed(x):
    return tf.tanh(up(x), name="squash")


def quantized(x, limit=2.0):
    return tf.quantization.fake_quant_with_min_max_args(x, -limit, limit)


EXCUSES = {
    "before a quantizer": lambda x: quantized(squashed(x)),
    "beside idle noise": lambda x: squashed(x) + 0.0 * tf.random.normal([2]),
    "beside noisy elements": lambda x: tf.concat([squashed(x), up(x) + tf.random.normal([2])], -1),
    "beside a mask": lambda x: tf.where([True, False], squashed(x), -1e9),
    "beside an added mask": lambda x: squashed(x) + np.float32([0, -1e9]),
    "beside infinite elements": lambda x: tf.where([True, False], squashed(x), -np.inf),
    "beside an infinite output": lambda x: (tf.math.log(x * 0), squashed(x)),
    "beside an empty output": lambda x: (x[:, :0], squashed(x)),
}


@pytest.mark.parametrize("name", EXCUSES)
def test_an_excuse_does_not_hide_a_fault(name, saved, plant, cli):
    source = saved(EXCUSES[name])
    right = cli("convert", source)
    assert right.code == 0 and "Verified" in right.out, right
    plant("Tanh", "Softsign")
    wrong = cli("convert", source)
    assert wrong.code == 1 and "Verified" not in wrong.out and "squash' (Tanh)" in wrong.out, wrong


def test_blame_passes_over_a_folded_batch_norm_in_a_quantized_model(saved, plant, cli):
    def body(x):
        for seed in range(3):
            y = tf.nn.conv2d(quantized(x), random_array([3, 3, 2, 2], seed), 1, "SAME")
            x = tf.nn.batch_normalization(y, *np.float32([[0.1, -0.2], [4, 9], [0.3, 0.1], [0.7, 1.1]]), 1e-3)
        return quantized(tf.tanh(quantized(x), name="squash"))

    plant("Tanh", "Sigmoid")
    result = cli("convert", saved(body))
    assert result.code == 1 and "squash' (Tanh)" in result.out, result


def test_a_nan_is_not_reported_as_an_error_of_zero(saved, plant, cli):
    plant("Tanh", "Log")
    result = cli("convert", saved(network), "-o", "m.onnx", "--check", "--json", "report.json")
    assert result.code == 1 and "NaN" in result.out
    assert json.loads(Path("report.json").read_text())["after"]["max_error"] is None


def valid_stack(x):
    for seed in range(4):
        x = tf.nn.max_pool2d(tf.nn.conv2d(x, random_array([3, 3, 2, 2], seed), 1, "VALID"), 2, 2, "VALID")
    return tf.reduce_mean(x, [1, 2])


@pytest.mark.parametrize(
    "body, spec",
    [
        (valid_stack, SPEC),
        (lambda x: tf.reduce_sum(tf.nn.avg_pool2d(x, 64, 64, "VALID"), [1, 2]), SPEC),
        (lambda x: tf.signal.inverse_stft(tf.signal.stft(x, 512, 128), 512, 128), [tf.TensorSpec([None, None])]),
        (lambda x: tf.nn.avg_pool1d(x, 16000, 160, "VALID"), [tf.TensorSpec([1, None, 1])]),
    ],
    ids=["valid stack", "wide pooling", "STFT and back", "a second of audio"],
)
def test_a_model_that_needs_a_large_input_is_verified(body, spec, saved, cli):
    result = cli("convert", saved(body, spec), "-o", "m.onnx", "--check", "--no-before")
    assert result.code == 0 and "Verified" in result.out and "WARNING: the model" not in result.err, result


def test_a_fault_that_shows_only_at_a_second_size(saved, plant, cli):
    plant("FloorMod", "Sub")  # 32 % 32 is 32 - 32.
    result = cli("convert", saved(lambda x: x + tf.cast(tf.shape(x)[1], tf.float32) % 32))
    assert result.code == 1, result


def test_an_error_that_the_source_cannot_settle_is_inconclusive(saved, cli):
    def body(x):  # Each round enlarges the rounding of those before it.
        for seed in range(12):
            x = tf.sin(tf.nn.conv2d(tf.tanh(x), random_array([3, 3, 2, 2], seed), 1, "SAME") * 9)
        return x

    result = cli("convert", saved(body, [tf.TensorSpec([1, 128, 128, 2])]))
    assert result.code == 0 and "inconclusive" in result.out and "Verified" not in result.out, result
    with pytest.warns(CtpadWarning, match="inconclusive"):
        convert.from_saved_model("saved")


def test_a_function_with_a_lookup_table_still_works_afterwards():
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(np.int64([1, 2]), np.float32([5, 7])), -1)
    function = tf.function(table.lookup, input_signature=[tf.TensorSpec([None], tf.int64)], autograph=False)
    with contextlib.suppress(CtpadError):
        convert.from_function(function)
    assert function(np.int64([2, 3])).numpy().tolist() == [7, -1]


@pytest.mark.parametrize("command", ["convert", "fix"])
def test_the_search_for_a_size_does_not_exhaust_the_memory(command, saved, cli, monkeypatch):
    def body(x):  # No size that we try is a multiple of 7.
        scores = tf.nn.softmax(tf.matmul(x, x, transpose_b=True))
        return up(tf.reshape(scores @ x, [1, -1, 7]))

    source = saved(body, [tf.TensorSpec([1, None, 2], name="x")])
    assert cli("convert", source, "-o", "m.onnx", "--no-verify", "--strategy", "explicit").code == 0
    lengths, run_on = [], trials._TrialMaker._run

    def recorded(self, feed):
        lengths.append(feed["x"].shape[1])
        assert lengths[-1] <= 4096  # The next length's scores would take 1 GB.
        return run_on(self, feed)

    monkeypatch.setattr(trials._TrialMaker, "_run", recorded)
    result = cli(command, source if command == "convert" else "m.onnx", "-o", "out.onnx")
    assert result.code == 0 and "no usable input" in result.out and max(lengths) == 4096, result


@pytest.mark.parametrize("value", [-1e4, -1e9])
def test_a_mask_that_is_a_float_input_does_not_hide_a_fault(value, saved, plant, cli):
    def body(mask, x):
        return tf.nn.softmax(tf.tanh(3 * x, name="squash") + (1 - mask) * value)

    source = saved(body, [tf.TensorSpec([2, 16], name=name) for name in ("mask", "x")])
    assert cli("convert", source, "--check", "--no-before").code == 0
    plant("Tanh", "Softsign")
    result = cli("convert", source)
    assert result.code == 1 and "squash' (Tanh)" in result.out, result


@pytest.mark.parametrize(
    "body, shape",
    [
        (lambda x: tf.signal.inverse_stft(tf.signal.stft(x, 512, 128), 512, 128), [None]),
        (lambda x: tf.reduce_sum(tf.nn.avg_pool1d(x[None], 40, 8, "VALID"), 1), [None, 2]),
        (lambda x: valid_stack(x[None]), [None, None, 2]),
    ],
    ids=["waveform", "time first", "image"],
)
def test_a_first_axis_that_is_no_batch(body, shape, saved, plant, cli):
    source = saved(lambda x: body(tf.tanh(x)), [tf.TensorSpec(shape)])
    result = cli("convert", source)
    assert result.code == 0 and "Verified" in result.out, result
    plant("Tanh", "Softsign")
    assert cli("convert", source).code == 1


@pytest.mark.parametrize(
    "body",
    [
        tf.gather_nd,
        lambda x, indices: tf.scatter_nd(indices, x, [5, 3]),
        lambda x, indices: tf.math.unsorted_segment_sum(x, indices[:, 0], 5),
    ],
    ids=["gather", "scatter", "segments"],
)
def test_indices_that_nobody_would_feed_refuse_no_model(body, saved, cli):
    result = cli("convert", saved(lambda x, i: body(x, i), [tf.TensorSpec([4, 3]), tf.TensorSpec([4, 1], tf.int32)]))
    assert result.code == 0 and "Verified" in result.out, result


@pytest.mark.parametrize(
    "body",
    [
        lambda x: tf.nn.relu(up(x) - 1e5),
        lambda x: tf.sigmoid(tf.tanh(up(x)) - 20),
        lambda x: (up(x), tf.argmax(tf.tanh(x) + np.float32([0, 9]), -1)),
    ],
    ids=["dead", "empty mask", "one of two"],
)
def test_a_constant_output_is_not_called_verified(body, saved, cli):
    result = cli("convert", saved(body), "-o", "m.onnx")
    assert result.code == 0 and "gave a constant" in result.out and "Verified" not in result.out
    with pytest.warns(CtpadWarning, match="not verified"):
        convert.from_saved_model("saved")


def test_a_model_for_raw_pixels_is_tried_on_them_and_an_output_of_sizes_is_no_constant(saved, plant, cli):
    source = saved(lambda x: (tf.tanh(tf.nn.relu(x - 100) / 100), tf.shape(x)[3]))
    assert "Verified" in cli("convert", source).out
    plant("Tanh", "Softsign")
    assert cli("convert", source).code == 1


def with_gain(network, shape, gain):
    """A Keras model whose traced graph is `gain` times its eager result."""
    keras = keras_of(3)
    mistraced = keras.layers.Lambda(lambda x: network(x) * (1 if tf.executing_eagerly() else gain))
    return keras.Sequential([keras.Input(shape[1:], shape[0]), mistraced])


def normalised_stack(x):
    for seed in range(6):
        x = tf.nn.conv2d(x, random_array([3, 3, x.shape[-1], 8], seed), 1, "SAME")
        mean, variance = tf.nn.moments(x, [1, 2], keepdims=True)
        x = tf.nn.leaky_relu((x - mean) * tf.math.rsqrt(variance + 1e-5))
    return x


@pytest.mark.parametrize("network", [tf.identity, network, normalised_stack, lambda x: tf.reduce_mean(x, [1, 2])])
def test_a_gain_of_a_fifth_of_a_percent_is_caught(network):
    with warnings.catch_warnings():
        warnings.simplefilter("error", CtpadWarning)
        convert.from_keras(with_gain(network, [1, 16, 16, 2], 1))
    with pytest.raises(CtpadError, match="differs"):
        convert.from_keras(with_gain(network, [1, 16, 16, 2], 1.002))


@pytest.mark.parametrize(
    "body, shape",
    [
        (
            lambda x: (tf.nn.conv2d(x + 3e4, random_array([3, 3, 2, 2]), 1, "SAME") * 0.7 - 100)[:, 1:-1, 1:-1] % 7,
            [1, 9, 9, 2],
        ),
        (lambda x: tf.nn.conv2d(x + 3e4, np.float32([[[[1.1], [-1.1]]]]), 1, "SAME"), [1, 16, 16, 2]),
        (lambda x: tf.reduce_mean(x * 1e-3 + 0.7, [1, 2]), [1, 1024, 2048, 3]),
    ],
    ids=["wrapped", "cancelling", "a long mean"],
)
def test_the_sources_own_rounding_refuses_no_model(body, shape, saved, cli):
    result = cli("convert", saved(body, [tf.TensorSpec(shape)]))
    assert result.code == 0, result


@pytest.mark.sweep
def test_a_4k_input_is_verified():
    with warnings.catch_warnings():
        warnings.simplefilter("error", CtpadWarning)
        convert.from_keras(with_gain(tf.tanh, [1, 2160, 3840, 3], 1))
    with pytest.raises(CtpadError, match="differs"):
        convert.from_keras(with_gain(tf.tanh, [1, 2160, 3840, 3], 1.01))


def test_a_model_that_fails_its_check_is_not_written(saved, plant, cli, tmp_path):
    plant("Relu6", "Relu")  # They agree on the inputs that verification tries.
    command = ["convert", saved(lambda x: tf.nn.relu6(x)), "-o", "m.onnx", "--check", "--range", "0,9", "--no-before"]
    assert cli(*command).code == 1 and not (tmp_path / "m.onnx").exists()
    assert cli(*command, "--no-verify").code == 1 and (tmp_path / "m.onnx").exists()


@pytest.mark.parametrize("way", ["write", "print", "save", "in a branch"])
def test_no_op_that_writes_a_file_is_run(way, saved, cli, tmp_path):
    marker = tmp_path / "result.index"

    def write(x):
        tf.io.write_file(str(marker), tf.strings.as_string(tf.reduce_sum(x)))
        return x

    def body(x):
        if way == "print":
            tf.print(x, output_stream=f"file://{marker}")
        elif way == "save":
            tf.raw_ops.SaveV2(prefix=str(tmp_path / "result"), tensor_names=["x"], shape_and_slices=[""], tensors=[x])
        return tf.tanh(
            write(x)
            if way == "write"
            else tf.cond(x[0] > -9, lambda: write(x), lambda: -x)
            if way == "in a branch"
            else x
        )

    source = saved(body, [tf.TensorSpec([4])])
    marker.write_text("the user's")
    result = cli("convert", source, "-o", "m.onnx", "--check")
    assert result.code == 0 and "Verified" in result.out and marker.read_text() == "the user's", result


def test_the_summary_names_the_random_ops(saved, cli):
    result = cli("convert", saved(lambda x: x + tf.random.normal([2], name="grain")))
    assert "random ops" in result.out and "grain" in result.out
    assert "random ops" not in cli("convert", saved(network)).out


def test_a_flag_whose_default_is_true_is_also_tried_as_false():
    """With the flag left out, the output is random, and its statistics would hide a shift."""
    body = """y = If(training) <
        then_branch = on () => (float[1,64] a) { n = RandomNormalLike<scale=9.0>(x) a = Add(x, n) },
        else_branch = off () => (float[1,64] b) { b = OP(x) }>"""
    right, wrong = (
        parsed_model(body.replace("OP", op), "float[1,64] x, bool training", training=np.array(True))
        for op in ("Relu", "Neg")
    )
    assert not check(wrong, right).passed
    assert check(right, right).passed


def test_a_mask_that_noise_leaves_empty_is_not_blamed_on_the_model():
    function = tf.function(lambda x: tf.sigmoid(x - 11) * x, input_signature=[tf.TensorSpec([1, 64])], autograph=False)
    with warnings.catch_warnings():
        warnings.simplefilter("error", CtpadWarning)
        convert.from_function(function)
