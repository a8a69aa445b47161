"""One TensorFlow node, as our handlers see it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from tf2onnx import handler, utils
from tf2onnx.graph import GraphUtil

from tf2onnx_ctpad.common.constants import DOMAIN
from tf2onnx_ctpad.errors import LayerError
from tf2onnx_ctpad.ir.build import Builder
from tf2onnx_ctpad.ir.nodes import Array, Shape, channels_first, channels_last
from tf2onnx_ctpad_handlers import Graph, Node, state
from tf2onnx_ctpad_handlers.matching import graphs
from tf2onnx_ctpad_handlers.matching.context import OP_PREFIX


class Op:
    """A handler adds ONNX nodes to `build`, and ends with `finish`, `refuse` or `leave_to_stock`."""

    def __init__(self, graph: Graph, node: Node, stock_arguments: dict[str, Any]) -> None:
        self.graph = graph
        self.node = node
        self.type: str = node.type
        self.inputs: list[str] = list(node.input)
        self.build = Builder(graph.opset, utils.make_name, node.name, state.current().weights)
        self._stock_arguments = stock_arguments

    def attribute(self, name: str, default: Any = None) -> Any:
        value = self.node.get_attr_value(name, default)
        return value.decode() if isinstance(value, bytes) else value

    def shape(self, index: int = 0) -> Shape | None:
        shape = self.graph.get_shape(self.inputs[index])
        return None if shape is None else tuple(int(size) if size >= 0 else None for size in shape)

    def dtype(self, index: int = 0) -> int:
        return int(self.graph.get_dtype(self.inputs[index]))

    @property
    def result_dtype(self) -> int:
        return int(self.graph.get_dtype(self.node.output[0]))

    def constant(self, index: int) -> Array | None:
        return graphs.constant(self.graph, self.inputs[index])

    def cast(self, index: int, dtype: int) -> str:
        return self.inputs[index] if self.dtype(index) == dtype else self.build.cast(self.inputs[index], dtype)

    @property
    def has_channels_last(self) -> bool:
        return not self.attribute("data_format", "NHWC").startswith("NC")

    def spatial(self, values: Any) -> list[Any]:
        """Return the spatial entries of a list that has one for every axis."""
        return list(values[1:-1] if self.has_channels_last else values[2:])

    def to_onnx_layout(self, value: str, rank: int) -> str:
        return self.build.transpose(value, channels_first(rank)) if self.has_channels_last else value

    def to_own_layout(self, value: str, rank: int) -> str:
        return self.build.transpose(value, channels_last(rank)) if self.has_channels_last else value

    def main(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        """Add the node that does the work, under TensorFlow's name for it."""
        value = self.build.op(op_type, *inputs, **attributes)
        self.build.nodes[-1].name = self.node.name
        return value

    def finish(self, *values: str) -> None:
        """Put the new nodes in this one's place. `values` are its first outputs, and the others must be unread."""
        graph = self.graph
        outputs = {name: (graph.get_shape(name), graph.get_dtype(name)) for name in self.node.output[: len(values)]}
        nodes = self.build.nodes
        if len(values) == 1 and nodes and nodes[-1].output[0] == values[0] and nodes[-1].op_type != "Constant":
            self.build.finish(self.node.output[0])
        else:
            for value, name in zip(values, outputs, strict=True):
                self.build.op("Identity", value)
                self.build.finish(name)
        graph.remove_node(self.node.name)
        for new in nodes:
            attributes = {item.name: item for item in new.attribute if not item.HasField("g")}
            # Only in a graph of its own kind does tf2onnx see which outer values a body reads.
            bodies = {
                item.name: GraphUtil.create_graph_from_onnx_graph(item.g, graph.opset)
                for item in new.attribute
                if item.HasField("g")
            }
            op_type = "Const" if new.op_type == "Constant" else new.op_type
            graph.make_node(
                op_type,
                new.input,
                attributes,
                outputs=list(new.output),
                name=new.name,
                branches=bodies,
                infer_shape_dtype=False,
            )
            if op_type == "Const":
                graph.set_shape(new.output[0], list(new.attribute[0].t.dims))
                graph.set_dtype(new.output[0], new.attribute[0].t.data_type)
        for name, (shape, dtype) in outputs.items():
            graph.set_dtype(name, dtype)
            if shape is not None:
                graph.set_shape(name, shape)

    def refuse(self, reason: str) -> NoReturn:
        raise LayerError(self.node.name, f"this {self.type.removeprefix(OP_PREFIX)} {reason}")

    def leave_to_stock(self) -> None:
        """Call stock's handler, for a case that it gets right and that we have no reason to spell another way."""
        found = handler.tf_op.find_effective_op(self.type, DOMAIN)  # This is what was mapped before our domain.
        if found is None:
            self.refuse(f"cannot be converted at opset {self.graph.opset}")
        convert, options = found
        self.node.type = options.get("onnx_op", self.type)
        convert(self.graph, self.node, **options | {"tf_op": self.type} | self._stock_arguments)


def as_stock_handler(convert: Callable[[Op], None]) -> Callable[..., None]:
    def handle(ctx: Graph, node: Node, **arguments: Any) -> None:
        convert(Op(ctx, node, arguments))

    return handle
