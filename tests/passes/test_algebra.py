"""Small rules that drop or merge nodes, each beside its near misses. The unchanged model is the oracle."""

import numpy as np
import pytest

from lab.cases.onnx_graphs import run_plainly
from lab.cases.onnx_layers import random_array
from support import assert_close, ops, parsed_model
from tf2onnx_ctpad.ir.model import OnnxModel
from tf2onnx_ctpad.ir.nodes import copied
from tf2onnx_ctpad.pipeline import Request, rewrite

CONSTANTS = {
    "w": random_array([4, 4], 1),
    "b": random_array([4], 2),
    "ones": np.ones(4, np.float32),
    **{name: np.array(value, np.float32) for name, value in {"zero": 0, "half": 0.5, "one": 1, "huge": 1e9}.items()},
    **{f"i{value}": np.array(value) for value in (0, 3, 4)},
    **{f"at{value}": np.array([value]) for value in range(3)},
}
INDICES = "n = Mul(x, half) f = Floor(n) i = Cast<to=7>(f) l = Less(i, i0)"
ATTENTION = "q = MatMul(x, w) a = Add(q, b) t = Transpose(x) p = MatMul(a, t)"
CASES = {
    "a = Relu(x) y = Relu(a)": ["Relu"],
    "a = Neg(x) y = Neg(a)": ["Neg", "Neg"],
    "a = Mul(one, x) c = Sub(a, zero) y = Exp(c)": ["Exp"],
    "a = Div(one, x) c = Sub(zero, a) y = Mul(c, ones)": ["Div", "Sub", "Mul"],
    "a, c = Split<axis=1>(x) j = Concat<axis=-1>(a, c) y = Exp(j)": ["Exp"],
    "a, c = Split<axis=1>(x) y = Concat<axis=1>(c, a)": ["Split", "Concat"],
    "a, c = Split<axis=1>(x) y = Concat<axis=0>(a, c)": ["Split", "Concat"],
    "s = Slice(x, at1, at2, at1) a = Squeeze(s, at1) y = Unsqueeze(a, at1)": ["Slice"],
    "s = Slice(x, at1, at2, at1) a = Squeeze(s, at1) y = Unsqueeze(a, at0)": ["Gather", "Unsqueeze"],
    "s = Slice(x, at1, at2, at1) u = Exp(s) y = Squeeze(u, at1)": ["Slice", "Exp", "Squeeze"],
    f"{INDICES} s = Add(i, i4) c = Where(l, s, i) y = Gather(w, c)": ["Mul", "Floor", "Cast", "Gather"],
    f"{INDICES} s = Add(i, i3) c = Where(l, s, i) y = Gather(w, c)": [
        "Mul",
        "Floor",
        "Cast",
        "Less",
        "Add",
        "Where",
        "Gather",
    ],
    "a = Min(x, half) y = Max(zero, a)": ["Clip"],
    "a = Min(x, zero) y = Max(a, half)": ["Min", "Max"],
    "a = Min(x, b) y = Max(a, zero)": ["Min", "Max"],
    "e = Exp(x) r = Reciprocal(e) y = Mul(r, x)": ["Exp", "Div"],
    "m = MatMul(x, w) y = Add(b, m)": ["Gemm"],
    "m = MatMul(x, w) y = Add(m, x)": ["MatMul", "Add"],
    f"{ATTENTION} y = Mul(p, half)": ["Gemm", "Transpose", "MatMul"],
    f"{ATTENTION} y = Div(half, p)": ["Gemm", "Transpose", "MatMul", "Div"],
    f"{ATTENTION} y = Mul(p, huge)": ["Gemm", "Transpose", "MatMul", "Mul"],
    "q = MatMul(x, w) s = Mul(q, half) y = Sub(s, q)": ["MatMul", "Mul", "Sub"],
    "q = MatMul(x, w) s = Mul(q, half) y = MatMul(s, w)": ["MatMul", "MatMul"],
}


@pytest.mark.parametrize("body", CASES)
def test_rules_and_near_misses(body):
    model, x = parsed_model(body, "float[N, 4] x", **CONSTANTS), random_array([3, 4])
    rewrite(OnnxModel(result := copied(model)), Request())
    assert ops(result) == CASES[body]
    assert_close(run_plainly(result, x)[0], run_plainly(model, x)[0])
