"""A TensorArray as a tensor that its loop carries. Each write then copies the tensor, so this is the last resort.

TensorListReserve(size)        ->  zeros of [size, ...], where an axis that is not known yet is empty
TensorListSetItem(list, i, x)  ->  ScatterND(Pad(list, as far as i and x need), i, x)
"""

from __future__ import annotations

from onnx import TensorProto
from tf2onnx import tf_loader

from tf2onnx_ctpad.errors import LayerError
from tf2onnx_ctpad_handlers import Node
from tf2onnx_ctpad_handlers.matching import graphs
from tf2onnx_ctpad_handlers.ops.op import Op


def carry(loop: Node, position: int, source: Node, earlier: list[Node], chain: list[Node]) -> None:
    """Rewrite the loop's variable at `position`, which `source` makes, `earlier` write, and `chain` passes on."""
    graph = loop.graph
    body, condition = (tf_loader.find_function(loop.get_attr_str(name)) for name in ("body", "cond"))
    writes = [node for node in chain if node.type == "TensorListSetItem"]
    element = _element_shape(source, writes[0])
    if element is None or graph.opset < 11:
        needs = "its element_shape" if element is None else "opset 11 or later"
        raise LayerError(loop.name, f"it does not fill its TensorArray once and in order, which needs {needs}")
    dtype = body.get_dtype(writes[0].input[2])
    inner = [body.input_names[position], *(node.output[0] for node in chain)]
    outer = [source.output[0], loop.input[position], loop.output[position]]
    outer += [name for write in earlier for name in (write.input[0], write.output[0])]
    for owner, names in ((body, inner), (condition, [condition.input_names[position]]), (graph, outer)):
        for name in names:
            owner.set_dtype(name, dtype)
            owner.set_shape(name, [-1] * (len(element) + 1))
    body.ta_reads[:] = [name for name in body.ta_reads if name not in inner]  # Stock takes those for constants.
    for write in (*earlier, *writes):
        _scatter(Op(write.graph, write, {}), len(element))
    if source.type == "TensorListFromTensor":
        graphs.become(source, "Identity", source.input[:1])
        return
    op = Op(graph, source, {})
    size = op.build.reshape(op.cast(1, TensorProto.INT64), [1])
    shape = op.build.op("Concat", size, op.build.integers(max(length, 0) for length in element), axis=0)
    op.finish(op.build.op("Expand", op.build.number(0, dtype), shape))


def _element_shape(source: Node, write: Node) -> list[int] | None:
    declared = graphs.constant(source.graph, source.input[source.type == "TensorListFromTensor"])
    written = write.graph.get_shape(write.input[2])
    if declared is None or not declared.ndim:
        return None if written is None else list(written)
    return [max(sizes) for sizes in zip(declared.tolist(), written or declared.tolist(), strict=True)]


def _scatter(op: Op, element_rank: int) -> None:
    build = op.build
    items, _, value = op.inputs
    index = build.reshape(op.cast(1, TensorProto.INT64), [1])
    needed = build.op("Concat", build.op("Add", index, build.integers([1])), build.op("Shape", value), axis=0)
    missing = build.op("Sub", needed, build.op("Shape", items))
    missing = build.op("Mul", missing, build.as_int64(build.op("Greater", missing, build.integers([0]))))
    grown = build.op("Pad", items, build.op("Concat", build.integers([0] * (element_rank + 1)), missing, axis=0))
    op.finish(build.op("ScatterND", grown, build.unsqueeze(index, [0]), build.unsqueeze(value, [0])))
