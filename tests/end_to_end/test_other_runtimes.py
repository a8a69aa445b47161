"""Each strategy's output on OpenVINO and Apache TVM, against the oracle. It needs no TensorFlow."""

import numpy as np
import pytest

from lab.cases.layer_space import draw, relative_error
from lab.cases.onnx_layers import layer_model
from tf2onnx_ctpad import fix

pytestmark = pytest.mark.other_runtimes
STRATEGIES = ("crop", "grow", "subpixel", "explicit", "kernel")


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


RUNTIMES = {"openvino": on_openvino, "tvm": on_tvm}


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(
    "runtime, seed", [("openvino", seed) for seed in range(60)] + [("tvm", seed) for seed in range(30)]
)
def test_values(runtime, seed, strategy):
    spec = draw(seed)
    x, weights = spec.x.astype(np.float32), spec.weights.astype(np.float32)
    axes = zip(spec.sizes, spec.strides, spec.kernel, spec.dilations, spec.begins, spec.out, strict=True)
    ends = [(n - 1) * s + (k - 1) * d + 1 - begin - out for n, s, k, d, begin, out in axes]
    is_dynamic = runtime == "openvino" and spec.knowledge == "any size"
    model = layer_model(
        [*x.shape[:2], *"abc"[: spec.rank]] if is_dynamic else x.shape,
        weights,
        None if spec.bias is None else spec.bias.astype(np.float32),
        strides=spec.strides,
        dilations=spec.dilations,
        group=spec.groups,
        pads=[*spec.begins, *(max(end, 0) for end in ends)],
        output_padding=[max(-end, 0) for end in ends],
    )
    fixed = fix(model, strategy=strategy)
    if strategy == "kernel":  # our op is for onnxruntime, and this is the way from it to any other runtime
        fixed = fix(fixed)
    assert relative_error(RUNTIMES[runtime](fixed, x), spec.expected) < 1e-5
