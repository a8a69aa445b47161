"""Each copy between host and GPU in the CUDA provider's placement, with its cause and its fix."""

from __future__ import annotations

import math
from dataclasses import dataclass

from onnx import ModelProto, NodeProto, TensorProto, helper

from tf2onnx_ctpad.ir.editor import graph_of
from tf2onnx_ctpad.ir.nodes import Shape, copied
from tf2onnx_ctpad.ir.scope import Scope
from tf2onnx_ctpad.placement import rules
from tf2onnx_ctpad.placement.probe import Answer, is_copy
from tf2onnx_ctpad.runtime import availability, cuda_graphs

_DEVICE_SUFFIX = "_CUDAExecutionProvider"


@dataclass(frozen=True)
class Cause:
    node: str
    op: str
    place: str
    reason: str
    remedy: str


@dataclass(frozen=True)
class HostCopy:
    tensor: str
    direction: str  # Either "to host" or "to GPU".
    bytes: int | None  # A dynamic batch counts as 1. None if other sizes are unknown.
    cause: Cause


@dataclass(frozen=True)
class Placement:
    source: str  # Either "gpu" or "null-libraries".
    gpu: str | None
    onnxruntime: str
    copies: int
    transfers: tuple[HostCopy, ...]
    on_cpu: tuple[Cause, ...]  # Every node on the CPU, except for shape arithmetic.
    shape_nodes: int  # How many nodes are on the CPU by design, and cause no copy.
    cuda_graph: bool = False  # Whether the model can be captured as a CUDA graph and replayed correctly.
    cuda_graph_obstacles: tuple[str, ...] = ()

    @property
    def origin(self) -> str:
        where = self.gpu or "do-nothing CUDA libraries (placement only: no GPU ran)"
        return f"the CUDA provider of onnxruntime {self.onnxruntime}, on {where}"


def explain(answer: Answer, model: ModelProto, release: str, fix_command: str, pinning: str) -> Placement:
    root = graph_of(answer.placed)
    reader = _Reader(answer, _types_of(answer.placed) | _types_of(model), fix_command, pinning, model)
    transfers = tuple(reader.copy(scope, node) for scope, node in root.walk() if is_copy(node))
    blamed = dict.fromkeys(item.cause for item in transfers)
    on_cpu = [(node, reader.cause(scope, node)) for scope, node in root.walk() if answer.is_on_cpu(node)]
    listed = tuple(cause for node, cause in on_cpu if cause in blamed or not reader.is_shape_arithmetic(node))
    source = "gpu" if answer.gpu else "null-libraries"
    obstacles = [f"{cause.node!r} ({cause.op}) causes a copy between host and GPU" for cause in blamed]
    obstacles += cuda_graphs.obstacles_in_nodes(graph_of(model), availability.release())
    obstacles += cuda_graphs.obstacles_on_the_host(answer.io_on_host, root)
    return Placement(
        source,
        answer.gpu,
        release,
        len(transfers),
        transfers,
        listed,
        len(on_cpu) - len(listed),
        cuda_graph=not obstacles,
        cuda_graph_obstacles=tuple(obstacles),
    )


def _types_of(model: ModelProto) -> dict[str, tuple[int, Shape | None]]:
    """Return the dtype and shape of every value that a node reads or writes, at a batch of 1."""
    single = copied(model)
    for value in single.graph.input:
        dims = value.type.tensor_type.shape.dim
        if len(dims) > 1 and dims[0].dim_value < 1:
            dims[0].dim_value = 1
    values = ((scope, name) for scope, node in graph_of(single).walk() for name in (*node.input, *node.output))
    return {name: (scope.dtype(name), scope.shape(name)) for scope, name in values if scope.dtype(name)}


@dataclass(frozen=True)
class _Reader:
    answer: Answer
    types: dict[str, tuple[int, Shape | None]]
    fix_command: str
    pinning: str
    model: ModelProto

    def copy(self, scope: Scope, node: NodeProto) -> HostCopy:
        tensor = min(node.input[0], node.output[0], key=len).removesuffix(_DEVICE_SUFFIX)
        direction = "to host" if node.op_type == "MemcpyToHost" else "to GPU"
        cause = self.cause(scope, self._culprit(scope, node))
        return HostCopy(self.answer.untagged(tensor), direction, self._bytes(tensor), cause)

    def _culprit(self, scope: Scope, copy: NodeProto) -> NodeProto:
        """Return the node that needs the value on the host, or that produces it there."""
        on_host = copy.output[0] if copy.op_type == "MemcpyToHost" else copy.input[0]
        producer = scope.producer(on_host)
        if producer is not None and producer is not copy:
            return producer
        readers = [node for node in scope.consumers(on_host) if node is not copy]
        return next(filter(self.answer.is_on_cpu, readers), readers[0] if readers else copy)

    def _bytes(self, tensor: str) -> int | None:
        dtype, shape = self.types.get(tensor, (0, None))
        if shape is None or None in shape or dtype == TensorProto.STRING:
            return None
        return math.prod(size or 0 for size in shape) * int(helper.tensor_dtype_to_np_dtype(dtype).itemsize)

    def _dtype(self, tensor: str) -> int:
        return self.types.get(tensor.removesuffix(_DEVICE_SUFFIX), (0, None))[0]

    def is_shape_arithmetic(self, node: NodeProto) -> bool:
        if self.answer.says("Force fallback to CPU", node):
            return True
        shapes = [self.types.get(name, (0, None))[1] for name in node.output]
        is_small = all(shape is not None and math.prod(size or 99 for size in shape) <= 16 for shape in shapes)
        return is_small and self._dtype(node.output[0]) in (TensorProto.INT32, TensorProto.INT64)

    def cause(self, scope: Scope, node: NodeProto) -> Cause:
        place = self.answer.untagged(scope.place)
        return Cause(self.answer.name_of(node), node.op_type, place, *self._reason_and_remedy(scope, node))

    def _reason_and_remedy(self, scope: Scope, node: NodeProto) -> tuple[str, str]:
        answer = self.answer
        dtype = self._dtype(node.input[0]) if node.input else 0
        if not answer.is_on_cpu(node):
            if node.op_type in ("Shape", "Size"):
                return "its sizes are on the host, and the GPU computes with them", self.pinning
            return (
                "it takes sizes or a condition on the host, which the GPU also uses",
                f"make them constant, or {self.pinning}",
            )
        if answer.says("Dropping the ConvTranspose node", node):
            return "the CUDA provider does not take asymmetric pads", self.fix_command
        if answer.says("Force fallback to CPU", node):
            return "it computes on sizes, which stay on the host, and the GPU uses its result", self.pinning
        remedy = rules.remedy_for_missing_kernel(node.op_type, dtype, scope.opset, self.model)
        if answer.says("CUDA kernel not found", node):
            typed = f" on {helper.tensor_dtype_to_np_dtype(dtype)}" if dtype else ""
            return f"the CUDA provider has no kernel for this op{typed} at opset {scope.opset}", remedy
        return "the CUDA provider does not take this op with these attributes or operands", remedy
