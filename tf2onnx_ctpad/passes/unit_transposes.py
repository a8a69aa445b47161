"""Sparing the Transpose of a grey image or volume on its way to a convolution. The provider runs it as a copy.

Transpose(x), x of shape [N, H, W, 1]  ->  Reshape(x, [N, 1, H, W]), which only renames its memory
"""

from __future__ import annotations

from tf2onnx_ctpad.ir.nodes import attribute, channels_first, is_op, label
from tf2onnx_ctpad.ir.scope import Scope
from tf2onnx_ctpad.passes.job import Job
from tf2onnx_ctpad.passes.lower.channels_last import stays_channels_last


def replace_by_views(root: Scope, job: Job) -> None:
    if stays_channels_last(root, job):  # The provider then cancels the Transpose.
        return
    for node in root.nodes:
        shape = root.shape(node.input[0]) if is_op(node, "Transpose") and node.input[0] in root.inputs else None
        if not shape or len(shape) < 4 or shape[-1] != 1 or attribute(node, "perm") != channels_first(len(shape)):
            continue
        if any(is_op(reader, "Conv") for reader in root.consumers(node.output[0])):
            build = root.builder(label(node))
            if all(shape[1:]):
                build.reshape(node.input[0], [0, 1, *filter(None, shape[1:-1])])
            else:  # A Reshape cannot move an unknown size to another axis.
                build.squeeze(build.unsqueeze(node.input[0], [1]), [len(shape)])
            root.replace(node, build.finish(node.output[0]))
