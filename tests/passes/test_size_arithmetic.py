"""Size arithmetic is simplified where that is proved. The unchanged model, run without optimisation, is the oracle."""

import numpy as np
import onnx
import pytest

from lab.cases.onnx_graphs import run_plainly
from lab.cases.onnx_layers import random_array
from support import ops, parsed_model
from tf2onnx_ctpad import fix

SHAPES = ([1, 2, 4, 6], [3, 2, 6, 2], [0, 2, 2, 4])
# This is how tf2onnx spells `tf.shape(x)[axis]`, and then puts it into a list.
SIZE_OF = """
    s{0} = Shape({2}) c{0} = Cast<to=6>(s{0}) b{0} = Constant<value_ints=[{1}]>() e{0} = Constant<value_ints=[{1}]>()
    l{0} = Add(e{0}, one) p{0} = Slice(c{0}, b{0}, l{0}) q{0} = Squeeze(p{0}, zero) u{0} = Unsqueeze(q{0}, zero)
    {0} = Cast<to=7>(u{0})
"""
SIZES = "r = Softplus(x)" + "".join(SIZE_OF.format(name, axis, "r") for name, axis in (("n", 0), ("h", 2), ("w", 3)))
CONSTANTS = {"zero": 0, "one": 1, "two": 2, "three": 3, "minus": -1}


def folded(body, shapes=SHAPES):
    constants = {name: np.array([value], np.int64) for name, value in CONSTANTS.items()}
    model = parsed_model(body, **constants)
    result = fix(model, fold=True, verify=False)
    for shape in shapes:
        x = random_array(shape)
        (actual,), (expected,) = run_plainly(result, x), run_plainly(model, x)
        assert actual.shape == expected.shape and np.array_equal(actual, expected)
    assert fix(result, fold=True, verify=False) == result
    assert ops(fix(model, verify=False)) == ops(model)
    return result


def used(body, shapes=SHAPES):
    """The ops that the output depends on after folding, with the sizes of `r` at hand as `n`, `h` and `w`."""
    model = folded(SIZES + body, shapes)
    needed, found = {"y"}, []
    for node in reversed(model.graph.node):
        if needed & set(node.output):
            needed |= set(node.input)
            found.insert(0, node.op_type)
    return [op for op in found if op not in ("Softplus", "Constant")]


def test_a_target_that_keeps_the_leading_sizes_is_constant():
    assert used("t = Concat<axis=0>(n, two, h, w, one) y = Reshape(r, t)") == ["Reshape"]


def test_a_target_is_computed_where_minus_one_would_fail_on_an_empty_batch():
    found = used("a = Mul(h, w) t = Concat<axis=0>(n, two, a) y = Reshape(r, t)")
    assert found.count("Shape") == 1 and not {"Cast", "Squeeze", "Unsqueeze", "Slice"} & set(found)


def test_sizes_come_from_one_shape():
    found = used("a = Mul(h, three) b = Add(w, one) t = Concat<axis=0>(a, b) y = ConstantOfShape(t)")
    assert found == ["Shape", "Gather", "Mul", "Add", "ConstantOfShape"]


def test_a_crop_by_a_constant_amount_gets_constant_bounds():
    padded = "pads = Constant<value_ints=[0, 0, 0, 0, 0, 0, 1, 0]>() v = Pad(r, pads)"
    assert used(f"{padded} y = Slice(v, zero, h, two)") == ["Pad", "Slice"]


def test_a_bound_that_may_be_negative_is_still_computed():
    assert "Shape" in used("k = Sub(h, three) y = Slice(r, zero, k, two)")


def test_a_resize_to_a_multiple_gets_scales():
    body = "a = Mul(h, two) b = Mul(w, three) t = Concat<axis=0>(n, two, a, b) y = Resize(r, , , t)"
    assert used(body, SHAPES[:2]) == ["Resize"]


def test_a_resize_to_the_other_axis_size_keeps_its_sizes():
    assert "Shape" in used("t = Concat<axis=0>(n, two, w, h) y = Resize(r, , , t)", SHAPES[:2])


def test_a_reshape_that_fails_at_an_odd_size_still_fails():
    model = folded(f"{SIZES} a = Div(w, two) t = Concat<axis=0>(n, two, h, a, two) y = Reshape(r, t)")
    with pytest.raises(Exception, match="cannot be reshaped"):
        run_plainly(model, random_array([1, 2, 4, 3]))


def test_a_size_that_depends_on_data_is_left_alone():
    body = (
        "f = ReduceMax<keepdims=0>(r) c = Cast<to=7>(f) k = Add(c, one) t = Concat<axis=0>(h, k) y = ConstantOfShape(t)"
    )
    assert "ReduceMax" in used(body, SHAPES[:2])


@pytest.mark.parametrize(
    "body, expected",
    [
        ("s = Shape(r) z = ConstantOfShape(s) m = Less(x, r) y = Where(m, z, r)", ["Less", "Where"]),
        ("s = Shape(x) m = GlobalMaxPool(r) e = Expand(m, s) y = Sub(e, r)", ["GlobalMaxPool", "Sub"]),
        ("s = Shape(x) z = ConstantOfShape(s) m = GlobalMaxPool(r) y = Add(z, m)", None),
        ("s = Shape(x) z = ConstantOfShape(s) y = PRelu(z, r)", None),
    ],
)
def test_a_broadcast_stays_only_where_the_result_needs_it(body, expected):
    found = used(body, SHAPES[:2])
    assert found == expected if expected else "ConstantOfShape" in found


BRANCHES = """y = If(condition) <
    then_branch = yes() => (float[] out) { inner = Neg(r) out = Exp(inner) },
    else_branch = no() => (float[] out) { inner = Abs(r) out = Sin(inner) }>"""


@pytest.mark.parametrize(
    "condition, expected",
    [("Less(zero, one)", ["Neg", "Exp"]), ("Less(h, zero)", ["Abs", "Sin"]), ("Equal(h, h)", ["Neg", "Exp"])],
)
def test_an_if_with_a_constant_condition_is_inlined(condition, expected):
    assert used(f"condition = {condition} {BRANCHES}") == expected


def test_an_if_on_a_size_stays():
    assert "If" in used(f"condition = Less(h, w) {BRANCHES}")


def test_inlined_branches_may_use_the_same_names():
    first = BRANCHES.replace("y = ", "a = ")
    model = folded(f"r = Relu(x) condition = Less(zero, one) {first} {BRANCHES.replace('(r)', '(a)')}")
    onnx.checker.check_graph(onnx.shape_inference.infer_shapes(model).graph)
    assert ops(model) == ["Relu", "Neg", "Exp", "Neg", "Exp"]


def constant(name, *values, kind="ints"):
    return f"{name} = Constant<value_{kind}={list(values)}>()"


SIZE_OF_P = "s = Shape(p) y = Cast<to=1>(s)"
DISPUTED = {
    "a scale of 0.7": (
        f"{constant('k', 1.0, 1.0, 0.7, 0.7, kind='floats')} p = Resize(x, , k) {SIZE_OF_P}",
        [1, 1, 10, 30],
    ),
    "a window that starts in the pads": (
        f"p = MaxPool<kernel_shape=[2, 2], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1>(x) {SIZE_OF_P}",
        [1, 1, 5, 5],
    ),
    "SAME with a dilation": (
        f'p = MaxPool<kernel_shape=[2, 2], dilations=[2, 2], auto_pad="SAME_UPPER">(x) {SIZE_OF_P}',
        [1, 1, 9, 9],
    ),
    "backwards to the largest end": (
        f"{constant('b', -1)} {constant('e', 2**63 - 1)} p = Slice(x, b, e, b, b) {SIZE_OF_P}",
        [1, 5],
    ),
    "an input below the window": (
        f"""p = MaxPool<kernel_shape=[2], strides=[2]>(x) s = Shape(p) t = Shape(x) {constant("k", 1, 1, 2)}
        h = Div(t, k) d = Sub(s, h) y = Cast<to=1>(d)""",
        [1, 1, 1],
    ),
    "a loop's variable that grows": (
        """k = Constant<value=int64 {3}>() y = Loop(k, , x) <body = step(int64 i, bool c, float[1, 2] v) =>
        (bool d, float[?, 2] w) { d = Identity(c) s = Shape(v) o = ConstantOfShape(s) w = Concat<axis=0>(v, o) }>""",
        [1, 2],
    ),
    "a hash that overflows": (
        """s = Shape(x) a = Cast<to=6>(s) p = Constant<value=int32 {1103515245}>() r = Constant<value=int32 {5}>()
        b = Mul(a, p) m = Mod(b, r) y = Cast<to=1>(m)""",
        [3],
    ),
    "a cube in float32": (
        "s = Shape(x) a = Cast<to=1>(s) b = Mul(a, a) c = Mul(b, a) d = Add(c, a) y = Sub(d, c)",
        [999],
    ),
}


@pytest.mark.parametrize("is_fixed", [True, False], ids=["fixed", "any size"])
@pytest.mark.parametrize("name", DISPUTED)
def test_a_size_is_the_runtimes_where_theory_differs(name, is_fixed):
    body, shape = DISPUTED[name]
    model = parsed_model(body, f"float{shape if is_fixed else '[' + ', '.join('?' * len(shape)) + ']'} x")
    x = random_array(shape)
    assert np.array_equal(run_plainly(fix(model, fold=True, verify=False), x)[0], run_plainly(model, x)[0])
