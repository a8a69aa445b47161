"""Files that are damaged, or that were edited by hand."""

import random

import numpy as np
import onnx
import pytest

from lab.cases import onnx_graphs
from lab.cases.onnx_layers import random_array
from support import assert_close, parsed_model, run, sampled
from tf2onnx_ctpad import CtpadError, Runner, audit, first_state, fix, session


def damaged(seed):
    """Change one attribute, input, op type or tensor of a random graph."""
    model, dice = onnx_graphs.draw(seed % 50).model, random.Random(seed)
    node = dice.choice(model.graph.node)
    lists = [item.ints for other in model.graph.node for item in other.attribute if item.ints]
    lists += [tensor.dims for tensor in model.graph.initializer if tensor.dims]
    way = dice.randrange(6)
    if way == 0 and lists:
        values = dice.choice(lists)
        values[dice.randrange(len(values))] = dice.choice([-3, 0, 7])
    elif way == 1 and lists:
        dice.choice(lists).pop()
    elif way == 2 and node.input:
        node.input.pop()
    elif way == 3:
        node.op_type = dice.choice(["Transpose", "Conv", "Reshape", "Pad", "Loop", "MaxPool", "InstanceNormalization"])
    elif way == 4 and node.attribute:
        dice.choice(node.attribute).type = dice.randrange(1, 9)
    else:
        node.ClearField(dice.choice(["attribute", "output"]))
    return model


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("first", sampled(range(0, 600, 60), 1))
def test_a_damaged_model_raises_only_our_error(first):
    refusals = 0
    for model in map(damaged, range(first, first + 60)):
        for function in (audit, first_state, lambda m: fix(m, fold=True, verify=False), lambda m: session(m, "cpu")):
            try:
                function(model)
            except CtpadError:
                refusals += 1
    assert refusals > 20


def test_the_message_names_the_damage():
    with pytest.raises(CtpadError, match=r"damaged.*perm"):
        fix(parsed_model("t = Transpose<perm=[0,2,7,1]>(x) y = Relu(t)"), fold=True)


MEAN = "s = Shape(g) n = Gather(s, last) count = Cast<to=1>(n) sum = ReduceSum(g, axes) y = Div(sum, count)"


@pytest.mark.parametrize("fold", [False, True])
@pytest.mark.parametrize("op", ["Relu", "com.microsoft.Gelu"])
def test_a_shape_from_before_an_axis_was_freed_is_dropped(op, fold):
    model = parsed_model(f"g = {op}(x) {MEAN}", "float[1,W] x", last=np.int64(1), axes=np.int64([1]))
    model.opset_import.add(domain="com.microsoft", version=1)
    x = random_array([1, 48])
    expected = run(model, x)
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("g", onnx.TensorProto.FLOAT, [1, 32]))
    assert_close(run(fix(model, fold=fold), x), expected)


def test_a_computed_zero_in_a_reshape_keeps_the_size():
    body = """s = Shape(x) n = Gather(s, last) blocks = Div(n, block) target = Concat<axis=0>(blocks, rest)
        framed = Reshape(x, target) all = Shape(framed) rows = Gather(all, first) partial = Sub(rows, blocks)
        count = Cast<to=1>(partial) y = Add(framed, count)"""
    numbers = {"block": 64, "rest": -1, "first": 0, "last": 1}
    model = parsed_model(body, "float[1,T] x", **{name: np.int64([value]) for name, value in numbers.items()})
    folded = fix(model, fold=True, verify=False)
    for x in (random_array([1, 32]), random_array([1, 128])):
        assert_close(run(folded, x), run(model, x))


def test_a_big_endian_input():
    assert Runner(parsed_model("y = Neg(x)", "float[N] x"), "cpu")(np.array([1, 2], ">f4"))["y"].tolist() == [-1, -2]


def test_a_cycle_is_refused_and_not_followed():
    with pytest.raises(CtpadError, match="depends on its own result"):
        fix(parsed_model("a = Relu(y) y = Transpose(a)"), fold=True)


@pytest.mark.parametrize("target", ["cuda", "tensorrt", "cpu"])
def test_audit_finds_a_missing_value_by_rule(target):
    assert not audit(parsed_model("y = Add(x, lost)"), target=target).ok
