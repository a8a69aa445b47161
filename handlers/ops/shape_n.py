"""ShapeN, which the gradient of a convolution uses to size its result. tf2onnx has no handler for it."""

from __future__ import annotations

from typing import Any

from tf2onnx import utils

from tf2onnx_ctpad.graph.build import Builder
from tf2onnx_ctpad_handlers import Graph, Node
from tf2onnx_ctpad_handlers.editing import replace_node


class ShapeN:
    @classmethod
    def version_1(cls, ctx: Graph, node: Node, **kwargs: Any) -> None:
        build = Builder(ctx.opset, utils.make_name, node.name)
        for measured, output in zip(node.input, node.output, strict=True):
            build.op("Cast", build.op("Shape", measured), to=ctx.get_dtype(output))
            build.finish(output)
        replace_node(ctx, node, build.nodes)
