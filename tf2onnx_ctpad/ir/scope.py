"""An index of one graph or function body, with edits that are queued and then applied in one linear pass."""

from __future__ import annotations

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from onnx import FunctionProto, GraphProto, NodeProto, TensorProto, TypeProto

from tf2onnx_ctpad.errors import CtpadError, summary
from tf2onnx_ctpad.ir import functions, inference
from tf2onnx_ctpad.ir.build import Builder, UniqueNames
from tf2onnx_ctpad.ir.model import OnnxModel
from tf2onnx_ctpad.ir.nodes import (
    Array,
    Body,
    Shape,
    attribute,
    bodies,
    check_depth,
    in_running_order,
    is_op,
    keep_only,
    label,
    names_in,
    output_names,
    reads,
    standard_opset,
    subgraphs,
)
from tf2onnx_ctpad.ir.sizes import ScopeSizes
from tf2onnx_ctpad.shapes.traits import SINGLE_OP_DOMAINS

MAIN_GRAPH = "main graph"
_MAX_CALLS = 20_000  # Nested calls multiply, so a small file could otherwise keep us busy for ever.


@dataclass
class ModelIndex:
    """What all scopes of one model share."""

    model: OnnxModel
    functions: dict[functions.Key, FunctionProto]
    logged: set[str]  # A rule meets the same near miss in every sweep, and tells of it once.
    calls: Iterator[int] = field(default_factory=itertools.count)
    variants: dict[bytes, tuple[str, FunctionProto]] = field(default_factory=dict)


class Scope:
    """Lookups describe the body as it was when the scope was opened, and see through to enclosing graphs."""

    def __init__(
        self,
        index: ModelIndex,
        body: Body,
        infer: Callable[[], GraphProto],
        parent: Scope | None = None,
        path: tuple[str, ...] = (),
    ) -> None:
        check_depth(len(path))
        self.index = index
        self.body = body
        self.parent = parent
        self.place = " > ".join(path) or MAIN_GRAPH
        self.is_main_graph = not path
        owner = body if isinstance(body, FunctionProto) else index.model.proto
        self.opset: int = parent.opset if parent else standard_opset(owner)
        self.names: UniqueNames = parent.names if parent else UniqueNames(names_in(body))
        self.nodes = list(body.node)
        self.outputs = set(output_names(body))
        self.inputs = {value.name for value in body.input} if isinstance(body, GraphProto) else set(body.input)
        self._twin = functools.cache(infer)  # Inference waits for the first question about a type.
        self._stored = {tensor.name: tensor for tensor in body.initializer} if isinstance(body, GraphProto) else {}
        self._producers = {name: node for node in self.nodes for name in node.output if name}
        self._node_names = {node.name for node in self.nodes}
        self._edits: dict[int, Sequence[NodeProto]] = {}
        self._declared: dict[str, TypeProto] = {}
        self._reshaped: set[str] = set()
        self._children: dict[int, list[Scope]] = defaultdict(list)
        self._consumers: dict[str, list[NodeProto]] = defaultdict(list)
        for position, node in enumerate(self.nodes):
            for number, (name, graph) in enumerate(subgraphs(node)):
                twin = functools.partial(self._subgraph_twin, position, number)
                self._children[id(node)].append(Scope(index, graph, twin, self, (*path, f"{label(node)}.{name}")))
            if function := index.functions.get(functions.key_of(node)):
                self._children[id(node)].append(self._open_call(node, function, path))
            for name in reads(node):
                self._consumers[name].append(node)

    def _subgraph_twin(self, position: int, number: int) -> GraphProto:
        return list(subgraphs(self._twin().node[position]))[number][1]

    def _open_call(self, call: NodeProto, function: FunctionProto, path: tuple[str, ...]) -> Scope:
        if next(self.index.calls) > _MAX_CALLS:
            raise CtpadError(f"the model's local functions expand to more than the limit of {_MAX_CALLS} calls")
        body = functions.bound(function, call)

        def infer() -> GraphProto:
            return inference.infer(self.index.model.proto, body, [self._type(name) for name in call.input])

        return Scope(self.index, body, infer, None, (*path, f"{label(call)} (function {function.name})"))

    @functools.cached_property
    def _types(self) -> dict[str, TypeProto]:
        return inference.types_in(self._twin())

    @functools.cached_property
    def sizes(self) -> ScopeSizes:
        return ScopeSizes(self)

    @property
    def has_edits(self) -> bool:
        """Whether an edit is queued here or in any scope inside."""
        return any(scope._edits for scope in self.scopes())

    def name_of(self, node: NodeProto) -> str:
        """Return the node's name. An unnamed node is called after its output, and keeps that name through edits."""
        name = label(node)
        while not node.name and name in self._node_names:  # Runtimes refuse two nodes of one name.
            name += "_"
        return name

    def walk(self) -> Iterator[tuple[Scope, NodeProto]]:
        """Yield every node in running order, through subgraphs and function calls."""
        for node in self.nodes:
            yield self, node
            for child in self._children.get(id(node), ()):
                yield from child.walk()

    def scopes(self) -> Iterator[Scope]:
        yield self
        for child in itertools.chain.from_iterable(self._children.values()):
            yield from child.scopes()

    def inner_scopes(self, node: NodeProto) -> Sequence[Scope]:
        return self._children.get(id(node), ())

    def defines(self, name: str) -> bool:
        return name in self._producers or name in self._stored or name in self.inputs

    def _home(self, name: str) -> Scope:
        return self if self.defines(name) or self.parent is None else self.parent._home(name)

    def _type(self, name: str) -> TypeProto | None:
        return self._home(name)._types.get(name)

    def _weights(self, name: str) -> TensorProto | None:
        """An initializer's type needs no inference, unless it is only an input's default."""
        home = self._home(name)
        return None if name in home.inputs else home._stored.get(name)

    def shape(self, name: str) -> Shape | None:
        weights = self._weights(name)
        return inference.shape_of(self._type(name)) if weights is None else tuple(weights.dims)

    def dtype(self, name: str) -> int:
        if (weights := self._weights(name)) is not None:
            return weights.data_type
        value_type = self._type(name)
        return value_type.tensor_type.elem_type if value_type else TensorProto.UNDEFINED

    def producer(self, name: str) -> NodeProto | None:
        return self._home(name)._producers.get(name)

    def consumers(self, name: str) -> Sequence[NodeProto]:
        return self._consumers.get(name, ())

    def is_read(self, name: str) -> bool:
        return bool(self.consumers(name)) or name in self.outputs

    def sole_consumer(self, name: str) -> NodeProto | None:
        """Return the one node of this body that reads `name`, once, if nothing else can see that value."""
        consumers = self.consumers(name)
        private = self._home(name) is self and name not in self.outputs
        return consumers[0] if private and len(consumers) == 1 else None

    def is_stored(self, name: str) -> bool:
        """Return whether `name` is an initializer or a Constant, without reading its value."""
        return name in self._home(name)._stored or is_op(self.producer(name), "Constant")

    def is_overridable(self, name: str) -> bool:
        """From IR 4 on, an initializer that is also an input is only a default."""
        return name in self._home(name).inputs and self.index.model.proto.ir_version >= 4

    def constant(self, name: str) -> Array | None:
        """Return the value of `name`, if it is fixed and we can read it."""
        home = self._home(name)
        tensor = home._stored.get(name)
        if self.is_overridable(name):
            return None
        if (node := home._producers.get(name)) is not None and is_op(node, "Constant"):
            if (integers := attribute(node, "value_ints")) is not None:
                return np.array(integers, np.int64)
            tensor = attribute(node, "value")
        if tensor is None:
            return None
        try:
            return self.index.model.read(tensor)
        except (ValueError, TypeError, KeyError) as error:
            raise CtpadError(f"tensor {name!r} is malformed: {summary(error)}") from error

    def builder(self, prefix: str) -> Builder:
        return Builder(self.opset, self.names.fresh, prefix, self.index.model.weights)

    def store(self, build: Builder, name: str, value: Array) -> str:
        """Give one consumer `value` in place of the constant `name`, which stays intact if anything else reads it."""
        if name not in self._stored or self.sole_consumer(name) is None:
            return build.constant(value, "weights")
        if inference.shape_of(self._type(name)) != value.shape:  # Asking makes inference see the old tensor.
            if name in self.inputs:
                return build.constant(value, "weights")  # IR 3 lists it as an input, and inputs keep their shapes.
            self.forget_shape(name)
        self._stored[name].CopyFrom(build.tensor(value, name))
        return name

    def forget_shape(self, name: str) -> None:
        """Drop the shape that the file stores for `name`, which an edit is about to change."""
        self._reshaped.add(name)

    def declare(self, name: str, value_type: TypeProto) -> None:
        if isinstance(self.body, GraphProto) and name not in self.outputs:
            self._declared[name] = value_type

    def replace(self, node: NodeProto, nodes: Sequence[NodeProto]) -> None:
        self._edits[id(node)] = nodes

    def prepend(self, nodes: Sequence[NodeProto]) -> None:
        """Add nodes that take no other's place. Committing puts all into running order."""
        first = self.nodes[0]
        self.replace(first, [*nodes, *self._edits.get(id(first), [first])])

    def bypass(self, node: NodeProto, value: str) -> None:
        """Replace `node` by an Identity of `value`, which its result equals. Constant folding then drops that."""
        build = self.builder(label(node))
        build.op("Identity", value)
        self.replace(node, build.finish(node.output[0]))

    def is_replaced(self, node: NodeProto) -> bool:
        return id(node) in self._edits

    def commit(self) -> bool:
        """Apply the queued edits, innermost first, and drop what they left unused. Return whether anything changed."""
        changed = bool(self._edits)
        for node in self.nodes:
            for child in self._children.get(id(node), ()):
                if child.commit():
                    changed = True
                    if isinstance(child.body, FunctionProto):
                        node.op_type = self._variant_name(child.body)
        if changed:
            self._rebuild(in_running_order([new for node in self.nodes for new in self._edits.get(id(node), (node,))]))
        return changed

    def _variant_name(self, function: FunctionProto) -> str:
        used = {node.domain for body in bodies(function) for node in body.node}
        imported = {item.domain for item in function.opset_import}
        for domain, version in SINGLE_OP_DOMAINS.items():
            if domain in used and domain not in imported:
                function.opset_import.add(domain=domain, version=version)
        variants = self.index.variants
        taken = [*(item.name for item in self.index.model.proto.functions), *(name for name, _ in variants.values())]
        name = UniqueNames(set(taken)).fresh(f"{function.name}_ctpad")
        return variants.setdefault(function.SerializeToString(deterministic=True), (name, function))[0]

    def _is_storable(self, node: NodeProto) -> bool:
        return is_op(node, "Constant") and node.attribute[0].HasField("t") and node.output[0] not in self.outputs

    def _rebuild(self, nodes: list[NodeProto]) -> None:
        uses = Counter(name for node in nodes for name in reads(node)) + Counter(self.outputs)
        old = {id(node) for node in self.nodes}
        kept = []
        for node in reversed(nodes):
            # A node that was unused before is not ours to remove.
            ours = id(node) not in old or any(name in self._consumers for name in node.output)
            if ours and not any(uses[name] for name in node.output if name):
                uses.subtract(reads(node))
            else:
                kept.append(node)
        kept.reverse()
        body = self.body
        if isinstance(body, GraphProto):
            freed = {name for name in self._consumers if not uses[name]} - self.inputs
            gone = (set(self._producers) - {name for node in kept for name in node.output}) | (
                freed & set(self._stored)
            )
            keep_only(body.initializer, lambda tensor: tensor.name not in freed)
            keep_only(body.value_info, lambda value: value.name not in gone and value.name not in self._reshaped)
            described = {value.name for value in body.value_info}
            for name, value_type in self._declared.items():
                if name not in described:
                    body.value_info.add(name=name, type=value_type)
            if self.index.model.proto.ir_version >= 4:  # Before that, an initializer would also have to be an input.
                new = {id(node): node for node in kept if id(node) not in old and self._is_storable(node)}
                for node in new.values():
                    body.initializer.append(node.attribute[0].t)
                    body.initializer[-1].name = node.output[0]
                kept = [node for node in kept if id(node) not in new]
        count = len(body.node)
        body.node.extend(kept)
        del body.node[:count]
