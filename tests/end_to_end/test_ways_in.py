"""The stock command, our command and the Python API."""

import inspect
import re
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import onnx
import pytest
import tensorflow as tf
import tf2onnx.convert

import tf2onnx_ctpad
from lab.cases.onnx_layers import random_array
from support import assert_close, assert_safe_for_cuda, attributes, nodes, ops, run
from tf2onnx_ctpad import CtpadError, CtpadWarning, convert
from tf2onnx_ctpad.cli.main import build_parser

W, X = random_array([3, 3, 3, 2], 1), random_array([1, 3, 4, 2])
SIGNATURE = [tf.TensorSpec(X.shape, name="x")]


def layer():
    return tf.function(
        lambda x: {"y": tf.nn.conv2d_transpose(x, W, [1, 6, 8, 3], 2, "SAME", name="up")}, input_signature=SIGNATURE
    )


def python(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)


def structure(model):
    return [(node.op_type, attributes(node)) for node in nodes(model)], list(model.opset_import)


@pytest.fixture(scope="module")
def saved_model(tmp_path_factory):
    module, folder = tf.Module(), tmp_path_factory.mktemp("saved")
    module.serve = layer()
    tf.saved_model.save(module, str(folder), signatures=module.serve)
    return folder


def test_every_way_gives_the_same_model(saved_model, tmp_path):
    stock = python(
        "-m", "tf2onnx.convert", "--saved-model", saved_model, "--output", tmp_path / "a.onnx", "--extra", "ctpad:1"
    )
    assert stock.returncode == 0 and "converted 1 transposed convolution" in stock.stderr
    ours = python("-m", "tf2onnx_ctpad", "convert", "--saved-model", saved_model, "--output", tmp_path / "b.onnx")
    assert ours.returncode == 0 and re.search(r"up +\[0, 0, 1, 1\] +crop", ours.stdout)
    assert [line for line in ours.stderr.splitlines() if "is untested" not in line] == []  # none of TensorFlow's noise
    results = [
        onnx.load(tmp_path / "a.onnx"),
        onnx.load(tmp_path / "b.onnx"),
        convert.from_saved_model(saved_model)[0],
        convert.from_function(layer(), SIGNATURE)[0],
        tf2onnx.convert.from_function(layer(), SIGNATURE, extra_opset=[tf2onnx_ctpad.register()])[0],
    ]
    for model in results:
        assert structure(model) == structure(results[0])
        assert_safe_for_cuda(model)
        assert_close(run(model, x=X), layer()(X)["y"])


def test_stock_command_reports_our_error_without_a_traceback(saved_model, tmp_path):
    result = python(
        "-m", "tf2onnx.convert", "--saved-model", saved_model, "--output", tmp_path / "a.onnx", "--extra", "ctpad:2"
    )
    assert result.returncode == 2 and "no opset ctpad:2" in result.stderr and "Traceback" not in result.stderr
    assert not list(tmp_path.iterdir())


def test_registering_first_wins_and_leaves_stock_byte_for_byte_as_it_was():
    script = """
import sys, numpy as np, tf2onnx_ctpad
opset = tf2onnx_ctpad.register() if sys.argv[1] == "on" else None
import hashlib, tensorflow as tf, tf2onnx.convert
w = np.ones((3, 3, 3, 2), "f")
f = tf.function(lambda x: tf.nn.bias_add(tf.nn.conv2d_transpose(x, w, [1, 6, 8, 3], 2, "SAME"), [1.0, 2, 3]))
graph = tf2onnx.convert.from_function(f, [tf.TensorSpec([1, 3, 4, 2])])[0].graph
print(hashlib.sha256(b"".join(item.SerializeToString() for item in [*graph.node, *graph.initializer])).hexdigest())
if opset:
    graph = tf2onnx.convert.from_function(f, [tf.TensorSpec([1, 3, 4, 2])], extra_opset=[opset])[0].graph
    print([node.op_type for node in graph.node])
"""
    on, off = (python("-c", script, state).stdout.splitlines() for state in ("on", "off"))
    assert on[0] == off[0] and "Slice" in on[1]


@pytest.mark.parametrize("name", ["from_keras", "from_function", "from_graph_def", "from_tflite"])
def test_api_has_stocks_signatures(name):
    ours, stock = (
        list(inspect.signature(getattr(module, name)).parameters.values()) for module in (convert, tf2onnx.convert)
    )
    assert [(item.name, item.default) for item in ours[: len(stock)]] == [(item.name, item.default) for item in stock]


def test_command_has_every_stock_flag():
    flags = set(re.findall(r'add_argument\("(--[\w-]+)"', inspect.getsource(tf2onnx.convert.get_args)))
    ours = build_parser()._subparsers._group_actions[0].choices["convert"]._option_string_actions
    assert len(flags) > 25 and flags <= set(ours)


def test_stock_flags_keep_their_meaning(saved_model, cli, tmp_path):
    result = cli(
        *(
            "convert",
            "--saved-model",
            saved_model,
            "--output",
            tmp_path / "m.onnx",
            "--opset",
            11,
            "--extra",
            "ctpad:1",
        ),
        *(
            "--rename-inputs",
            "image",
            "--rename-outputs",
            "mask",
            "--inputs-as-nchw",
            "x:0",
            "--outputs-as-nchw",
            "Identity:0",
        ),
        *("--output_frozen_graph", tmp_path / "frozen.pb", "--signature_def", "serving_default", "--check"),
    )
    assert result.code == 0, result
    model = onnx.load(tmp_path / "m.onnx")
    assert (model.graph.input[0].name, model.graph.output[0].name, model.opset_import[0].version) == (
        "image",
        "mask",
        11,
    )
    assert ops(model) == ["ConvTranspose", "Slice"] and (tmp_path / "frozen.pb").stat().st_size
    assert_close(run(model, X.transpose(0, 3, 1, 2)).transpose(0, 2, 3, 1), layer()(X)["y"])


def test_conversions_in_threads_do_not_affect_each_other():
    def work(job):
        strategy, opset = job
        return convert.from_function(layer(), SIGNATURE, opset=opset, strategy=strategy)[0]

    jobs = [("crop", 9), ("subpixel", 13), ("grow", 18), ("explicit", 11)] * 2
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(work, jobs))
    assert list(map(structure, together)) == [structure(work(job)) for job in jobs]
    assert attributes(tf2onnx.convert.from_function(layer(), SIGNATURE)[0].graph.node[1])["pads"] == [0, 0, 1, 1]


def test_custom_ops_of_one_call_do_not_leak_into_the_next():
    function = tf.function(tf.math.lgamma)
    model, _ = convert.from_function(function, SIGNATURE, custom_ops={"Lgamma": "mine"})
    assert [node.domain for node in nodes(model)] == ["mine"] and "mine" in [item.domain for item in model.opset_import]
    with pytest.raises(CtpadError, match="Lgamma"):
        convert.from_function(function, SIGNATURE, extra_opset=[tf2onnx.constants.TENSORFLOW_OPSET])


def test_our_call_leaves_no_workaround_behind():
    def patched():
        return tf2onnx.graph.Node.update_proto, tf2onnx.graph.np

    before = patched()
    with pytest.raises(CtpadError):
        convert.from_function(layer(), SIGNATURE, opset=99)
    assert patched() == before


def test_moved_internals_are_an_error_and_never_a_silent_no_op(monkeypatch):
    from tf2onnx_ctpad_handlers.patches import installing

    opset = tf2onnx_ctpad.register()
    with monkeypatch.context() as patch:
        patch.delattr(tf2onnx.tfonnx, "rewrite_biasadd_with_conv2d")
        with pytest.raises(CtpadError, match=r"have moved: .*rewrite_biasadd_with_conv2d is gone"):
            installing._install_once.__wrapped__()
    with monkeypatch.context() as patch:
        patch.setattr(tf2onnx.tfonnx, "tensorflow_onnx_mapping", tf2onnx.tfonnx.tensorflow_onnx_mapping.__wrapped__)
        with pytest.raises(CtpadError, match=r"have moved|left it unconverted"):
            convert.from_function(layer(), SIGNATURE)
    with monkeypatch.context() as patch:  # Our own functions run the passes themselves, so they can do without this.
        patch.setattr(tf2onnx.graph.Graph, "make_model", tf2onnx.graph.Graph.make_model.__wrapped__)
        assert_safe_for_cuda(convert.from_function(layer(), SIGNATURE)[0])
    monkeypatch.setitem(tf2onnx.handler.tf_op.get_opsets(), "ctpad", [])
    with pytest.raises(CtpadError, match="does not choose our handler"):
        tf2onnx.convert.from_function(layer(), SIGNATURE, extra_opset=[opset])


def test_only_an_untested_version_gets_a_warning(monkeypatch):
    from tf2onnx_ctpad_handlers.compatibility import warn_if_untested

    monkeypatch.setattr(tf, "__version__", "2.15.1")
    monkeypatch.setattr(tf2onnx, "__version__", "1.17.3")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warn_if_untested()
    monkeypatch.setattr(tf2onnx, "__version__", "1.99.0")
    with pytest.warns(CtpadWarning, match=r"tf2onnx 1\.99\.0 is untested"):
        warn_if_untested()
