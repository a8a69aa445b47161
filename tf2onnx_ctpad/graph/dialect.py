"""What the index must be told about the ops that its user works on."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from onnx import NodeProto, TensorProto


@dataclass(frozen=True)
class Dialect:
    # Calls of a local function are entered only if it holds such a node. Each must keep its first input's rank.
    is_wanted: Callable[[NodeProto], bool]
    # Whether ONNX's shape inference may disagree with a runtime on this node. It also gets the graph's initializers.
    is_misinferred: Callable[[NodeProto, Mapping[str, TensorProto]], bool]
    # The version of each domain whose functions stand for single ops, and so are never entered.
    op_domains: Mapping[str, int]
