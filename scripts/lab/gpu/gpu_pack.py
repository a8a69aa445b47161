"""Making the GPU validation's cases, which needs TensorFlow."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf
from onnx import ModelProto, helper, numpy_helper

from lab.cases import audio, tf_layers
from lab.cases.decoders import DECODERS
from lab.cases.decoders_in_keras import keras_decoder
from lab.cases.layer_space import LIMITS, Array, draw
from lab.cases.networks import Network, network
from lab.cases.onnx_layers import random_array
from lab.gpu.gpu_cases import Case, calls_as_arrays
from lab.gpu.gpu_pack_traps import TRAPS
from lab.gpu.seeded_weights import without_large_weights
from tf2onnx_ctpad import convert, fix
from tf2onnx_ctpad.cli.demo_networks import generator, unet
from tf2onnx_ctpad.common.options import CUDA_GRAPH, TF32

LAYER_SEEDS = range(120)
# These sizes fill a large GPU. At smaller ones, a race would measure only the launches.
RACES: dict[str, tuple[Callable[[], Any], tuple[int, ...]]] = {
    "a 64-wide U-Net": (lambda: unet((512, 512), width=64, channels=3), (4, 512, 512, 3)),
    "a 32-wide 3D U-Net": (lambda: unet((64, 64, 64), width=32), (4, 64, 64, 64, 1)),
    "a DCGAN generator": (lambda: generator(128), (256, 100)),
    "a vocoder": (lambda: keras_decoder("vocoder"), (16, 1000, 80)),
}
_FLOAT32_LIMIT = 2e-4
_FLOAT16_LIMIT = 2e-2  # the most that `check` allows a float16 model


def layer_case(seed: int) -> Case:
    spec = draw(seed)
    model = convert.from_function(*tf_layers.build(spec), opset=spec.opset)[0]
    arrays = spec.feed() | {"expected": tf_layers.tensorflow_output(spec)}
    is_plain = spec.nesting == "none" and spec.knowledge != "size as input" and spec.filter_kind == "constant"
    steps, layer = {}, None
    if spec.dtype != "float64":
        arrays |= {"w": spec.weights} | ({} if spec.bias is None else {"bias": spec.bias})
        layer = {
            name: getattr(spec, name) for name in ("strides", "dilations", "begins", "out", "groups", "channels_first")
        }
        if is_plain:
            steps = {
                name: _steps(fix(model, strategy=name, verify=False), name, arrays)
                for name in ("crop", "grow", "subpixel")
            }
    # cuDNN's Winograd and FFT algorithms round more than a direct sum does.
    limit = LIMITS[spec.dtype] * (2.5 if spec.dtype == "float16" else 10)
    all_on_gpu = is_plain and spec.dtype != "float64"
    return Case(f"layer {seed}", arrays, {"crop": model.SerializeToString()}, limit, all_on_gpu, steps, layer)


def network_case(name: str, width: int = 8) -> Case:
    net = network(name, width)
    models = {"crop": net.ours().SerializeToString()}
    return Case(name, {"x": net.x, "expected": net.expected()}, models, _FLOAT32_LIMIT, True)


def default_cases() -> list[Case]:
    return [
        *(case for name in DECODERS for case in decoder_cases(name)),
        *spectrogram_cases(),
        *graph_cases(),
        *average_pooling_cases(),
        instance_normalisation_case(),
        *trap_cases(),
        *(race_case(name, make(), shape) for name, (make, shape) in RACES.items()),
        replace(race_case("a small U-Net", unet((64, 64), width=8), (1, 64, 64, 1)), kind="small race"),
        *map(layer_case, LAYER_SEEDS),
    ]


def _model_case(name: str, model: ModelProto, source: Any, inputs: list[Array], limit: float | None) -> Case:
    with tf.device("/cpu:0"):
        arrays = calls_as_arrays([{"x": x} for x in inputs], [[source(x)] for x in inputs])
    return Case(name, arrays, {"crop": model.SerializeToString()}, limit, True, kind="model")


def _converted(body: Callable[[Any], Any], shape: Sequence[int | None], **options: Any) -> ModelProto:
    function = tf.function(lambda x: body(x), autograph=False)
    return convert.from_function(function, [tf.TensorSpec(shape, name="x")], verify=False, **options)[0]


def decoder_cases(name: str) -> Iterator[Case]:
    """The batch is 2, since some CUDA kernels take another path at a batch of 1."""
    source = keras_decoder(name)
    _, *sizes, channels = DECODERS[name][1]
    x = random_array([2, *(min(size // 4, 32) for size in sizes), channels])
    for dtype, limit in (("float32", _FLOAT32_LIMIT), ("float16", _FLOAT16_LIMIT)):
        half: dict[str, Any] = {"float16": True, "float16_data": x} if dtype == "float16" else {}
        model = convert.from_keras(source, opset=17, verify=False, **half)[0]
        yield _model_case(f"{name} in {dtype}", model, source, [x], limit)


def spectrogram_cases() -> Iterator[Case]:
    """Under TF32, a transform whose operands are not split is about a hundred times this limit off."""
    model = _converted(audio.log_mel, [None, None])
    for name, value in (("off", "0"), ("on", "1")):
        case = _model_case(f"STFT with TF32 {name}", model, audio.log_mel, [audio.tone()], 5e-3)
        yield replace(case, options={TF32: value})


def trap_cases() -> Iterator[Case]:
    for name, trap in TRAPS.items():
        model = _converted(trap.body, trap.signature, opset=17, target=trap.target)
        yield replace(_model_case(name, model, trap.body, trap.inputs(), _FLOAT32_LIMIT), options=dict(trap.options))


def graph_cases() -> Iterator[Case]:
    """Each returns to a size that it has left, which must replay that size's own graph."""
    vocoder = audio.streaming_vocoder()
    model = convert.from_function(vocoder, verify=False)[0]
    chunks = [random_array([1, frames, 8], seed) for seed, frames in enumerate((4, 4, 7, 4, 7, 4))]
    with_state = _model_case("state through Runner with CUDA graphs", model, vocoder, chunks, _FLOAT32_LIMIT)
    net = unet((None, None), width=4)
    images = [random_array([1, size, size, 1], seed) for seed, size in enumerate((16, 32, 16, 32))]
    two_sizes = _model_case("two sizes with CUDA graphs", _converted(net, net.input_shape), net, images, _FLOAT32_LIMIT)
    return (replace(case, options={CUDA_GRAPH: "1"}) for case in (with_state, two_sizes))


def average_pooling_cases() -> Iterator[Case]:
    """At these sizes, SAME needs more padding at the end than at the start, which cuDNN's pooling is not told."""
    for rank, window, stride in ((2, 3, 2), (2, 2, 1), (2, 4, 3), (1, 3, 2), (3, 3, 2)):
        body = partial(tf.nn.avg_pool, ksize=window, strides=stride, padding="SAME")
        x = random_array([2, *[8 if stride < 3 else 9] * rank, 3]) + 2
        for sizes, shape in (("fixed sizes", x.shape), ("any size", [*[None] * (rank + 1), 3])):
            name = f"SAME average pooling in {rank}D, window {window}, stride {stride}, at {sizes}"
            yield _model_case(name, _converted(body, shape), body, [x], LIMITS["float32"])


def instance_normalisation_case() -> Case:
    """A float16 variance would overflow on the first image, and a float16 epsilon would give NaN on the second."""

    def body(x: Any) -> Any:
        features = tf.nn.conv2d(x, random_array([3, 3, 3, 8]), 1, "SAME")
        mean, variance = tf.nn.moments(features, [1, 2], keepdims=True)
        return tf.nn.conv2d((features - mean) * tf.math.rsqrt(variance + 1e-8), random_array([1, 1, 8, 3]), 1, "SAME")

    x = random_array([2, 16, 16, 3]) * np.array([400, 0], np.float32)[:, None, None, None]
    model = _converted(body, [None, None, None, 3], float16=True, float16_data=x[:1])
    return _model_case(
        "instance normalisation of a loud and a blank image, in float16", model, body, [x], _FLOAT16_LIMIT
    )


def race_case(name: str, source: Any, shape: Sequence[int]) -> Case:
    function = tf.function(lambda x: source(x, training=False), autograph=False)
    net = Network(function, [tf.TensorSpec([None, *shape[1:]], tf.float32, "x")], np.zeros(0))
    ours = convert.from_function(function, net.signature, verify=False)[0]
    models = {
        key: without_large_weights(model).SerializeToString() for key, model in (("crop", ours), ("stock", net.stock()))
    }
    return Case(name, {}, models, None, True, kind="race", race_shape=list(shape))


def _steps(model: ModelProto, prefix: str, arrays: dict[str, Array]) -> list[dict[str, Any]]:
    """A chain of nodes as plain data. Each constant operand is added to `arrays`."""
    constants, steps = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}, []
    for index, node in enumerate(model.graph.node):
        operands = {f"{prefix}{index}_{position}": constants[name] for position, name in enumerate(node.input[1:])}
        arrays.update(operands)
        values = {item.name: helper.get_attribute_value(item) for item in node.attribute}
        attributes = {name: value.decode() if isinstance(value, bytes) else value for name, value in values.items()}
        steps.append({"op": node.op_type, "attributes": attributes, "operands": list(operands)})
    return steps
