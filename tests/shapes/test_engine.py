"""The engine's rules on ONNX graphs. Each answer must be the expected expression, and must hold in real runs."""

import onnx
import pytest

from lab import real_sizes
from lab.cases import onnx_graphs
from lab.cases.onnx_layers import random_array
from support import parsed_model
from tf2onnx_ctpad.ir.editor import ModelEditor, graph_of
from tf2onnx_ctpad.shapes.expressions import Size, axis_size, maximum
from tf2onnx_ctpad.shapes.traits import ONNX_OPS

N, H, W = (axis_size("x", axis) for axis in (0, 2, 3))
UNPROVED = None


def integers(**lists):
    return " ".join(f"{name} = Constant<value_ints={values}>()" for name, values in lists.items())


SHAPES = {
    "y = Softplus(x)": [N, 2, H, W],
    "m = GlobalAveragePool(x) y = Mul(x, m)": [N, 2, H, W],
    "y = Conv<strides=[2, 1], pads=[1, 0, 1, 0]>(x, w)": [N, 2, (H + 1) // 2, W - 2],
    'y = Conv<strides=[2, 3], auto_pad="SAME_UPPER">(x, w)': [N, 2, (H + 1) // 2, (W + 2) // 3],
    "y = ConvTranspose<strides=[2, 2], pads=[0, 1, 1, 1]>(x, w)": [N, 2, H * 2, W * 2 - 1],
    "y = MaxPool<kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1>(x)": [N, 2, (H + 1) // 2, (W + 1) // 2],
    "y = MaxPool<kernel_shape=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1>(x)": [UNPROVED, 2, UNPROVED, UNPROVED],
    "y = ReduceMax<axes=[1, -1], keepdims=0>(x)": [N, H],
    "t = Transpose<perm=[0, 1, 3, 2]>(x) y = MatMul(x, t)": [N, 2, H, H],
    'y = Einsum<equation="...hw,...iw->ih...">(x, x)': [H, H, N, 2],
    "y = Concat<axis=-2>(x, x, x)": [N, 2, H * 3, W],
    "y = Flatten<axis=2>(x)": [N * 2, H * W],
    f"{integers(s=[0, 2, -1])} y = Reshape(x, s)": [N, 2, H * W],
    f"{integers(p=[0, 0, 1, 0, 0, 0, 2, -1])} y = Pad(x, p)": [N, 2, H + 3, W - 1],
    f"{integers(r=[1, 1, 2, 1])} y = Tile(x, r)": [N, 2, H * 2, W],
    f"{integers(b=[1], e=[2**31 - 1], a=[2])} y = Slice(x, b, e, a)": [N, 2, maximum(H - 1, Size(0)), W],
    f"{integers(b=[-1], e=[-(2**31)], a=[3], s=[-2])} y = Slice(x, b, e, a, s)": [N, 2, H, (W + 1) // 2],
    "s = Constant<value=float[4] {1, 1, 2, 0.5}>() y = Resize(x, , s)": [N, 2, H * 2, W // 2],
    "s = Constant<value=float[4] {1, 1, 1.1, 1}>() y = Resize(x, , s)": [N, 2, UNPROVED, W],
    f"s = Shape(x) {integers(k=[1, 1, 3, 1])} t = Mul(s, k) y = ConstantOfShape(t)": [N, 2, H * 3, W],
    "s = Shape(x) f = Cast<to=1>(s) g = Add(f, f) t = Cast<to=7>(g) y = ConstantOfShape(t)": [N * 2, 4, H * 2, W * 2],
    "s = Shape<start=1, end=2>(x) f = Cast<to=1>(s) g = Sqrt(f) t = Cast<to=7>(g) y = ConstantOfShape(t)": [UNPROVED],
    "s = Shape<start=2>(x) b = Cast<to=3>(s) t = Cast<to=7>(b) y = ConstantOfShape(t)": [UNPROVED, UNPROVED],
}


@pytest.mark.parametrize("body", SHAPES)
def test_shapes_by_rule(body):
    model = parsed_model(body, w=random_array([2, 2, 3, 3]))
    found = graph_of(model).sizes.shape("y")
    is_new = [size.terms and "'x'" not in str(size) for size in found]
    assert [UNPROVED if new else size.value or size for size, new in zip(found, is_new, strict=True)] == SHAPES[body]
    for shape in ([1, 2, 4, 6], [3, 2, 7, 3]):
        assert real_sizes.mistakes_in_onnx(model, {"x": random_array(shape)}) == []


def test_two_inputs_with_one_name_for_an_axis_may_still_broadcast():
    sizes = ModelEditor(parsed_model("y = Add(a, b)", "float[N] a, float[N] b")).root.sizes
    assert sizes.shape("y") not in (sizes.shape("a"), sizes.shape("b"))


def test_a_deep_network_needs_no_recursion():
    body = " ".join(f"v{index + 1} = Relu(v{index})" for index in range(3000))
    sizes = ModelEditor(parsed_model(f"v0 = Neg(x) {body} y = Neg(v3000)")).root.sizes
    assert sizes.shape("y") == sizes.shape("x")


def test_random_graphs_against_their_runs():
    for drawn in map(onnx_graphs.draw, range(60)):
        assert [item for x, _ in drawn.examples for item in real_sizes.mistakes_in_onnx(drawn.model, {"x": x})] == []


def test_a_wrong_rule_is_noticed(monkeypatch):
    model = parsed_model("y = Transpose<perm=[0, 1, 3, 2]>(x)")
    monkeypatch.setitem(ONNX_OPS, "Transpose", ONNX_OPS["Relu"])
    assert len(real_sizes.mistakes_in_onnx(model, {"x": random_array([1, 2, 3, 4])})) == 1


def test_the_table_names_only_real_ops():
    assert [name for name in ONNX_OPS if "." not in name and not onnx.defs.has(name)] == []
