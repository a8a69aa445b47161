"""`fix --fold` on files that our own converter would not have written."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto

from lab.cases.onnx_layers import random_array
from support import assert_close, parsed_model, run
from tf2onnx_ctpad import fix


def folded(model, x):
    result = fix(model, fold=True, verify=False)
    assert_close(run(result, x), run(model, x))
    assert fix(result, fold=True, verify=False) == result
    return result


def test_two_layouts_of_one_cost_do_not_take_turns():
    body = "a = Transpose<perm=[0, 2, 1]>(x) m = MatMul(a, w) s = Add(m, a) y = Transpose<perm=[0, 2, 1]>(s)"
    folded(parsed_model(body, "float[N, 4, T] x", w=random_array([4, 4])), random_array([2, 4, 3]))


@pytest.mark.parametrize(
    "body, weights",
    [
        ("h = MatMul(x, w) t = Transpose(w) y = MatMul(h, t)", random_array([128, 128])),
        ("f = Cast<to=1>(w) y = MatMul(x, f)", np.eye(128, dtype=np.int8)),
    ],
    ids=["tied", "stored as int8"],
)
def test_the_weights_do_not_grow(body, weights):
    model = parsed_model(body, "float[N, 128] x", w=weights)
    assert folded(model, random_array([2, 128])).ByteSize() <= model.ByteSize()


@pytest.mark.parametrize("dtype, opset", [(TensorProto.INT4, 21), (TensorProto.FLOAT8E4M3FN, 19)])
def test_layout_ops_stay_off_types_that_they_have_no_kernel_for(dtype, opset):
    body = "d = DequantizeLinear(q, s) t = Transpose(d) u = Unsqueeze(t, a) y = MatMul(x, u)"
    model = parsed_model(body, "float[N, 4] x", opset, s=np.array(0.5, np.float32), a=np.array([0]))
    model.graph.initializer.append(onnx.helper.make_tensor("q", dtype, [2, 4], [1, 2, -3, 4] * 2))
    model.ir_version = 10
    folded(model, random_array([2, 4]))
