"""What the lowering must do even where little is known of a tensor."""

import numpy as np
import pytest

from lab.cases.onnx_layers import random_array
from support import assert_close, ops, parsed_model, run
from tf2onnx_ctpad import fix
from tf2onnx_ctpad.ir.model import OnnxModel
from tf2onnx_ctpad.ir.nodes import copied
from tf2onnx_ctpad.pipeline import Request, rewrite

FUSED = "y = LayerNormalization(v, g)"
SPELLED = (
    "m = ReduceMean<axes=[-1]>(v) d = Sub(v, m) p = Pow(d, two) s = ReduceMean<axes=[-1]>(p) r = Sqrt(s) y = Div(d, r)"
)


def converted(model):
    rewrite(OnnxModel(result := copied(model)), Request())
    return result


@pytest.mark.parametrize("opset, normalisation", [(17, FUSED), (13, SPELLED)])
@pytest.mark.parametrize("before", ["v = Squeeze(x)", "t = ReduceMean<axes=[1]>(x) v = Sub(x, t)", "v = Relu(x)"])
def test_each_layer_normalisation_is_centred_over_its_own_axis(opset, normalisation, before):
    constants = {"g": np.ones(4, np.float32), "two": np.float32(2)}
    model = parsed_model(f"{before} {normalisation}", "float[N,T,4] x", opset, **constants)
    result, x = converted(model), random_array([2, 3, 4]) + 2
    assert ops(result).count("Sub") == ops(model).count("Sub") + 1
    assert_close(run(result, x), run(model, x))
    assert ops(converted(result)) == ops(result)


def test_a_bias_that_widens_a_dense_layer_keeps_its_columns():
    body = "m = MatMul(x, w) a = Add(m, k) r = Reshape(a, to) y = Transpose<perm=[0,3,1,2]>(r)"
    model = parsed_model(body, "float[N,3] x", w=random_array([3, 1]), k=random_array([4]), to=np.int64([-1, 1, 1, 1]))
    assert_close(run(fix(model, fold=True, verify=False), x := random_array([2, 3])), run(model, x))


def test_a_generator_opens_with_one_normalisation():
    body = (
        "m = MatMul(x, w) r = Reshape(m, to) s = Mul(r, g) a = Add(s, b) l = Relu(a) y = Transpose<perm=[0,3,1,2]>(l)"
    )
    constants = {"w": random_array([3, 8]), "g": random_array([2]), "b": random_array([2], 1)}
    model = parsed_model(body, "float[N,3] x", to=np.int64([-1, 2, 2, 2]), **constants)
    assert ops(converted(model)) == ["MatMul", "Reshape", "BatchNormalization", "Relu"]
