"""`--inputs-as-nchw` and `--outputs-as-nchw`, for any number of spatial axes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from tf2onnx_ctpad.errors import warn, warn_no_effect
from tf2onnx_ctpad.ir.nodes import channels_first, channels_last
from tf2onnx_ctpad_handlers import Graph


def inputs_channels_first(original: Any, graph: Graph, names: list[str]) -> None:
    for name, shape in _chosen(graph, "inputs", names, [node.output[0] for node in graph.inputs]):
        graph.set_shape(name, [shape[axis] for axis in channels_first(len(shape))])
        transpose = graph.insert_new_node_on_output("Transpose", name, perm=channels_last(len(shape)))
        graph.set_shape(transpose.output[0], shape)


def outputs_channels_first(original: Any, graph: Graph, names: list[str]) -> None:
    for name, shape in _chosen(graph, "outputs", names, graph.outputs):
        identity = graph.get_node_by_output(name)
        if identity.type != "Identity":  # tf2onnx gives every output one, unless it is an input as well.
            warn_no_effect("--outputs-as-nchw", f"on {name!r}, which is also an input")
            continue
        perm = channels_first(len(shape))
        transpose = graph.insert_new_node_on_input(identity, "Transpose", identity.input[0], perm=perm)
        for tensor in (transpose.output[0], name):
            graph.set_shape(tensor, [shape[axis] for axis in perm])


def _chosen(graph: Graph, side: str, names: list[str], real: list[str]) -> Iterator[tuple[str, list[int]]]:
    if graph._is_subgraph:  # Stock tf2onnx passes the same names to each function's body.
        return
    by_plain_name = {name.removesuffix(":0"): name for name in real}
    found = {given: by_plain_name.get(given.removesuffix(":0")) for given in names}
    for given in (given for given, name in found.items() if name is None):
        warn(f"--{side}-as-nchw names {given!r}, which matches nothing. The {side} are: {', '.join(real)}")
    for name in dict.fromkeys(filter(None, found.values())):
        shape = graph.get_shape(name)
        if shape is None or len(shape) < 3:
            warn_no_effect(f"--{side}-as-nchw", f"on {name!r}, which is not known to have a spatial axis")
        else:
            yield name, list(shape)
