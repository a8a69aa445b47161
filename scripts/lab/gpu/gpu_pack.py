"""Making the GPU validation's cases, which needs TensorFlow."""

from __future__ import annotations

from typing import Any

from onnx import ModelProto, helper, numpy_helper

from lab.cases import tf_layers
from lab.cases.layer_space import LIMITS, Array, draw
from lab.cases.networks import network
from lab.gpu.gpu_cases import Case
from tf2onnx_ctpad import convert, fix

LAYER_SEEDS = range(120)


def layer_case(seed: int) -> Case:
    spec = draw(seed)
    model = convert.from_function(*tf_layers.build(spec), opset=spec.opset)[0]
    arrays = spec.feed() | {"expected": tf_layers.tensorflow_output(spec)}
    is_plain = spec.nesting == "none" and spec.knowledge != "size as input" and spec.filter_kind == "constant"
    steps, layer = {}, None
    if spec.dtype != "float64":
        arrays |= {"w": spec.weights} | ({} if spec.bias is None else {"bias": spec.bias})
        layer = {
            name: getattr(spec, name) for name in ("strides", "dilations", "begins", "out", "groups", "channels_first")
        }
        if is_plain:
            steps = {name: _steps(fix(model, strategy=name), name, arrays) for name in ("crop", "grow", "subpixel")}
    # cuDNN's Winograd and FFT algorithms round more than a direct sum does.
    limit = LIMITS[spec.dtype] * (2.5 if spec.dtype == "float16" else 10)
    all_on_gpu = is_plain and spec.dtype != "float64"
    return Case(f"layer {seed}", arrays, {"crop": model.SerializeToString()}, limit, all_on_gpu, steps, layer)


def network_case(name: str, width: int = 8) -> Case:
    net = network(name, width)
    models = {"crop": net.ours().SerializeToString(), "stock": net.stock().SerializeToString()}
    return Case(name, {"x": net.x, "expected": net.expected()}, models, 2e-4, True)


def _steps(model: ModelProto, prefix: str, arrays: dict[str, Array]) -> list[dict[str, Any]]:
    """A chain of nodes as plain data. Each constant operand is added to `arrays`."""
    constants, steps = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}, []
    for index, node in enumerate(model.graph.node):
        operands = {f"{prefix}{index}_{position}": constants[name] for position, name in enumerate(node.input[1:])}
        arrays.update(operands)
        values = {item.name: helper.get_attribute_value(item) for item in node.attribute}
        attributes = {name: value.decode() if isinstance(value, bytes) else value for name, value in values.items()}
        steps.append({"op": node.op_type, "attributes": attributes, "operands": list(operands)})
    return steps
