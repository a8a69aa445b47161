"""A pixel shuffle that is written by hand becomes DepthToSpace, and its near misses stay and say why."""

import logging
import subprocess
import sys

import pytest
import tensorflow as tf

from manual import blocks, section
from support import ops
from tf2onnx_ctpad import convert
from tf2onnx_ctpad_handlers.idioms.pixel_shuffle import IDIOM
from tf2onnx_ctpad_handlers.idioms.registry import IDIOMS
from tf2onnx_ctpad_handlers.patches import mapping
from tf_support import agree, up

ANY, SHAPES = [None, None, None, 2], ([1, 2, 3, 2], [2, 4, 2, 2])


def shuffle(x, block=(2, 2, 3), perm=(0, 1, 3, 2, 4, 5), result=lambda n, h, w: [n, h * 2, w * 2, 3]):
    value = up(x, 12)
    n, h, w = (tf.shape(value)[axis] for axis in range(3))
    return tf.reshape(tf.transpose(tf.reshape(value, [n, h, w, *block]), perm), result(n, h, w))


def channels_first(x):
    value = tf.transpose(up(x, 12), [0, 3, 1, 2])
    n, _, h, w = tf.unstack(tf.shape(value))
    return tf.reshape(tf.transpose(tf.reshape(value, [-1, 3, 2, 2, h, w]), [0, 1, 4, 2, 5, 3]), [n, 3, 2 * h, 2 * w])


@pytest.mark.parametrize("signature", [ANY, SHAPES[0]], ids=["any size", "fixed"])
@pytest.mark.parametrize(
    "body",
    [shuffle, lambda x: shuffle(x, (3, 2, 2), (0, 1, 4, 2, 5, 3)), channels_first],
    ids=["as TensorFlow", "as PyTorch", "channels first"],
)
def test_it_becomes_one_node(body, signature):
    found = ops(agree(body, signature, *SHAPES[: 2 if signature is ANY else 1]))
    assert [op for op in found if op != "Transpose"] == ["ConvTranspose", "Slice", "DepthToSpace"]


@pytest.mark.parametrize(
    "options, reason",
    [
        ({"perm": (0, 1, 4, 2, 3, 5)}, "its Transpose does not put each block"),
        ({"block": (2, 3, 2), "result": lambda n, h, w: [n, h * 2, w * 3, 2]}, "its blocks are 2 by 3"),
        ({"result": lambda n, h, w: [n, w * 2, h * 2, 3]}, "its Reshapes are not proved"),
    ],
    ids=["rows and columns swapped", "not square", "another result"],
)
def test_a_near_miss_stays_and_says_why(options, reason, caplog):
    with caplog.at_level(logging.INFO, "tf2onnx.ctpad"):
        assert "DepthToSpace" not in ops(agree(lambda x: shuffle(x, **options), ANY, *SHAPES))
    assert f"is not converted as pixel shuffle, since {reason}" in caplog.text


def test_an_op_that_the_user_converts_is_not_taken_in(caplog):
    seen = []
    handlers = {"Reshape": (lambda graph, node, name, arguments: seen.append(name), [])}
    with caplog.at_level(logging.INFO, "tf2onnx.ctpad"):
        function = tf.function(lambda x: shuffle(x))
        model, _ = convert.from_function(function, [tf.TensorSpec(ANY)], custom_op_handlers=handlers, verify=False)
    assert len(seen) == 2 and "DepthToSpace" not in ops(model)


def test_the_command_gives_the_reason_with_v(tmp_path):
    module = tf.Module()
    module.call = tf.function(lambda x: shuffle(x, perm=(0, 1, 4, 2, 3, 5)), [tf.TensorSpec(ANY, name="x")])
    tf.saved_model.save(module, str(tmp_path / "m"), module.call)
    command = [sys.executable, "-m", "tf2onnx_ctpad", "convert", "m", "-o", "m.onnx", "--no-verify", "-v"]
    assert "pixel shuffle, since" in subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr


def test_the_manuals_example_of_an_idiom_works(monkeypatch):
    names = {}
    exec(blocks(section("architecture.md", "Adding an idiom"), "python")[0], names)
    monkeypatch.setattr(mapping, "IDIOMS", [names["IDIOM"] if item is IDIOM else item for item in IDIOMS])
    assert "DepthToSpace" in ops(agree(shuffle, ANY, *SHAPES))


@pytest.mark.skipif(tf.__version__.startswith("2.15"), reason="this TensorFlow aborts on a negative axis")
def test_negative_axes_in_a_transpose():
    agree(lambda x: tf.matmul(x, tf.transpose(x, [0, 1, -1, -2])), ANY, *SHAPES)
    assert "DepthToSpace" in ops(agree(lambda x: shuffle(x, perm=(0, 1, 3, 2, -2, -1)), ANY, *SHAPES))
