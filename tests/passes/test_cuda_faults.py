"""Nodes that fail only on CUDA. The provider's host code runs on pretend libraries, and values come from the CPU."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import tensorflow as tf
from onnx import TensorProto

from lab.cases.onnx_layers import layer_model, random_array
from lab.gpu import pretend
from lab.gpu.host_code_models import store
from support import assert_close, nodes, ops, parsed_model, run
from tf2onnx_ctpad import audit, check, fix
from tf_support import converted, up

V1 = Path(__file__).parents[1] / "data" / "v1"
TWO = np.array([1.5, -0.5], np.float32)
VOLUME, RANK_6 = [2, 2, 3, 4, 5], [1, 2, 3, 2, 3, 2]


def host_code_failures(folder):
    process, _ = pretend.run("from lab.gpu import host_code; host_code.main('.')", folder)
    assert " passed, " in process.stdout, process.stderr
    return [line.split()[1].rstrip(":") for line in process.stdout.splitlines() if line.startswith("FAILED")]


def kinds(model):
    return [finding.kind for finding in audit(model).findings]


def test_stored_files_that_fail_on_cuda_are_reported_and_repaired(null_libraries, tmp_path):
    six, scales = "float[N,2,A,B,C,D] x", np.array([1, 1, 2, 1, 3], np.float32)
    cases = {
        "batch": (parsed_model("y = BatchNormalization(x, t, t, t, v)", six, t=TWO, v=TWO**2), RANK_6),
        "instance": (parsed_model("y = InstanceNormalization(x, t, t)", six, t=TWO), RANK_6),
        "dynamic": (parsed_model("y = Upsample(x, s)", "float[N,2,D,H,W] x", 9, s=scales), VOLUME),
        "last": (parsed_model("y = Upsample(x, s)", "float[N,D,H,W,5] x", 9, s=np.roll(scales, -1)), VOLUME),
        "fixed": (parsed_model("y = Upsample<scales=[1.0,1.0,2.0,1.0,3.0]>(x)", "float[N,2,3,4,5] x", 8), VOLUME),
    }
    for name, (model, shape) in cases.items():
        x, repaired = random_array(shape), fix(model)
        assert (kinds(model), kinds(repaired), fix(repaired)) == (["fails-on-cuda"], [], repaired)
        assert_close(run(repaired, x), run(model, x))
        store(tmp_path, name, model, x, run(model, x))
        store(tmp_path, f"repaired_{name}", repaired, x, run(model, x))
    assert host_code_failures(tmp_path) == sorted(cases)


def test_conversions_run_on_cuda(null_libraries, tmp_path):
    along_axis_1 = TWO.reshape(2, 1, 1, 1, 1)

    def instance_norm(x):
        mean, variance = tf.nn.moments(x, [1, 2, 3, 4], keepdims=True)
        return (x - mean) * tf.math.rsqrt(variance + 1e-3)

    cases = {
        "scale": (lambda x: x * along_axis_1 + along_axis_1**2, RANK_6, 15),
        "instance": (instance_norm, RANK_6, 15),
        "upsampling": (tf.keras.layers.UpSampling3D((2, 1, 3)), VOLUME, 9),
    }
    for name, (body, shape, opset) in cases.items():
        x, model = random_array(shape), converted(body, [None, *shape[1:]], opset=opset)
        assert_close(run(model, x), body(x), 2e-5)
        store(tmp_path, name, model, x, body(x))
    assert host_code_failures(tmp_path) == []


def test_a_stored_kernel_layer_without_a_bias(cli, library, tmp_path):
    stored, path = np.load(V1 / "kernel_no_bias_tensorflow.npz"), shutil.copy(V1 / "kernel_no_bias.onnx", tmp_path)
    result = cli("audit", path, "--quick", "--json")
    assert (result.code, [item["kind"] for item in json.loads(result.out)["findings"]]) == (1, ["no-bias-crash"])
    assert "crashes" in check(path, path).warnings[0]
    repaired = fix(path, strategy="kernel")
    assert kinds(repaired) == [] and fix(repaired, strategy="kernel") == repaired
    for model, registered in ((path, None), (path, library), (repaired, None), (repaired, library)):
        assert_close(run(model, stored["x"], registered), stored["y"])
    assert [len(node.input) for node in nodes(fix(repaired)) if node.op_type == "ConvTranspose"] == [2]


def test_layers_without_a_bias_do_not_crash_the_provider(null_libraries, tmp_path):
    """Only onnxruntime 1.23 and 1.26 crash, so the names are checked too. CI runs this on a CUDA 12 release."""
    x, weights = random_array([1, 2, 4, 4]), random_array([2, 2, 3, 3])
    unknown = parsed_model("y = ConvTranspose<kernel_shape=[3,3], group=2>(x, x)", "float[N,C,3,3] x")
    models = {
        "converted": converted(up, [None, None, None, 2], strategy="kernel"),
        "fixed": fix(layer_model(x.shape, weights, pads=[0, 0, 1, 1]), strategy="kernel"),
        "forward": fix(parsed_model('y = Conv(x, w, "")', w=weights)),
        "transposed": fix(parsed_model('y = ConvTranspose(x, w, "")', w=weights)),
        "unknown": fix(unknown, strategy="kernel"),
    }
    for name, model in models.items():
        assert all(all(node.input) and (node.domain != "ctpad" or len(node.input) == 3) for node in nodes(model))
        value = {"converted": x.transpose(0, 2, 3, 1), "unknown": weights}.get(name, x)
        store(tmp_path, name, model, value, run(model, value))
    assert_close(run(models["unknown"], weights), run(unknown, weights))
    assert host_code_failures(tmp_path) == []
    code = f"import numpy; serving.session({str(V1 / 'kernel_no_bias.onnx')!r}, 'cuda')"
    code += ".run(None, {'x': numpy.ones((1, 2, 2, 2), 'f')})"
    assert pretend.run(f"availability.usable_kernel = None\n{code}", tmp_path)[0].returncode == 0  # without the library


def float16_inputs_of(model, op_type):
    values = onnx.shape_inference.infer_shapes(model).graph.value_info
    halves = {value.name for value in values if value.type.tensor_type.elem_type == TensorProto.FLOAT16}
    return [node.input[0] in halves for node in nodes(model) if node.op_type == op_type]


@pytest.mark.parametrize("scale, epsilon", [(1000, 1e-5), (0, 1e-8)], ids=["loud", "blank"])
def test_float16_instance_normalisation(scale, epsilon):
    constants = {"w": random_array([2, 2, 3, 3]), "t": TWO}
    norm = f"InstanceNormalization<epsilon={epsilon:.8f}>"
    single = parsed_model(f"a = Conv(x, w) b = {norm}(a, t, t) y = Conv(b, w)", **constants)
    body = f"h = Cast<to=10>(x) a = Conv(h, w) b = {norm}(a, t, t) c = Conv(b, w) y = Cast<to=1>(c)"
    stored = parsed_model(body, **{name: value.astype(np.float16) for name, value in constants.items()})
    x = random_array([2, 2, 8, 8]) * scale
    assert kinds(stored) == ["float16-variance"] and not check(stored, single, data=x, provider="cpu").passed
    for model in (fix(stored), fix(single, float16=True, float16_range=(-1, 1))):
        assert float16_inputs_of(model, "InstanceNormalization") == [False]
        assert float16_inputs_of(model, "Conv") == [True, True]
        assert kinds(model) == [] and check(model, single, data=[x, random_array(x.shape)]).passed


@pytest.mark.parametrize("op, shift", [("Elu", 0), ("Selu", 0), ("Softplus", -7)])
def test_activations_whose_cuda_kernels_round_near_one(op, shift):
    """exp(x) is rounded to a step of 1/2048 or more, which is as large as these results."""
    body = f"a = Conv(x, w, b) y = {op}(a)"
    small = parsed_model(body, w=random_array([2, 2, 3, 3]) * 1e-3, b=np.full(2, shift, np.float32))
    usual = parsed_model(body, w=random_array([2, 2, 3, 3]), b=TWO)
    with pytest.warns(UserWarning, match="no effect"):
        assert float16_inputs_of(fix(small, float16=True, float16_range=(-1, 1)), op) == [False]
    assert float16_inputs_of(fix(usual, float16=True, float16_range=(-1, 1)), op) == [True]


def test_no_float16_add_is_fused_with_a_layer_normalisation(place):
    """The fused CUDA kernel takes the mean of the squares in float16."""
    body = "a = MatMul(x, w) b = MatMul(a, w) c = Add(a, b) y = LayerNormalization(c, t, t)"
    half = fix(parsed_model(body, "float[1,4,2] x", w=random_array([2, 2]), t=TWO), float16=True, float16_range=(-1, 1))
    assert "Cast" in ops(half) and "SkipLayerNormalization" not in place(half)[0].op_types(on_cpu=False)
