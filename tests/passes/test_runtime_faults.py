"""Valid nodes that a runtime gets wrong. Values come from the CPU, and the provider's host code runs on no GPU.

CI also runs this file on onnxruntime 1.23 and 1.26, which have most of these faults.
"""

import numpy as np
import onnx
import onnxruntime
import pytest

from lab.cases.onnx_layers import random_array
from lab.gpu import pretend, work
from support import assert_close, attributes, nodes, ops, parsed_model, run
from tf2onnx_ctpad import Runner, audit, fix
from tf2onnx_ctpad.common.options import CUDA_GRAPH
from tf2onnx_ctpad.passes.serving_record import KEY, recorded

IS_OLD = tuple(map(int, onnxruntime.__version__.split(".")[:2])) <= (1, 31)
W, SCALE, SHIFT = random_array([2, 2, 3, 3]), np.float32([1.5, -0.5]), np.float32([0.25, 2])


def kinds(model, **options):
    return [finding.kind for finding in audit(model, **options).findings]


def as_written(model, **feed):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"]).run(None, feed)[0]


def repaired(model, kind, **options):
    result = fix(model, **options)
    assert (set(kinds(model, **options)), kinds(result), fix(result)) == ({kind}, [], result)
    folded = fix(result, fold=True)
    assert (kinds(folded), fix(folded, fold=True)) == ([], folded)
    return result


NORMALISED = """a = Conv<strides=[2,2], pads=[1,1,1,1]>(x, w) b = InstanceNormalization(a, s, t)
    c = Conv<strides=[2,2], pads=[1,1,1,1]>(b, w) y = InstanceNormalization(c, t, s)"""


@pytest.mark.parametrize("inputs", ["float[N,2,H,W] x", "float[3,2,H,W] x", "float[N,2,4,4] x"])
@pytest.mark.parametrize("opset", [9, 17])
def test_instance_normalisation_of_one_pixel_takes_the_path_for_one_image(inputs, opset, place):
    model = parsed_model(NORMALISED, inputs, opset, w=W, s=SCALE, t=SHIFT)
    result, x = repaired(model, "one-pixel-variance"), random_array([3, 2, 4, 4])
    assert_close(run(result, x), run(model, x))
    assert audit(model).ok == ("H" in inputs)
    assert place(result)[0].copies == 0
    probe = onnx.ModelProto.FromString(result.SerializeToString())
    probe.graph.output[0].name = [node for node in nodes(result) if node.op_type == "InstanceNormalization"][-1].input[
        0
    ]
    assert run(probe, x).shape == (1, 6, 1, 1)
    assert ops(fix(result, target="cpu")) == ops(model)


def test_all_normalisations_share_two_launches(null_libraries, tmp_path):
    body = NORMALISED.replace("y =", "d =") + " y = Relu(d)"  # A Reshape that gives an output would be a copy.
    model = parsed_model(body, w=W, s=SCALE, t=SHIFT)
    for node in model.graph.node:
        node.name = node.output[0]  # The profiler tells them apart by name.
    onnx.save(model, tmp_path / "before.onnx")
    onnx.save(fix(model), tmp_path / "after.onnx")
    counts = work.count([(tmp_path / f"{name}.onnx", [n, 2, 8, 8]) for n in (1, 2) for name in ("before", "after")])
    assert counts[1].launches == counts[0].launches + 2
    assert counts[3].launches <= counts[2].launches


@pytest.mark.parametrize(
    "body, inputs",
    [
        ("y = InstanceNormalization(x, s, t)", "float[1,2,H,W] x"),
        ("y = InstanceNormalization(x, s, t)", "float[N,2,H,2] x"),
        ("a = ConvTranspose<strides=[2,2]>(x, w) y = InstanceNormalization(a, s, t)", "float[N,2,H,W] x"),
        ("a = InstanceNormalization(x, s, t) y = Conv(a, w)", "float[N,2,H,W] x"),
        ('a = InstanceNormalization(x, s, t) y = Pad<mode="reflect">(a, p)', "float[N,2,H,W] x"),
    ],
)
def test_a_normalisation_that_is_proved_to_have_more_pixels_stays(body, inputs):
    model = parsed_model(body, inputs, w=W, s=SCALE, t=SHIFT, p=np.int64([0, 0, 1, 1] * 2))
    assert kinds(model) == [] and fix(model) == model


def test_computed_weights_lose_their_bias_under_channels_last(null_libraries, tmp_path):
    body = "m = ReduceMean(x) v = Mul(w, m) a = Conv(x, v, t) b = Conv(a, w, t) y = Conv(b, w, t)"
    model, x = parsed_model(body, "float[1,2,9,9] x", w=W, t=SHIFT), random_array([1, 2, 9, 9])
    assert kinds(model) == [] and kinds(model, options={"prefer_nhwc": 1}) == ["computed-weights"]
    result = fix(model, target="cuda-nhwc")
    assert kinds(result, options={"prefer_nhwc": 1}) == []
    assert_close(run(result, x), run(model, x))
    onnx.save(model, tmp_path / "stored.onnx")
    onnx.save(result, tmp_path / "repaired.onnx")
    code = """
import numpy, onnxruntime
from tf2onnx_ctpad import session
providers = [("CUDAExecutionProvider", {"prefer_nhwc": "1"})]
for opened in (
    onnxruntime.InferenceSession("repaired.onnx", providers=providers, enable_fallback=0),
    session("stored.onnx", "cuda", options={"prefer_nhwc": 1}),
):
    print(opened.run(None, {"x": numpy.ones((1, 2, 9, 9), "f")})[0].shape)
"""
    assert pretend.run(code, tmp_path)[0].stdout.splitlines() == ["(1, 2, 3, 3)"] * 2


def test_a_fused_bias_without_channels_last_is_never_served_by_an_old_release(null_libraries, tmp_path):
    model = parsed_model("y = Conv(x, w, t)", w=W, t=SHIFT)
    onnx.helper.set_model_props(model, {KEY: '{"version": 1, "target": "cuda", "options": {"fuse_conv_bias": "1"}}'})
    assert recorded(model).options == {} and kinds(model, options={"fuse_conv_bias": 1}) == ["option"]
    onnx.save(model, tmp_path / "m.onnx")
    process, _ = pretend.run("serving.session('m.onnx', 'cuda', options={'fuse_conv_bias': 1})", tmp_path)
    assert "wrong from the second run on" in process.stderr and bool(process.returncode) == IS_OLD


@pytest.mark.parametrize(
    "pool",
    [
        "AveragePool<kernel_shape=[2,2]>(a)",
        "AveragePool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(a)",
        "AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=1>(a)",
        "AveragePool<kernel_shape=[2,2], pads=[0,0,1,1], count_include_pad=1>(x)",
        "MaxPool<kernel_shape=[2,2]>(a)",
        "MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(a)",
    ],
)
def test_zeros_before_a_pooling_are_not_fused_into_it(pool, place):
    model = parsed_model(f"a = Pad(x, p) y = {pool}", p=np.int64([0, 0, 0, 0, 0, 0, 1, 1]))
    result, x = repaired(model, "padded-pooling"), random_array([2, 2, 5, 6]) - 2
    expected = as_written(model, x=x)
    assert_close(run(result, x), expected)
    assert_close(Runner(model, "cpu")(x)["y"], expected)
    (placed,) = (node for node in nodes(place(result)[0].placed) if node.op_type.endswith("Pool"))
    assert not any(attributes(placed).get("pads", ()))


def test_a_last_window_that_passes_symmetric_zeros():
    body = "a = Pad(x, p) y = AveragePool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(a)"
    model, x = parsed_model(body, p=np.int64([0, 0, 1, 1] * 2)), random_array([2, 2, 6, 6]) - 2
    assert_close(run(fix(model, target="cpu"), x), as_written(model, x=x))


@pytest.mark.parametrize(
    "body",
    [
        "a = Pad(x, p) y = AveragePool<kernel_shape=[3,3]>(a)",
        "y = AveragePool<kernel_shape=[2,2], pads=[0,0,1,1]>(x)",
        "r = Relu(x) a = Pad(r, p) y = MaxPool<kernel_shape=[3,3]>(a)",
    ],
)
def test_a_pad_that_fuses_rightly_stays(body):
    model = parsed_model(body, p=np.int64([0, 0, 1, 1] * 2))
    assert kinds(model) == [] and fix(model) == model


def scatter_model(dtype, reduction, axis=0):
    body = f'y = ScatterElements<axis={axis}, reduction="{reduction}">(x, i, u)'
    model = parsed_model(body, f"{dtype}[N,M] x, int64[A,B] i, {dtype}[A,B] u", 18)
    model.graph.output[0].type.CopyFrom(model.graph.input[0].type)
    random = np.random.default_rng(0)
    high = {"int32": 2**30, "int64": 2**61, "float": 9}[dtype]
    data, updates = (random.integers(-high, high, [3, 3]).astype(dtype.replace("float", "float32")) for _ in range(2))
    return model, {"x": data, "i": random.integers(-1, 2, [3, 3]), "u": updates}


@pytest.mark.parametrize("dtype, reduction", [("int32", "add"), ("int32", "max"), ("int32", "min"), ("int64", "add")])
def test_integers_are_scattered_as_doubles(dtype, reduction, place):
    model, feed = scatter_model(dtype, reduction)
    result = repaired(model, "integer-scatter")
    assert np.array_equal(run(result, **feed), run(model, **feed))
    assert place(result)[0].copies == 0


def test_an_integer_scatter_with_no_exact_form_is_an_error():
    model, _ = scatter_model("int64", "max")
    assert kinds(fix(model)) == ["integer-scatter"] and not audit(model).ok


@pytest.mark.parametrize("reduction, axis", [("add", 0), ("mul", 1), ("max", -1), ("min", 0)])
def test_a_scatter_for_tensorrt_has_no_reduction(reduction, axis):
    model, feed = scatter_model("float", reduction, axis)
    result = repaired(model, "tensorrt-refuses", target="tensorrt")
    assert_close(run(result, **feed), run(model, **feed))
    assert not [node for node in nodes(result) if "reduction" in attributes(node)]


@pytest.mark.parametrize("op, is_safe", [("GatherND(x, i)", not IS_OLD), ("Mod(x, i)", IS_OLD), ("Mod(x, k)", True)])
def test_what_a_release_cannot_capture_runs_without_a_graph(op, is_safe, null_libraries, tmp_path):
    model = parsed_model(f"y = {op}", "int64[2,1] x, int64[2,1] i", k=np.int64(3))
    model.graph.output[0].type.CopyFrom(model.graph.input[0].type)
    assert audit(model, placement=True).placement.cuda_graph == is_safe
    assert audit(model, options={CUDA_GRAPH: 1}).ok == ("k" in op)  # By rule, any release may serve it.
    onnx.save(model, tmp_path / "m.onnx")
    code = "import numpy; from tf2onnx_ctpad import Runner; ones = numpy.ones((2, 1), 'int64')\n"
    process, events = pretend.run(code + "Runner('m.onnx', 'cuda', cuda_graph=True)({'x': ones, 'i': ones})", tmp_path)
    assert process.returncode == 0, process.stderr
    assert ("capture" in events, "without CUDA graphs" in process.stderr) == (is_safe, not is_safe)


def quantized_model(activations):
    body = """q = QuantizeLinear(x, s, z) a = DequantizeLinear(q, s, z) v = DequantizeLinear<axis=0>(w, scales, zeros)
        c = Conv(a, v) r = QuantizeLinear(c, t, z) y = DequantizeLinear(r, t, z)"""
    weights = np.random.default_rng(0).integers(100, 128, [4, 8, 3, 3]).astype(np.int8)
    steps = {"s": np.float32(1 / 127), "t": np.float32(0.6), "scales": np.full(4, 1 / 127, np.float32)}
    zero = {"int8": np.int8(0), "uint8": np.uint8(128)}[activations]
    return parsed_model(body, "float[1,8,6,6] x", w=weights, z=zero, zeros=np.zeros(4, np.int8), **steps)


@pytest.mark.filterwarnings("error::tf2onnx_ctpad.CtpadWarning")  # Each form must load, and be verified.
@pytest.mark.parametrize("activations", ["int8", "uint8"])
def test_int8_weights_become_uint8_and_int8_again_for_tensorrt(activations):
    """The values show the fault only on an x86 processor without VNNI, and the types do on any."""
    model, x = quantized_model(activations), np.full([1, 8, 6, 6], 0.9, np.float32)
    result, expected = repaired(model, "int8-saturates"), as_written(model, x=x)
    assert onnx.TensorProto.INT8 not in [tensor.data_type for tensor in result.graph.initializer]
    assert np.abs(run(result, x) - expected).max() <= 0.61
    assert np.abs(Runner(model, "cpu")(x)["y"] - expected).max() <= 0.61
    for_tensorrt = fix(result, target="tensorrt")
    assert onnx.TensorProto.UINT8 not in [tensor.data_type for tensor in for_tensorrt.graph.initializer]
    assert kinds(for_tensorrt) == [] and np.array_equal(as_written(for_tensorrt, x=x), expected)


def test_int8_weights_of_an_integer_op():
    weights = np.full([16, 2], 127, np.int8)
    model = parsed_model("a = MatMulInteger(x, w) y = Cast<to=1>(a)", "uint8[N,16] x", w=weights)
    x = np.full([3, 16], 255, np.uint8)
    assert np.array_equal(run(repaired(model, "int8-saturates"), x), x.astype(int) @ weights)
    assert np.array_equal(Runner(model, "cpu")(x)["y"], x.astype(int) @ weights)


def test_a_resize_behind_a_transpose_to_channels_last():
    body = 'a = Transpose<perm=[0,2,3,1]>(x) b = Resize<mode="linear">(a, , f) y = Transpose<perm=[0,3,1,2]>(b)'
    model, x = parsed_model(body, f=np.float32([1, 1, 2, 2])), random_array([2, 2, 5, 6])
    assert_close(run(repaired(model, "transposed-resize"), x), as_written(model, x=x))
    assert kinds(parsed_model(body, f=np.float32([1, 2, 2, 1]))) == []
