"""Local functions, edited one call at a time: attribute references and input shapes differ between calls."""

from __future__ import annotations

from onnx import FunctionProto, ModelProto, NodeProto

from tf2onnx_ctpad.graph.dialect import Dialect
from tf2onnx_ctpad.graph.nodes import all_nodes, bodies, keep_only

Key = tuple[str, str, str]


def key_of(item: NodeProto | FunctionProto) -> Key:
    return item.domain, item.op_type if isinstance(item, NodeProto) else item.name, getattr(item, "overload", "")


def functions_holding(model: ModelProto, dialect: Dialect) -> dict[Key, FunctionProto]:
    """The user's functions that hold a wanted node, themselves or through the functions that they call."""
    rest = {key_of(function): function for function in model.functions if function.domain not in dialect.op_domains}
    found: dict[Key, FunctionProto] = {}
    while True:
        new = [
            key
            for key, function in rest.items()
            if any(dialect.is_wanted(node) or key_of(node) in found for body in bodies(function) for node in body.node)
        ]
        if not new:
            return found
        found.update((key, rest.pop(key)) for key in new)


def bound(function: FunctionProto, call: NodeProto) -> FunctionProto:
    """A copy of `function` as `call` sees it: attribute references resolved, and omitted inputs left out."""
    values = {item.name: item for item in (*function.attribute_proto, *call.attribute)}
    omitted = set(function.input) - {name for name, given in zip(function.input, call.input, strict=False) if given}
    result = FunctionProto()
    result.CopyFrom(function)
    for node in (node for body in bodies(result) for node in body.node):
        node.input[:] = ["" if name in omitted else name for name in node.input]
        keep_only(node.attribute, lambda item: not item.ref_attr_name or item.ref_attr_name in values)
        for item in node.attribute:
            if item.ref_attr_name:
                name = item.name
                item.CopyFrom(values[item.ref_attr_name])
                item.name = name
    return result


def install(model: ModelProto, variants: dict[str, FunctionProto]) -> None:
    """Add edited copies under their temporary names. A copy inherits the name of an original that is left uncalled."""
    if not variants:
        return
    originals = {name: key_of(function) for name, function in variants.items()}
    for name, function in variants.items():
        function.name = name
    model.functions.extend(variants.values())

    while True:  # dropping one original can leave the originals that it called uncalled too
        called = {key_of(node) for node in all_nodes(model)}
        uncalled = {key_of(function) for function in model.functions} & set(originals.values()) - called
        if not uncalled:
            break
        keep_only(model.functions, lambda function, uncalled=uncalled: key_of(function) not in uncalled)

    taken = {key_of(function) for function in model.functions}
    renames = {}
    for name, key in originals.items():
        if key not in taken:
            taken.add(key)
            renames[name] = key[1]
    for function in model.functions:
        function.name = renames.get(function.name, function.name)
    for node in all_nodes(model):
        node.op_type = renames.get(node.op_type, node.op_type)
