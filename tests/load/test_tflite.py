"""TFLite models, against TFLite's own interpreter."""

import struct

import flatbuffers
import numpy as np
import onnx
import pytest
import tensorflow as tf
from tensorflow.lite.python import schema_py_generated as schema

from lab.cases.onnx_layers import random_array
from support import SHAPE_ARITHMETIC, STRATEGIES, assert_close, assert_safe_for_cuda, attributes, nodes, ops, run
from tf2onnx_ctpad import check, convert


def make(shape, mode="float32", dynamic=False):
    rank = len(shape) - 2
    weights = random_array([*[3] * rank, 4, shape[-1]], 1) * np.float32([1, 0.1, 3, 0.5])[:, None]

    @tf.function(input_signature=[tf.TensorSpec([*[None] * (rank + 1), shape[-1]] if dynamic else shape, name="x")])
    def function(x):
        n = tf.shape(x)
        y = tf.nn.conv_transpose(x, weights, [n[0], *(n[axis + 1] * 2 for axis in range(rank)), 4], 2, "SAME")
        return tf.nn.relu6(tf.nn.bias_add(y, random_array([4], 2)))

    converter = tf.lite.TFLiteConverter.from_concrete_functions([function.get_concrete_function()], function)
    if mode != "float32":
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
    if mode == "float16":
        converter.target_spec.supported_types = [tf.float16]
    if mode == "int8":
        converter.representative_dataset = lambda: ([random_array(shape, seed)] for seed in range(8))
    return converter.convert()


def packed(model):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def interpret(content, x):
    interpreter = tf.lite.Interpreter(model_content=content)
    interpreter.resize_tensor_input(interpreter.get_input_details()[0]["index"], x.shape)
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], x)
    interpreter.invoke()
    return interpreter.get_tensor(interpreter.get_output_details()[0]["index"])


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("mode, rank", [("float32", 2), ("float16", 2), ("int8", 2), ("float32", 3), ("float16", 3)])
def test_fused_bias_and_activation(mode, rank, strategy, tmp_path):
    shape = [1, *[3, 4, 2][:rank], 4]  # as many channels in as out, so that a scale on the wrong axis still loads
    content, x, path = make(shape, mode), random_array(shape), tmp_path / "m.tflite"
    path.write_bytes(content)
    model, _ = convert.from_tflite(path, strategy=strategy)
    if strategy != "explicit":
        assert_safe_for_cuda(model)
    assert_close(run(model, x), interpret(content, x), 1.01 / 255 if mode == "int8" else None)
    if mode == "int8":
        (layer,) = (node for node in nodes(model) if node.op_type == "ConvTranspose")
        (weights,) = (node for node in nodes(model) if node.output[0] == layer.input[1])
        assert (weights.op_type, attributes(weights)["axis"]) == ("DequantizeLinear", 1)
        report = check(model, path, before=False, provider="cpu")
        assert report.passed and not report.warnings
    else:
        assert ("ConvTranspose" in ops(model)) == (strategy not in ("subpixel", "kernel"))


def test_dynamic_sizes_and_the_activation_that_stock_refuses(tmp_path):
    flat = schema.ModelT.InitFromPackedBuf(make([1, 3, 4, 4], dynamic=True))
    options = [operator.builtinOptions for operator in flat.subgraphs[0].operators]
    (layer,) = (item for item in options if isinstance(item, schema.TransposeConvOptionsT))
    layer.fusedActivationFunction = schema.ActivationFunctionType.RELU_N1_TO_1
    content = packed(flat)
    (tmp_path / "m.tflite").write_bytes(content)
    model, _ = convert.from_tflite(tmp_path / "m.tflite")
    x = random_array([2, 5, 3, 4])
    assert_close(run(model, x), interpret(content, x))
    assert not SHAPE_ARITHMETIC & set(ops(model))


def test_dequantize_flag(cli, tmp_path):
    content, x = make([1, 3, 4, 4], "int8"), random_array([1, 3, 4, 4])
    (tmp_path / "M.TFLITE").write_bytes(content)
    assert cli("convert", tmp_path / "M.TFLITE", "-o", tmp_path / "m.onnx", "--dequantize").code == 0
    assert "DequantizeLinear" not in ops(onnx.load(tmp_path / "m.onnx"))
    assert_close(run(tmp_path / "m.onnx", x), interpret(content, x), 0.02)


def mediapipe_model(x, weights, bias, padding, strides, out):
    def filled(kind, **fields):
        item = kind()
        item.__dict__.update(fields)
        return item

    shapes = {"x": x.shape, "weights": weights.shape, "bias": bias.shape, "y": out}
    tensors = [
        filled(schema.TensorT, name=name, shape=list(shape), buffer=i + 1)
        for i, (name, shape) in enumerate(shapes.items())
    ]
    options = list(struct.pack("<3i", padding, strides[1], strides[0]))
    operator = filled(schema.OperatorT, inputs=[0, 1, 2], outputs=[3], customOptions=options)
    model = filled(
        schema.ModelT,
        version=3,
        operatorCodes=[
            filled(
                schema.OperatorCodeT, deprecatedBuiltinCode=32, builtinCode=32, customCode="Convolution2DTransposeBias"
            )
        ],
        subgraphs=[filled(schema.SubGraphT, tensors=tensors, inputs=[0], outputs=[3], operators=[operator])],
        buffers=[
            filled(schema.BufferT, data=data if data is None else data.ravel().view(np.uint8))
            for data in (None, None, weights, bias, None)
        ],
    )
    return packed(model)


@pytest.mark.parametrize("padding, out", [(1, (1, 8, 9, 3)), (2, (1, 9, 10, 3))], ids=["SAME", "VALID"])
def test_mediapipe_op(padding, out, tmp_path):
    x = random_array([1, 4, 3, 2])
    content = mediapipe_model(x, random_array([3, 3, 4, 2], 1), random_array([3], 2), padding, (2, 3), out)
    (tmp_path / "m.tflite").write_bytes(content)
    model, _ = convert.from_tflite(tmp_path / "m.tflite")
    assert_safe_for_cuda(model)
    assert_close(run(model, x), interpret(content, x))
