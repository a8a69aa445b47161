"""Local functions, edited one call at a time: attribute references and input shapes differ between calls."""

from __future__ import annotations

from onnx import FunctionProto, ModelProto, NodeProto

from tf2onnx_ctpad.ir.nodes import all_nodes, is_transposed_convolution, keep_only, nodes_in
from tf2onnx_ctpad.shapes.traits import SINGLE_OP_DOMAINS

Key = tuple[str, str, str]


def key_of(item: NodeProto | FunctionProto) -> Key:
    return item.domain, item.op_type if isinstance(item, NodeProto) else item.name, getattr(item, "overload", "")


def functions_with_layers(model: ModelProto) -> dict[Key, FunctionProto]:
    """Return the user's functions that hold a transposed convolution, or call a function that does."""
    rest = {key_of(function): function for function in model.functions if function.domain not in SINGLE_OP_DOMAINS}
    found: dict[Key, FunctionProto] = {}

    def counts(node: NodeProto) -> bool:
        return is_transposed_convolution(node) or key_of(node) in found

    while True:
        new = [key for key, function in rest.items() if any(map(counts, nodes_in(function)))]
        if not new:
            return found
        found.update((key, rest.pop(key)) for key in new)


def bound(function: FunctionProto, call: NodeProto) -> FunctionProto:
    """Return a copy of `function` as `call` sees it, with attribute references resolved and omitted inputs left out."""
    values = {item.name: item for item in (*function.attribute_proto, *call.attribute)}
    omitted = set(function.input) - {name for name, given in zip(function.input, call.input, strict=False) if given}
    result = FunctionProto()
    result.CopyFrom(function)
    for node in nodes_in(result):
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

    while True:  # Dropping one original can leave the originals that it called uncalled too.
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
