"""Random ops whose seed is a variable, as Keras 3 and tf.random.Generator make them.

Freezing the seed would freeze the random values. So each op becomes its stateful equivalent, like ONNX's random ops.
"""

from __future__ import annotations

from collections.abc import Collection

import tensorflow as tf
from tensorflow.python.framework import op_def_registry

from tf2onnx_ctpad.errors import LayerError
from tf2onnx_ctpad_handlers.freezing import graph_defs
from tf2onnx_ctpad_handlers.freezing.graph_defs import GraphDef, NodeDef, become, data_inputs, node_of

# Each stateless op maps to its stateful equivalent, and to the positions of its seed inputs.
_TO_STATEFUL = {
    "StatelessRandomUniform": ("RandomUniform", (1,)),
    "StatelessRandomUniformV2": ("RandomUniform", (1, 2, 3)),
    "StatelessRandomNormal": ("RandomStandardNormal", (1,)),
    "StatelessRandomNormalV2": ("RandomStandardNormal", (1, 2, 3)),
    "StatelessTruncatedNormal": ("TruncatedNormal", (1,)),
    "StatelessTruncatedNormalV2": ("TruncatedNormal", (1, 2, 3)),
    "StatelessRandomUniformInt": ("RandomUniformInt", (1,)),
    "StatelessRandomUniformIntV2": ("RandomUniformInt", (1, 2, 3)),
    "StatelessMultinomial": ("Multinomial", (2,)),
}
_FLOAT32, _INT32 = tf.float32.as_datatype_enum, tf.int32.as_datatype_enum
_STATEFUL = ("Random", "TruncatedNormal", "ParameterizedTruncatedNormal", "Multinomial")


def is_random_op(op_type: str) -> bool:
    return op_type.startswith(_STATEFUL)


def replace_seeded_ops(graph_def: GraphDef, changing: Collection[str], outputs: list[str]) -> None:
    """StatelessRandomUniform(shape, seed) becomes RandomUniform(shape) if the seed is random or from `changing`."""
    nodes = graph_defs.by_name(graph_def)
    varying = set(changing)
    if not any(node.op.startswith("Stateless") for node in graph_def.node):
        return
    numbers = _ValueNumbers(set(changing))
    earlier: dict[tuple[int, ...], tuple[NodeDef, int]] = {}  # Each seed's first op, and its value number.
    for node in graph_defs.in_topological_order(graph_def):
        numbers.add(node)
        if is_random_op(node.op) or any(node_of(name) in varying for name in _value_inputs(node)):
            varying.add(node.name)
        if node.op not in _TO_STATEFUL or not any(
            node_of(node.input[index]) in varying for index in _TO_STATEFUL[node.op][1]
        ):
            continue
        seed = tuple(numbers.of(node.input[index]) for index in _TO_STATEFUL[node.op][1])
        first, number = earlier.setdefault(seed, (node, numbers.of(node.name)))
        if first is not node and number == numbers.of(node.name):  # One seed gives the same numbers twice.
            become(
                node,
                "Identity",
                [first.name],
                T=node.attr["output_dtype" if "Multinomial" in node.op else "dtype"].type,
            )
            continue
        if first is not node:
            raise LayerError(
                node.name,
                f"it shares a changing seed with {first.name!r}, so their numbers are related, and ONNX's random ops "
                "are independent. Give each its own seed, or draw once and use the result twice",
            )
        _make_stateful(node)
    for name in sorted(graph_defs.upstream(nodes, outputs)):
        node = nodes[name]
        is_other_random_op = node.op.startswith(("StatelessRandom", "StatelessShuffle", "StatelessParameterized"))
        if is_other_random_op and node.op not in _TO_STATEFUL and "GetKey" not in node.op and name in varying:
            raise LayerError(name, f"ONNX has no random op like {node.op}. Draw the values outside, and feed them in")


class _ValueNumbers:
    """Value numbering: two tensors get one number if the same stateless ops compute them from the same values."""

    def __init__(self, variables: set[str]) -> None:
        self._variables = variables
        self._numbers: dict[object, int] = {}
        self._keys: dict[str, object] = {}
        self._aliases: dict[str, str] = {}

    def add(self, node: NodeDef) -> None:
        definition = op_def_registry.get(node.op)
        is_own_value = definition is None or definition.is_stateful or node.op in ("Placeholder", "StopGradient")
        if node.op == "Identity" and node.name not in self._variables:
            self._aliases[node.name] = self._aliases.get(node.input[0], node.input[0])
        elif not is_own_value and node.name not in self._variables:
            settings = [(key, node.attr[key].SerializeToString()) for key in sorted(node.attr) if key[0] != "_"]
            self._keys[node.name] = node.op, *settings, *map(self.of, data_inputs(node))

    def of(self, tensor: str) -> int:
        name, _, port = self._aliases.get(tensor.removesuffix(":0"), tensor).partition(":")
        return self._numbers.setdefault((self._keys.get(name, name), int(port or 0)), len(self._numbers))


def _value_inputs(node: NodeDef) -> list[str]:
    return [] if node.op == "Shape" else data_inputs(node)


def _make_stateful(node: NodeDef) -> None:
    stateful_op, seeds = _TO_STATEFUL[node.op]
    inputs = [name for index, name in enumerate(data_inputs(node)) if index not in seeds]
    types = {key: value.type for key, value in node.attr.items() if value.type}
    if stateful_op == "Multinomial":
        become(node, stateful_op, inputs, **{key: types[key] for key in ("T", "output_dtype") if key in types})
        return
    shape_type = types.get("Tshape") or types.get("T") or _INT32
    result_type = {"Tout" if stateful_op == "RandomUniformInt" else "dtype": types.get("dtype", _FLOAT32)}
    become(node, stateful_op, inputs, T=shape_type, **result_type)
