"""The passes that spare work. Each result is held against the original graph, run without the optimiser."""

import numpy as np
import pytest

from lab.cases.onnx_graphs import run_plainly
from lab.cases.onnx_layers import random_array
from support import assert_close, ops, parsed_model
from tf2onnx_ctpad import fix

FLOOR = 'coordinate_transformation_mode="asymmetric", nearest_mode="floor"'


def folded(body, shape, opset=17, target="cuda", **constants):
    """Constants that are given as lists are random arrays of that shape."""
    arrays = {
        name: random_array(value, seed) if isinstance(value, list) else value
        for seed, (name, value) in enumerate(constants.items(), 1)
    }
    model = parsed_model(body, f"float[N,{','.join(map(str, shape[1:]))}] x", opset, **arrays)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    result = fix(model, target=target, fold=True, verify=False)
    x = random_array(shape)
    assert_close(run_plainly(result, x, optimise=True)[0], run_plainly(model, x)[0], 2e-5)
    assert fix(result, target=target, fold=True, verify=False) == result
    return result


def biases(model):
    return sum(len(node.input) == 3 for node in model.graph.node if node.op_type in ("Conv", "ConvTranspose"))


@pytest.mark.parametrize(
    "middle, kept",
    [
        ("c = Identity(a)", 0),
        ("c = MaxPool<kernel_shape=[2,2]>(a)", 0),
        ("c = Add(a, x)", 0),
        ("d = Concat<axis=1>(a, x) c = Slice(d, one, five, one)", 0),
        ("c = Relu(a)", 1),
        ("c = Pad(a, pads)", 1),
        ("c = Concat<axis=2>(a, x)", 1),
        ("c = Mul(a, x)", 1),
        ("c = Transpose<perm=[0,2,1,3]>(a)", 1),
        ("c = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=1>(a)", 1),
    ],
)
def test_a_bias_goes_only_if_instance_normalisation_cancels_it(middle, kept):
    body = f"a = Conv<pads=[1,1,1,1]>(x, w, b) {middle} y = InstanceNormalization(c, g, h)"
    integers = {"one": np.int64([1]), "five": np.int64([5]), "pads": np.int64([0, 0, 1, 1] * 2)}
    assert biases(folded(body, [2, 4, 4, 4], w=[4, 4, 3, 3], b=[4], g=[4], h=[4], **integers)) == kept


@pytest.mark.parametrize(
    "rest",
    [
        "n = InstanceNormalization(a, g, g) y = Add(n, a)",
        "t = Transpose<perm=[0,2,3,1]>(a) y = LayerNormalization(t, g)",
        "r = Reshape(a, groups) y = InstanceNormalization(r, two, two)",
    ],
    ids=["another reader", "a mean over the channels", "groups of channels"],
)
def test_a_bias_that_counts_stays(rest):
    constants = {"w": [4, 4, 1, 1], "b": [4], "g": [4], "two": [2], "groups": np.int64([0, 2, -1])}
    assert biases(folded(f"a = Conv(x, w, b) {rest}", [2, 4, 3, 3], **constants)) == 1


def test_a_sum_that_bounds_a_slice_is_no_bias():
    body = "n = Shape(x) end = Add(n, less) s = Slice(x, start, end) m = ReduceMean<axes=[0]>(s) y = Sub(s, m)"
    model = parsed_model(body, "float[N] x", start=np.int64([0]), less=np.int64([-3]))
    x = random_array([8])
    assert_close(run_plainly(fix(model, fold=True, verify=False), x)[0], x[:5] - x[:5].mean())


@pytest.mark.parametrize("with_skip", [False, True])
@pytest.mark.parametrize(
    "factors, kernel, pads",
    [
        ([2, 2, 2], [3, 3, 3], [1] * 6),
        ([1, 2, 3], [3, 3, 3], [1] * 6),
        ([2, 2, 2], [2, 2, 2], [0, 0, 0, 1, 1, 1]),
        ([2, 2, 2], [1, 3, 3], [0] * 6),
        ([2, 3], [3, 5], [1, 2, 1, 2]),
        ([4], [7], [6, 0]),
    ],
)
def test_upsampling_merges_into_its_convolution(factors, kernel, pads, with_skip):
    read = "s = Tile(x, repeats) t = Conv(s, v) c = Concat<axis=1>(t, u)" if with_skip else "c = Identity(u)"
    body = f"u = Resize<{FLOOR}>(x,,scales) {read} y = Conv<pads={pads}>(c, w, b)"
    constants = {"scales": np.float32([1, 1, *factors]), "repeats": np.int64([1, 1, *factors])}
    weights = {"v": [2, 64, *[1] * len(kernel)], "w": [3, 64 + 2 * with_skip, *kernel], "b": [3]}
    model = folded(body, [2, 64, *[3] * len(kernel)], **constants, **weights)
    assert "Resize" not in ops(model) and "Concat" not in ops(model) and ops(model).count("ConvTranspose") == 1


@pytest.mark.parametrize(
    "resize, scale, convolution",
    [
        ('mode="linear"', 2, "pads=[1,1,1,1,1,1]"),
        ('coordinate_transformation_mode="align_corners"', 3, "pads=[1,1,1,1,1,1]"),
        ('coordinate_transformation_mode="asymmetric"', 3, "pads=[1,1,1,1,1,1]"),
        ('nearest_mode="floor"', 2, "pads=[1,1,1,1,1,1]"),
        (FLOOR, 1.5, "pads=[1,1,1,1,1,1]"),
        (FLOOR, 2, "strides=[2,2,2]"),
        (FLOOR, 2, "dilations=[2,2,2]"),
        (FLOOR, 2, "pads=[3,3,3,3,3,3]"),
    ],
)
def test_near_misses_of_upsampling(resize, scale, convolution):
    body = f"u = Resize<{resize}>(x,,scales) y = Conv<{convolution}>(u, w)"
    model = folded(body, [1, 4, 4, 4, 4], scales=np.float32([1, 1, *[scale] * 3]), w=[3, 4, 3, 3, 3])
    assert ops(model) == ["Resize", "Conv"]


@pytest.mark.parametrize("target, is_merged", [("cuda", False), ("cuda-nhwc", True)])
def test_a_thin_2d_layer_is_merged_only_where_the_cpu_does_not_count(target, is_merged):
    body = f"t = Transpose<perm=[0,3,1,2]>(x) u = Resize<{FLOOR}>(t,,scales) c = Conv<pads=[1,1,1,1]>(u, w, b) "
    constants = {"scales": np.float32([1, 1, 2, 2]), "w": [16, 16, 3, 3], "b": [16]}
    model = folded(body + "y = Transpose<perm=[0,2,3,1]>(c)", [1, 4, 4, 16], target=target, **constants)
    assert ("ConvTranspose" in ops(model)) == is_merged


CENTRED = "m = MatMul(a, mean) c = Sub(a, m) n = LayerNormalization(c, g)"


@pytest.mark.parametrize(
    "before, after, is_gone",
    [
        ("p = MatMul(x, w) a = Add(p, large)", "y = Identity(n)", True),
        ("p = MatMul(x, w) q = MatMul(x, v) a = Add(p, q)", "y = Identity(n)", True),
        ("p = MatMul(x, w) a = Add(p, x)", "y = Identity(n)", False),
        ("p = MatMul(x, w) a = Relu(p)", "y = Identity(n)", False),
        ("a = MatMul(x, w)", "y = Add(n, a)", False),
    ],
)
def test_centred_weights_replace_the_centring(before, after, is_gone):
    constants = {"w": [8, 8], "v": [8, 8], "g": [8], "large": random_array([8]) + 30}
    model = folded(f"{before} {CENTRED} {after}", [2, 5, 8], mean=np.full([8, 1], 1 / 8, np.float32), **constants)
    assert ("Sub" not in ops(model)) == is_gone


@pytest.mark.parametrize(
    "opset, normalisation",
    [
        (17, "y = LayerNormalization(c, g)"),
        (13, "k = ReduceMean<axes=[-1]>(c) d = Sub(c, k) p = Pow(d, two) v = ReduceMean<axes=[-1]>(p) y = Div(d, v)"),
    ],
)
def test_the_centring_comes_back_with_the_default_target(opset, normalisation):
    body = f"m = ReduceMean<axes=[-1]>(x) c = Sub(x, m) {normalisation}"
    for_the_gpu = folded(body, [2, 5, 8], opset, "cuda-nhwc", g=[8], two=np.float32(2))
    restored, x = fix(for_the_gpu, target="cuda", verify=False), random_array([2, 5, 8])
    assert ops(restored).count("Sub") == ops(for_the_gpu).count("Sub") + 1
    assert_close(run_plainly(restored, x)[0], run_plainly(for_the_gpu, x)[0], 2e-5)


@pytest.mark.parametrize("term", ["g", "q"], ids=["a bias", "a residual sum"])
def test_layer_normalisation_stays_inside_a_float16_run(term):
    body = f"p = MatMul(x, w) q = MatMul(x, v) a = Add(p, {term}) {CENTRED} y = MatMul(n, w)"
    arrays = {"w": random_array([8, 8], 1), "v": random_array([8, 8], 2), "g": random_array([8])}
    model = parsed_model(body, "float[N,5,8] x", mean=np.full([8, 1], 1 / 8, np.float32), **arrays)
    result = fix(model, fold=True, float16=True, float16_range=(-1, 1))
    assert ops(result).count("Cast") == 2 and ("Sub" in ops(result)) == (term == "q")


def test_batch_normalisation_folds_into_a_dense_layer():
    body = "p = MatMul(x, w) q = Add(p, b) r = Mul(q, scale) s = Add(r, shift) y = Relu(s)"
    assert ops(folded(body, [3, 5], w=[5, 4], b=[4], scale=[4], shift=[4])) == ["MatMul", "Add", "Relu"]
