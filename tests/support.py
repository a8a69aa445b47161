"""Small helpers for the tests. They read models with onnx alone, but for the first values of their state."""

import numpy as np
import onnx
import onnxruntime
import pytest

from lab.cases.layer_space import LIMITS, relative_error
from tf2onnx_ctpad import first_state

STRATEGIES = ("crop", "grow", "subpixel", "kernel", "explicit")
SHAPE_ARITHMETIC = {"Shape", "Gather", "Cast"}


def parsed_model(body, inputs="float[N,2,H,W] x", opset=17, **constants):
    """A model in ONNX's text syntax, whose output is the float tensor `y`."""
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": {opset}]> g({inputs}) => (float[] y) {{{body}}}'
    )
    model.graph.initializer.extend(onnx.numpy_helper.from_array(value, name) for name, value in constants.items())
    return model


def open_session(model, library=None, threads=1):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, threads
    if library:
        options.register_custom_ops_library(str(library))
    content = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


def run(model, x=None, library=None, **feed):
    session = open_session(model, library)
    return session.run(None, feed if x is None else {session.get_inputs()[0].name: x, **feed})[0]


def stream(model, chunks):
    """The first output of each call, with the state fed back as the manual shows."""
    session, state = open_session(model), first_state(model)
    names = [output.name for output in session.get_outputs()]
    for chunk in chunks:
        results = dict(zip(names, session.run(None, {session.get_inputs()[0].name: chunk, **state}), strict=True))
        state = {name.removesuffix(".next"): value for name, value in results.items() if name.startswith("state.")}
        yield results[names[0]]


def under_tf32(model):
    """A copy in which each product's operands are rounded to TF32's 11 bits. This is an emulation on the CPU."""
    result = onnx.ModelProto()
    result.CopyFrom(model)
    result.graph.ClearField("node")
    result.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(2**13 + 1), "tf32"))
    for number, node in enumerate(model.graph.node):
        inputs = list(node.input)
        for side in (0, 1) if node.op_type in ("Conv", "ConvTranspose", "MatMul", "Gemm", "Einsum") else ():
            name = f"tf32/{number}/{side}"
            steps = (
                ("Mul", inputs[side], "tf32", "a"),
                ("Sub", f"{name}a", inputs[side], "b"),
                ("Sub", f"{name}a", f"{name}b", ""),
            )
            result.graph.node.extend(onnx.helper.make_node(op, [a, b], [name + end]) for op, a, b, end in steps)
            inputs[side] = name
        result.graph.node.append(node)
        result.graph.node[-1].input[:] = inputs
    return result


def nodes(body):
    for node in getattr(body, "graph", body).node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from nodes(attribute.g)
    for function in getattr(body, "functions", ()):
        if function.domain != "ctpad":
            yield from nodes(function)


def ops(model):
    return [node.op_type for node in nodes(model)]


def attributes(node):
    return {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}


def assert_close(actual, expected, limit=None):
    expected = np.asarray(expected)
    assert actual.shape == expected.shape
    assert relative_error(actual, expected) < (limit or LIMITS[actual.dtype.name])


def assert_safe_for_cuda(model):
    onnx.checker.check_model(model, full_check=True)
    for node in nodes(model):
        if node.op_type == "ConvTranspose":
            values = attributes(node)
            pads = values.get("pads", [0, 0])
            assert pads[: len(pads) // 2] == pads[len(pads) // 2 :] and min(pads) >= 0
            assert "output_shape" not in values and not values.get("auto_pad", b"").startswith(b"SAME")


def sampled(cases, count):
    """Parameters of which the suite runs the first `count`. The CI step `sweeps` runs the others."""
    return [pytest.param(case, marks=[pytest.mark.sweep] * (index >= count)) for index, case in enumerate(cases)]
