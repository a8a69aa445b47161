"""`fix` on every spelling of padding, in every place that a node can be."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import AttributeProto, TensorProto, helper

from lab.cases.layer_space import scatter
from lab.cases.onnx_layers import draw, layer_model, make_model, random_array
from support import STRATEGIES, assert_close, assert_safe_for_cuda, attributes, nodes, ops, run, sampled
from tf2onnx_ctpad import CtpadError, CtpadWarning, LayerError, audit, fix

X, W, B = random_array([1, 2, 3, 4]), random_array([2, 2, 3, 3], 1), random_array([2], 2)
SAME = {"strides": [2, 2], "pads": [0, 0, 1, 1]}


def window(begins, out, x=X, w=W, bias=B, strides=(2, 2)):
    return scatter(x, w, bias, strides, (1, 1), begins, out, 1)


def from_tf2onnx(model):
    model.producer_name = "tf2onnx"
    return model


def assert_kept(model, strategy="crop", library=None, **feed):
    before = model.SerializeToString()
    fixed = fix(model, strategy=strategy, verify=False)
    assert model.SerializeToString() == before
    assert_close(run(fixed, library=library, **feed), run(model, **feed))
    assert fix(fixed, strategy=strategy).SerializeToString() == fixed.SerializeToString()
    if strategy != "explicit":
        assert_safe_for_cuda(fixed)
        assert audit(fixed).ok
    return fixed


@pytest.mark.parametrize("seed", sampled(range(300), 100))
def test_every_spelling_keeps_onnxruntimes_output(seed):
    model, x = draw(seed)
    for strategy in STRATEGIES:
        fixed = assert_kept(model, strategy, x=x)
        assert (fixed.graph.input, fixed.graph.output) == (model.graph.input, model.graph.output)
        assert_close(run(fix(fixed, strategy="explicit", verify=False), x), run(model, x))


def test_match_ort_1_12_gives_what_that_release_gave():
    recorded, changed = np.load(Path(__file__).parents[1] / "data" / "ort_1_12.npz"), 0
    for seed in (name[1:] for name in recorded if name.startswith("x")):
        model, x, y = (
            onnx.load_from_string(recorded[f"model{seed}"].tobytes()),
            recorded[f"x{seed}"],
            recorded[f"y{seed}"],
        )
        assert_close(run(fix(model, match="ort-1.12", verify=False), x), y)
        changed += not np.allclose(run(model, x), y, atol=1e-5)
    assert changed > 30


def test_onnx_backend_cases():
    from onnx.backend.test.case import node as suite
    from onnx.backend.test.case.node import convtranspose  # noqa: F401  (importing it registers its cases)

    cases = [case for case in suite._NodeTestCases if case.name.startswith("test_convtranspose")]
    assert len(cases) >= 9
    for case in cases:
        (x, w), (y,) = case.data_sets[0]
        fixed = fix(case.model)
        assert_safe_for_cuda(fixed)
        assert_close(run(fixed, X=x, W=w), y)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_output_padding_gives_56_from_28(strategy):
    x = random_array([1, 2, 28, 28])
    model = layer_model(x.shape, W, B, strides=[2, 2], pads=[1] * 4, output_padding=[1, 1])
    assert_close(run(fix(model, strategy=strategy), x), window((1, 1), (56, 56), x))


@pytest.mark.parametrize("shape", [X.shape, [1, 2, "h", "w"]])
def test_a_file_from_tf2onnx_gets_tensorflows_values_unless_its_own_are_asked_for(shape, caplog):
    model = from_tf2onnx(layer_model(shape, W, B, strides=[2, 2], output_shape=[6, 8]))
    with pytest.warns(CtpadWarning, match="'layer'.*other side from TensorFlow.*--match ort keeps that"):
        assert_close(run(fix(model, match="ort"), X), window((1, 1), (6, 8)))
    assert_close(run(fix(model), X), window((0, 0), (6, 8)))
    assert "computes TensorFlow's values" in caplog.text
    model.producer_name = "pytorch"
    assert_close(run(fix(model), X), window((1, 1), (6, 8)))


def test_match_tensorflow_extends_same_with_a_short_kernel():
    model = layer_model(X.shape, W[..., :1, :1], B, strides=[3, 3], auto_pad="SAME_LOWER")
    assert_close(run(fix(model, match="tensorflow"), X), window((0, 0), (9, 12), w=W[..., :1, :1], strides=(3, 3)))


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("opset", [7, 11, 18])
@pytest.mark.parametrize(
    "producer, options, begins, out",
    [
        ("other", {"pads": [-1, 1, -3, -2]}, (-1, 1), (11, 10)),
        ("other", {"output_padding": [2, 3]}, (0, 0), (9, 12)),
        ("tf2onnx", {"pads": [-1, 0, -1, -1]}, (0, 0), (9, 10)),  # it split a total of -2, which TensorFlow does not
    ],
)
def test_negative_pads_become_an_extension_that_holds_the_bias(strategy, opset, producer, options, begins, out):
    model = layer_model(X.shape, W, B, opset, strides=[2, 2], **options)
    model.producer_name = producer
    fixed = fix(model, strategy=strategy)
    assert_safe_for_cuda(fixed)
    assert_close(run(fixed, X), window(begins, out))
    assert fix(fixed, strategy=strategy) == fixed


def test_sizes_are_not_taken_from_stale_or_wrong_inference():
    first = helper.make_node(
        "ConvTranspose", ["x", "w"], ["h"], strides=[2, 2], auto_pad="SAME_UPPER", output_padding=[1, 1]
    )
    second = helper.make_node("ConvTranspose", ["h", "w"], ["y"], strides=[2, 2], output_shape=[12, 16])
    assert_kept(make_model([first, second], {"x": X.shape}, {"y": 4}, {"w": W}), x=X)

    model = make_model([helper.make_node("Relu", ["x"], ["h"]), second], {"x": [1, 2, "a", "b"]}, {"y": 4}, {"w": W})
    x = random_array([1, 2, 6, 8])
    expected = run(model, x)
    model.graph.value_info.append(helper.make_tensor_value_info("h", TensorProto.FLOAT, [1, 2, 7, 9]))
    fixed = fix(model)
    del fixed.graph.value_info[:]
    assert_close(run(fixed, x), expected)


def test_everything_else_stays_as_it_was():
    others = [
        helper.make_node("Neg", ["x"], ["layer/ctpad_out"], "unused"),
        helper.make_node("Mul", ["h", "two"], ["y"], "after"),
    ]
    layer = helper.make_node("ConvTranspose", ["x", "w"], ["h"], "layer", "a note", **SAME)
    model = make_model(
        [others[0], layer, others[1]], {"x": X.shape}, {"y": 4}, {"w": W, "two": np.float32(2), "spare": B}
    )
    helper.set_model_props(model, {"author": "a test"})
    fixed = assert_kept(model, x=X)
    assert [fixed.graph.node[0], fixed.graph.node[-1]] == others
    assert (fixed.graph.node[1].name, fixed.graph.node[1].doc_string) == ("layer", "a note")
    assert (fixed.metadata_props, fixed.opset_import, fixed.ir_version) == (model.metadata_props, model.opset_import, 8)
    assert fixed.graph.initializer[:3] == model.graph.initializer[:]


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_weights_that_can_be_overridden_stay_overridable(strategy):
    model = layer_model(X.shape, W, **SAME)
    model.graph.input.append(helper.make_tensor_value_info("w", TensorProto.FLOAT, W.shape))
    assert_kept(model, strategy, x=X, w=-W)


@pytest.mark.parametrize("strategy", ["crop", "grow", "subpixel"])
def test_ir_3_keeps_its_list_of_inputs(strategy):
    model = layer_model([1, 2, 5], W[..., 0], opset=7, strides=[2], pads=[0, 1])
    model.ir_version = 3
    model.graph.input.append(helper.make_tensor_value_info("w", TensorProto.FLOAT, [2, 2, 3]))
    fixed = assert_kept(model, strategy, x=random_array([1, 2, 5]))
    assert (fixed.graph.input, fixed.ir_version) == (model.graph.input, 3)


def value(name, dtype=TensorProto.FLOAT, shape=(None,) * 4):
    return helper.make_tensor_value_info(name, dtype, shape)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("op", ["If", "Loop", "Scan"])
def test_subgraphs(op, strategy):
    def body(source, inputs=(), outputs=(), extra=()):
        layer = helper.make_node("ConvTranspose", [source, "w", "b"], ["inner"], "layer", **SAME)
        return helper.make_graph([layer, *extra], "body", inputs, [*outputs, value("inner")])

    constants, shape = {"w": W, "b": B, "yes": np.array(True), "twice": np.array(2)}, X.shape
    if op == "If":
        node = helper.make_node("If", ["yes"], ["y"], "branch", then_branch=body("x"), else_branch=body("x"))
    elif op == "Loop":
        flags = [value("i", TensorProto.INT64, []), value("go", TensorProto.BOOL, []), value("carried")]
        graph = body(
            "carried", flags, [value("on", TensorProto.BOOL, [])], [helper.make_node("Identity", ["go"], ["on"])]
        )
        node = helper.make_node("Loop", ["twice", "yes", "x"], ["y"], body=graph)
    else:
        node, shape = (
            helper.make_node("Scan", ["x"], ["y"], body=body("item", [value("item")]), num_scan_inputs=1),
            (3, *shape),
        )
    model = make_model([node], {"x": shape}, {"y": len(shape)}, constants)
    assert not audit(model).ok and audit(model).layers[0].place != "main graph"
    assert ("ConvTranspose" in ops(assert_kept(model, strategy, x=random_array(shape)))) == (
        strategy not in ("subpixel", "kernel")
    )


def function_model(*calls):
    def function(name, node, references):
        node.attribute.extend(
            AttributeProto(name=key, ref_attr_name=key, type=kind) for key, kind in references.items()
        )
        opsets = [helper.make_opsetid("", 15), helper.make_opsetid("local", 1)]
        return helper.make_function("local", name, ["a", "k"], ["r"], [node], opsets, list(references))

    references = {"pads": AttributeProto.INTS, "auto_pad": AttributeProto.STRING, "strides": AttributeProto.INTS}
    chain = [
        helper.make_node("Outer", [f"v{i}", "w"], [f"v{i + 1}"], domain="local", **call) for i, call in enumerate(calls)
    ]
    model = make_model(chain, {"v0": X.shape}, {f"v{len(calls)}": 4}, {"w": W})
    model.opset_import.add(domain="local", version=1)
    model.functions.append(function("Inner", helper.make_node("ConvTranspose", ["a", "k"], ["r"]), references))
    model.functions.append(function("Outer", helper.make_node("Inner", ["a", "k"], ["r"], domain="local"), references))
    return model


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_functions_with_attribute_references_are_repaired_for_each_call(strategy):
    model = function_model(
        SAME, {"strides": [2, 2], "auto_pad": "SAME_LOWER"}, {"strides": [1, 1], "pads": [2, 0, 0, 1]}
    )
    assert [layer.pads for layer in audit(model).layers] == [[0, 0, 1, 1], [1, 1, 0, 0], [2, 0, 0, 1]]
    assert_kept(model, strategy, v0=X)


def test_calls_that_agree_keep_sharing_their_function():
    model = function_model(SAME, SAME)
    fixed = assert_kept(model, v0=X)
    assert fixed.graph.node == model.graph.node and sorted(item.name for item in fixed.functions) == ["Inner", "Outer"]


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(
    "spelling", [{"pads": [0, 0, 1, 1]}, {"pads": [-1, 0, 0, -2]}, {"output_shape": [6, 8]}], ids=str
)
def test_quantized_group_stays_intact(strategy, spelling):
    weights, scales, zeros = (W * 100).astype(np.int8), np.float32([0.01, 0.02]), np.int8([3, -5])
    constants = {"wq": weights, "ws": scales, "wz": zeros, "s": np.float32(1 / 16), "z": np.uint8(128)}
    graph = [
        helper.make_node("QuantizeLinear", ["x", "s", "z"], ["xq"]),
        helper.make_node("DequantizeLinear", ["xq", "s", "z"], ["xd"]),
        helper.make_node("DequantizeLinear", ["wq", "ws", "wz"], ["w"], axis=1),
        helper.make_node("ConvTranspose", ["xd", "w"], ["h"], strides=[2, 2], **spelling),
        helper.make_node("QuantizeLinear", ["h", "s", "z"], ["hq"]),
        helper.make_node("DequantizeLinear", ["hq", "s", "z"], ["y"]),
    ]
    fixed = fix(make_model(graph, {"x": [1, 2, "h", "w"]}, {"y": 4}, constants), strategy=strategy, fold=True)
    (layer,) = (node for node in nodes(fixed) if node.op_type == "ConvTranspose")
    assert {node.op_type for node in nodes(fixed) if node.output[0] in layer.input} == {"DequantizeLinear"}
    assert [node.op_type for node in nodes(fixed) if layer.output[0] in node.input] == ["QuantizeLinear"]
    begins, out = {0: ((0, 0), (6, 8)), -1: ((-1, 0), (8, 11)), None: ((1, 1), (6, 8))}[spelling.get("pads", [None])[0]]
    real = (weights - zeros[:, None, None]) * scales[:, None, None]
    np.testing.assert_allclose(run(fixed, X), window(begins, out, np.round(X * 16) / 16, real, None), atol=1 / 31)


def test_a_strategy_that_cannot_take_a_layer_says_so(cli, tmp_path):
    onnx.save(layer_model(X.shape, W, strides=[1, 1], dilations=[2, 2], pads=[0, 0, 1, 1]), tmp_path / "m.onnx")
    result = cli("fix", tmp_path / "m.onnx", "-o", tmp_path / "out.onnx", "--strategy", "grow")
    assert result.code == 0 and "crop: symmetric pads, one Slice; not grow: no number of zero taps" in result.out


def test_grow_is_one_node():
    fixed = assert_kept(layer_model(X.shape, W, B, **SAME), "grow", x=X)
    assert ops(fixed) == ["ConvTranspose"] and attributes(fixed.graph.node[0])["kernel_shape"] == [4, 4]


@pytest.mark.parametrize(
    "options, message",
    [
        ({"pads": [0, 1]}, "needs 4 values"),
        ({"strides": [0, 1]}, "at least 1"),
        ({"strides": [1.5, 1.5]}, "must be INTS"),
        ({"dilations": [1]}, "needs 2 values"),
        ({"group": 3}, "does not divide"),
        ({"auto_pad": "SAME"}, "must be one of"),
        ({"auto_pad": "VALID", "pads": [1, 0, 0, 0]}, "cannot be used together"),
        ({"kernel_shape": [2, 2]}, "the weights have"),
        ({"output_padding": [-1, 0]}, "at least 0"),
        ({"output_shape": [60, 80]}, "too large"),
        ({"pads": [9, 0, 9, 1]}, "leave no output"),
        ({"opset": 6}, "7 or later"),
    ],
)
def test_malformed_attributes_name_the_layer(options, message):
    for function in (fix, audit):
        with pytest.raises(LayerError, match=f"layer 'layer': .*{message}"):
            function(layer_model(X.shape, W, **options))


def test_unknown_options_list_the_choices():
    with pytest.raises(CtpadError, match="choose from crop"):
        fix(layer_model(X.shape, W), strategy="fastest")
    with pytest.raises(CtpadError, match="choose from ort"):
        fix(layer_model(X.shape, W), match="torch")
