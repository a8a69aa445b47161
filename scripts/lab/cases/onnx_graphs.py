"""Random ONNX graphs around transposed convolutions, for chains of `fix`. onnxruntime says what they compute."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import ModelProto, NodeProto, TensorProto, helper

from lab.cases.dice import Dice
from lab.cases.layer_space import Array
from lab.cases.onnx_layers import make_model


@dataclass(frozen=True)
class RandomModel:
    model: ModelProto
    examples: list[tuple[Array, list[Array]]]  # an input, and the outputs for it


def run_plainly(model: ModelProto, x: Array, optimise: bool = False) -> list[Array]:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return list(session.run(None, {"x": x}))


class _Maker:
    """Each method returns the nodes of one step on the value `name`, of which `shape` is an example."""

    def __init__(self, dice: Dice, opset: int) -> None:
        self.dice = dice
        self.opset = opset
        self.constants: dict[str, Array] = {}
        self._count = 0

    def fresh(self) -> str:
        self._count += 1
        return f"v{self._count}"

    def constant(self, value: Any) -> str:
        name = self.fresh()
        self.constants[name] = np.asarray(value)
        return name

    def node(self, op_type: str, *inputs: str, **attributes: Any) -> NodeProto:
        output = self.fresh()
        return helper.make_node(op_type, inputs, [output], self.dice.pick("", f"n{output}"), **attributes)

    def layer(self, name: str, shape: list[int], other: str) -> NodeProto:
        dice = self.dice
        rank = len(shape) - 2
        kernel, strides = dice.several(rank, 1, 2, 3, 3, 4), dice.several(rank, 1, 2, 2, 3)
        options: dict[str, Any] = {"strides": strides, "dilations": dice.several(rank, 1, 1, 1, 2)}
        options["group"] = dice.pick(1, 1, shape[1])
        if dice.chance(0.3):
            options["output_padding"] = [dice.below(stride) for stride in strides]
        spelling = dice.pick("pads", "pads", "auto_pad", "output_shape", "both")
        if spelling == "pads":
            options["pads"] = dice.several(2 * rank, 0, 0, 1, 1, 2)
        if spelling in ("auto_pad", "both"):
            options["auto_pad"] = dice.pick("SAME_UPPER", "SAME_LOWER", "VALID")
        if spelling in ("output_shape", "both"):
            wanted = [
                size * stride + dice.pick(-3, -1, 0, 0, 1) for size, stride in zip(shape[2:], strides, strict=True)
            ]
            options["output_shape"] = [max(size, 1) for size in wanted]
        weights = dice.weights([shape[1], dice.pick(1, 2), *kernel])
        shared = [key for key, value in self.constants.items() if value.shape == weights.shape]
        inputs = [name, dice.pick(self.constant(weights), *shared[:1])]
        if dice.chance(0.5):
            inputs.append(self.constant(dice.array([weights.shape[1] * options["group"]])))
        return self.node("ConvTranspose", *inputs, **options)

    def arithmetic(self, name: str, shape: list[int], other: str) -> NodeProto:
        dice = self.dice
        per_channel = [shape[1]] + [1] * (len(shape) - 2)
        anyhow = [dice.pick(size, 1, 1) for size in shape][dice.below(len(shape) + 1) :]
        operand = dice.pick(other, self.constant(dice.array(dice.pick(per_channel, per_channel, anyhow, [])) + 2))
        op_type = dice.pick("Add", "Sub", "Mul", "Add" if operand == other else "Div")
        return self.node(op_type, *([name, operand] if op_type == "Div" or dice.chance(0.5) else [operand, name]))

    def normalisation(self, name: str, shape: list[int], other: str) -> NodeProto:
        operands = (self.constant(self.dice.array(shape[1:2]) + 1.5) for _ in range(4))
        return self.node("BatchNormalization", name, *operands)

    def slicing(self, name: str, shape: list[int], other: str) -> NodeProto:
        dice = self.dice
        axes = sorted({dice.pick(*range(len(shape)), *range(2, len(shape))) for _ in range(dice.pick(1, 2))})
        starts = dice.several(len(axes), 0, 0, 0, 1, 2, -2, 50)
        ends = dice.several(len(axes), -1, -1, -2, -9, 3, 2**31 - 1, 2**63 - 1)
        if self.opset < 10:
            return self.node("Slice", name, starts=starts, ends=ends, axes=axes)
        dtype = np.int64 if max(ends) > 2**31 else dice.pick(np.int32, np.int64)
        lists = [starts, ends, axes, *dice.pick([], [], [dice.several(len(axes), 1, 2)])]
        return self.node("Slice", name, *(self.constant(np.array(values, dtype)) for values in lists))

    def padding(self, name: str, shape: list[int], other: str) -> NodeProto:
        pads = [pad for _ in range(2) for pad in (0, 0, *self.dice.several(len(shape) - 2, 0, 1, 2))]
        if self.opset < 11:
            return self.node("Pad", name, pads=pads)
        return self.node("Pad", name, self.constant(np.array(pads, np.int64)))

    def other_op(self, name: str, shape: list[int], other: str) -> NodeProto:
        dice = self.dice
        window = {"kernel_shape": dice.several(len(shape) - 2, 1, 2)}
        op_type, inputs, options = dice.pick(
            ("Relu", [name], {}),
            ("Tanh", [name], {}),
            ("Identity", [name], {}),
            ("Concat", [name, other], {"axis": dice.below(len(shape))}),
            ("Transpose", [name], {"perm": dice.random.permutation(len(shape)).tolist()}),
            ("AveragePool", [name], window),
            ("GlobalAveragePool", [name], {}),
            ("Conv", [name, self.constant(dice.weights([2, shape[1], *window["kernel_shape"]]))], {}),
        )
        return self.node(op_type, *inputs, **options)

    def branch(self, name: str, shape: list[int], other: str) -> NodeProto:
        layer = self.layer(name, shape, other)

        def body() -> onnx.GraphProto:
            nodes = [NodeProto(), self.node(self.dice.pick("Neg", "Tanh"), inner := self.fresh())]
            nodes[0].CopyFrom(layer)  # the same in both, since only the branch that is taken is tried
            nodes[0].output[0] = inner
            output = helper.make_tensor_value_info(nodes[1].output[0], TensorProto.FLOAT, [None] * len(shape))
            return helper.make_graph(nodes, self.fresh(), [], [output])

        return self.node("If", self.constant(self.dice.chance(0.5)), then_branch=body(), else_branch=body())


def draw(seed: int) -> RandomModel:
    dice = Dice(seed)
    maker = _Maker(dice, 9 + dice.below(10))
    shape = [dice.pick(1, 2), dice.pick(1, 2, 3), *dice.several(dice.pick(1, 2, 2, 3), 1, 2, 3, 4, 5)]
    is_dynamic = dice.chance(0.5)
    declared = ["n", shape[1], *"abc"[: len(shape) - 2]] if is_dynamic else shape
    inputs = [dice.array(shape)]
    if is_dynamic:
        inputs.append(dice.array([3 - shape[0], shape[1], *(size + dice.below(2) for size in shape[2:])]))
    nodes: list[NodeProto] = []
    shapes = {"x": shape}

    def model_of(nodes: list[NodeProto], outputs: list[str]) -> ModelProto:
        ranks = dict.fromkeys(outputs, len(shape))
        return make_model(nodes, {"x": declared}, ranks, maker.constants, maker.opset)

    steps = [maker.layer, maker.arithmetic, maker.slicing] * 3
    steps += [maker.normalisation, maker.padding, maker.other_op, maker.other_op, maker.branch]
    length = 2 + dice.below(6)
    while len(nodes) < length:
        name = list(shapes)[-1] if dice.chance(0.85) else dice.pick(*shapes)
        if 0 in shapes[name]:  # onnxruntime's own ops crash on some empty inputs
            break
        node = (dice.pick(*steps) if nodes else maker.layer)(name, shapes[name], dice.pick(*shapes))
        try:
            results = [run_plainly(model_of([*nodes, node], list(node.output)), x)[0] for x in inputs]
        except Exception:  # onnxruntime's errors share no other base class
            continue
        if max(result.size for result in results) < 20_000:
            nodes.append(node)
            shapes[node.output[0]] = list(min(results, key=lambda result: bool(result.size)).shape)
    model = model_of(nodes, sorted({list(shapes)[-1], dice.pick(*list(shapes)[1:])}))
    examples = [(x, run_plainly(model, x)) for x in inputs]
    if dice.chance(0.5):
        model = onnx.shape_inference.infer_shapes(model)
    return RandomModel(model, examples)
