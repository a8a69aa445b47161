"""Removing the ops that write files. No output needs them, and running the source must leave the user's files alone."""

from __future__ import annotations

import re

from tf2onnx_ctpad_handlers.freezing import graph_defs
from tf2onnx_ctpad_handlers.freezing.graph_defs import GraphDef, NodeDef

# None of these has a result.
_WRITERS = re.compile(
    r"WriteFile|Save(V2|Slices|Dataset)?|MergeV2Checkpoints|(Experimental)?DatasetToTFRecord|PrintV2"
    r"|Write\w*Summary|ImportEvent|(Create|Flush|Close)Summary\w*Writer|(Eager)?PyFunc"
)


def writes_files(op_type: str) -> bool:
    return bool(_WRITERS.fullmatch(op_type))


def remove_file_writes(graph_def: GraphDef) -> bool:
    """Turn each such op into a NoOp, inside functions too. Return whether there was one."""
    writers = [node for node in graph_defs.all_nodes(graph_def) if _is_writer(node)]
    for node in writers:
        graph_defs.become(node, "NoOp")
    return bool(writers)


def _is_writer(node: NodeDef) -> bool:
    if node.op == "PrintV2":
        return "output_stream" in node.attr and bool(node.attr["output_stream"].s.startswith(b"file://"))
    if node.op.endswith("PyFunc"):  # One without a result is only there for what its code does.
        return not node.attr["Tout"].list.type
    return writes_files(node.op)
