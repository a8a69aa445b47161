"""Each strategy's output on OpenVINO and Apache TVM, against the oracle, and in TensorRT. It needs no TensorFlow."""

import math
from pathlib import Path

import numpy as np
import onnx
import pytest

from lab.cases import local_networks
from lab.cases.layer_space import draw, relative_error
from lab.cases.onnx_layers import layer_model
from lab.cases.yardsticks import yardstick
from lab.gpu import tensorrt
from manual import ROOT, blocks, section, shell
from tf2onnx_ctpad import CtpadError, fix

pytestmark = pytest.mark.other_runtimes
STRATEGIES = ("crop", "grow", "subpixel", "explicit", "kernel")
WITH_TENSORFLOW = {"PATH": str(ROOT / ".venv" / "bin")}  # This environment has none, so the main one converts.


def on_openvino(model, x):
    import openvino

    core = openvino.Core()
    return core.compile_model(core.read_model(model.SerializeToString()), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(
        x
    )[0]


def on_tvm(model, x):
    import tvm
    from tvm.relax.frontend.onnx import from_onnx

    module = from_onnx(model)
    return tvm.relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())["main"](tvm.runtime.tensor(x)).numpy()


def model_of(spec, is_dynamic=False):
    x, weights = spec.x.astype(np.float32), spec.weights.astype(np.float32)
    axes = zip(spec.sizes, spec.strides, spec.kernel, spec.dilations, spec.begins, spec.out, strict=True)
    ends = [(n - 1) * s + (k - 1) * d + 1 - begin - out for n, s, k, d, begin, out in axes]
    return layer_model(
        [*x.shape[:2], *"abc"[: spec.rank]] if is_dynamic else x.shape,
        weights,
        None if spec.bias is None else spec.bias.astype(np.float32),
        strides=spec.strides,
        dilations=spec.dilations,
        group=spec.groups,
        pads=[*spec.begins, *(max(end, 0) for end in ends)],
        output_padding=[max(-end, 0) for end in ends],
    )


RUNTIMES = {"openvino": on_openvino, "tvm": on_tvm}


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(
    "runtime, seed", [("openvino", seed) for seed in range(60)] + [("tvm", seed) for seed in range(30)]
)
def test_values(runtime, seed, strategy):
    spec = draw(seed)
    x = spec.x.astype(np.float32)
    model = model_of(spec, runtime == "openvino" and spec.knowledge == "any size")
    fixed = fix(model, strategy=strategy, verify=False)
    if strategy == "kernel":  # our op is for onnxruntime, and this is the way from it to any other runtime
        fixed = fix(fixed, verify=False)
    assert relative_error(RUNTIMES[runtime](fixed, x), spec.expected) < 1e-5


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("seed", range(12))
def test_tensorrt_builds_the_right_shape_or_refuses(seed, strategy):
    """Its parser and builder need no GPU. Running the engine would, so this shows no values."""
    spec = draw(seed)
    model = fix(model_of(spec), strategy=strategy)
    is_strided_and_dilated = max(spec.strides) > 1 and max(spec.dilations) > 1
    try:
        shape = tensorrt.built_shape(model, spec.x.shape)
    except CtpadError:
        assert strategy == "kernel" or (is_strided_and_dilated and strategy != "subpixel")
    else:
        assert shape == spec.expected.shape and strategy != "kernel"


@pytest.mark.parametrize("seed", range(40))
def test_tensorrt_builds_every_layer_of_its_target(seed):
    spec = draw(seed)
    assert tensorrt.built_shape(fix(model_of(spec), target="tensorrt"), spec.x.shape) == spec.expected.shape


def test_tensorrt_sees_the_state_only_under_its_target():
    model = onnx.load(Path(__file__).parents[1] / "data" / "v1" / "state.onnx")
    assert tensorrt.input_names(model) == ["x"]
    assert tensorrt.input_names(fix(model, target="tensorrt")) == [value.name for value in model.graph.input]


def test_tensorrt_refuses_a_kernel_file_once_it_is_mended():
    folder = Path(__file__).parents[1] / "data" / "v1"
    stored = np.load(folder / "reference.npz")
    old, shape = onnx.load(folder / "kernel.onnx"), stored["trial0_input0"].shape
    assert tensorrt.built_shape(fix(old, strategy="explicit"), shape) == stored["trial0_output0"].shape
    with pytest.raises(CtpadError, match="PaddedConvTranspose"):
        tensorrt.built_shape(fix(old, strategy="kernel"), shape)


@pytest.mark.parametrize("seed", range(8))
def test_tensorrt_builds_a_stream(seed):
    model = local_networks.draw(seed, 1, is_stream=True) if seed else yardstick("vocoder")
    streaming = fix(model, stream=72, target="tensorrt", verify=False)
    first_input, first_output = (
        [dim.dim_value for dim in own[0].type.tensor_type.shape.dim]
        for own in (streaming.graph.input, streaming.graph.output)
    )
    assert list(tensorrt.built_shape(streaming, first_input)) == first_output


def test_tensorrt_builds_hifigan(models, tmp_path):
    shell(f"tf2onnx-ctpad convert '{models}/hifigan/hifigan_float16.tflite' -o m.onnx", tmp_path, **WITH_TENSORFLOW)
    assert math.prod(tensorrt.built_shape(onnx.load(tmp_path / "m.onnx"), [1, 80, 12])) == 12 * 256


def test_tensorrt_builds_the_int8_recipe(tmp_path):
    recipe = section("recipes.md", "int8 for TensorRT")
    (tmp_path / "quantize.py").write_text(*blocks(recipe, "python"))
    (tmp_path / "images").mkdir()
    image = "import numpy, tifffile; tifffile.imwrite('images/1.tif', numpy.eye(64, dtype='u2') * 65535)"
    for line in ("tf2onnx-ctpad demo --save .", f'python -c "{image}"', blocks(recipe, "sh")[0], "python quantize.py"):
        shell(line, tmp_path, **WITH_TENSORFLOW)
    assert tensorrt.built_shape(onnx.load(tmp_path / "int8.onnx"), [1, 64, 64, 1]) == (1, 64, 64, 2)


@pytest.mark.parametrize(
    "body, shape",
    [
        ("tf.abs(tf.signal.stft(x, 256, 64))", [2, 2000]),
        ("tf.scatter_nd(tf.cast(x * 100, tf.int32)[:, None], x, [100])", [50_000]),  # TopK takes 3,840 at most.
    ],
)
def test_tensorrt_builds_the_exact_forms(body, shape, tmp_path):
    (tmp_path / "make.py").write_text(
        "import tensorflow as tf, tf2onnx_ctpad\n"
        f"function = tf.function(lambda x: {body}, input_signature=[tf.TensorSpec({shape})], autograph=False)\n"
        "tf2onnx_ctpad.convert.from_function(function, target='tensorrt', output_path='m.onnx')\n"
        "open('shape.txt', 'w').write(str(tuple(function.get_concrete_function().output_shapes)))"
    )
    shell("python make.py", tmp_path, **WITH_TENSORFLOW)
    assert str(tensorrt.built_shape(onnx.load(tmp_path / "m.onnx"), shape)) == (tmp_path / "shape.txt").read_text()
