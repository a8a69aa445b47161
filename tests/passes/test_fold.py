"""Folding, and the layout pass. The unchanged model on onnxruntime is the reference."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from lab.cases.onnx_layers import make_model, random_array
from support import STRATEGIES, assert_close, open_session, ops, run
from tf2onnx_ctpad import fix
from tf2onnx_ctpad.ir.model import OnnxModel
from tf2onnx_ctpad.pipeline import Request, rewrite

X, W = random_array([2, 4, 3, 3]), random_array([4, 3, 3, 3], 1)
CONSTANTS = {
    "w": W,
    "channel": random_array([6, 1, 1], 2) + 2,
    "width": random_array([6], 3),
    "scalar": np.float32(0.5),
    "vector": random_array([6], 4) + 2,
    "starts": np.array([1, 2]),
    "ends": np.array([-1, 99]),
    "axes": np.array([2, -1]),
    "steps": np.array([1, 2]),
    "first": np.array([1, 2]),
}


def chain(*steps, outputs=(), constants=CONSTANTS, dtype=TensorProto.FLOAT):
    """Each step is an op and its inputs, of which "_" is the value so far."""
    graph = [helper.make_node("ConvTranspose", ["x", "w"], ["v0"], strides=[2, 2], pads=[0, 0, 1, 1], group=2)]
    for index, (op, *inputs) in enumerate(steps):
        graph.append(helper.make_node(op, [f"v{index}" if name == "_" else name for name in inputs], [f"v{index + 1}"]))
    return make_model(graph, {"x": X.shape}, dict.fromkeys([f"v{len(steps)}", *outputs], 4), constants, dtype=dtype)


def folded(model, x=X, strategy="crop"):
    result = fix(model, fold=True, strategy=strategy, verify=False)
    onnx.checker.check_model(result, full_check=True)
    for actual, expected in zip(*(open_session(item).run(None, {"x": x}) for item in (result, model)), strict=True):
        assert_close(actual, expected)
    assert fix(result, fold=True, strategy=strategy) == result
    return ops(result)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_chain_of_per_channel_steps_disappears(strategy):
    model = chain(
        ("Mul", "channel", "_"),
        ("Slice", "_", "starts", "ends", "axes"),
        ("Sub", "scalar", "_"),
        ("BatchNormalization", "_", "vector", "width", "width", "vector"),
        ("Div", "_", "channel"),
        ("Add", "_", "channel"),
    )
    result = folded(model, strategy=strategy)
    assert not {"Mul", "Sub", "BatchNormalization", "Div", "Add"} & set(result) and result.count("Slice") <= 1


def test_nothing_is_folded_unless_asked():
    assert ops(fix(chain(("Mul", "_", "channel"), ("Slice", "_", "starts", "ends", "axes")))) == [
        "ConvTranspose",
        "Slice",
        "Mul",
        "Slice",
    ]


@pytest.mark.parametrize(
    "step, outputs",
    [
        (("Mul", "_", "width"), ()),
        (("Mul", "_", "_"), ()),
        (("Div", "channel", "_"), ()),
        (("Mul", "_", "channel"), ["v0"]),
        (("Slice", "_", "starts", "ends", "axes", "steps"), ()),
        (("Slice", "_", "starts", "ends", "first"), ()),
    ],
    ids=["along the width", "square", "reciprocal", "two consumers", "strided slice", "slice of channels"],
)
def test_what_is_not_exact_stays(step, outputs):
    assert folded(chain(step, outputs=outputs)) == ["ConvTranspose", "Slice", step[0]]


@pytest.mark.parametrize(
    "weight_scale, x_scale, factor", [(100, 1e-3, 2000), (1e-3, 1e4, 1e-4)], ids=["overflow", "underflow"]
)
def test_float16_weights_must_fit(weight_scale, x_scale, factor):
    constants = {"w": (W * weight_scale).astype(np.float16), "factor": np.float16(factor)}
    model = chain(("Mul", "_", "factor"), constants=constants, dtype=TensorProto.FLOAT16)
    assert "Mul" in folded(model, (X * x_scale).astype(np.float16))


def test_shared_weights_stay_intact():
    model = chain(("Mul", "_", "channel"), outputs=["other"])
    model.graph.node.append(helper.make_node("ConvTranspose", ["x", "w"], ["other"], group=2))
    assert "Mul" not in folded(model)


@pytest.mark.parametrize("seed", range(150))
def test_layout_pass_keeps_the_values_of_random_graphs(seed):
    random = np.random.default_rng(seed)
    constants = {"w": random_array([3, 3, 1, 2], 1)}
    graph, shapes = [], {"x": (2, 3, 4)}

    def add(op, inputs, shape, **attributes):
        names = [item if isinstance(item, str) else f"c{len(constants) + index}" for index, item in enumerate(inputs)]
        constants.update(
            {name: np.asarray(item) for name, item in zip(names, inputs, strict=True) if not isinstance(item, str)}
        )
        constants.update({f"spacer{len(constants) + index}": np.float32(0) for index in range(len(inputs))})
        graph.append(helper.make_node(op, names, [f"v{len(graph)}"], **attributes))
        shapes[graph[-1].output[0]] = tuple(shape)

    add("Unsqueeze", ["x", [2]], (2, 3, 1, 4))
    add("ConvTranspose", ["v0", "w"], (2, 3, 1, 8), strides=[1, 2])
    for _ in range(10):
        name = list(shapes)[-1 - int(random.integers(2))]
        shape = list(shapes[name])
        axis, perm = int(random.integers(len(shape))), random.permutation(len(shape)).tolist()
        twin = random.choice([other for other in shapes if shapes[other] == shapes[name]])

        def resized(size, shape=shape, axis=axis):
            return [*shape[:axis], *size, *shape[axis + 1 :]]

        pads = [int(index == axis) for index in range(len(shape))] * 2
        choices = [
            *[("Transpose", [name], [shape[index] for index in perm], {"perm": perm})] * 4,
            ("Unsqueeze", [name, [axis]], resized([1, shape[axis]]), {}),
            *(
                [("Squeeze", [name, [shape.index(1)]], np.delete(shape, shape.index(1)).tolist(), {})] * 2
                if 1 in shape[1:]
                else []
            ),
            ("Tanh", [name], shape, {}),
            ("Mul", [random_array(shape[axis:], seed), name], shape, {}),
            ("Sub", [str(twin), name], shape, {}),
            ("Concat", [name, str(twin)], resized([shape[axis] * 2]), {"axis": axis - len(shape)}),
            ("Softmax", [name], shape, {"axis": axis}),
            ("Slice", [name, [0], [1], [axis]], resized([1]), {}),
            ("ReduceMean", [name], resized([1]), {"axes": [axis]}),
            ("Pad", [name, pads], resized([shape[axis] + 2]), {}),
        ]
        op, inputs, result, attributes = choices[random.integers(len(choices))]
        add(op, inputs, result, **attributes)
    model = make_model(graph, {"x": shapes["x"]}, {name: len(shapes[name]) for name in list(shapes)[-2:]}, constants)
    tidied, x = onnx.load_from_string(model.SerializeToString()), random_array(shapes["x"], seed)
    rewrite(OnnxModel(tidied), Request())
    onnx.checker.check_model(tidied, full_check=True)
    for actual, expected in zip(*(open_session(item).run(None, {"x": x}) for item in (tidied, model)), strict=True):
        assert_close(actual, expected, 1e-4)
    assert run(tidied, x).shape == shapes[list(shapes)[-2]]
