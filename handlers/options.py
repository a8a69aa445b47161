"""The options that we pass on to tf2onnx. Importing this module needs no TensorFlow."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from onnx import OperatorSetIdProto


@dataclass(frozen=True)
class Tf2onnxOptions:
    """Each field has the name and the meaning that it has in tf2onnx. The first ten are in its functions' order."""

    opset: int | None = None
    custom_ops: Mapping[str, str] | None = None
    custom_op_handlers: Mapping[str, Any] | None = None
    custom_rewriter: Sequence[Any] | None = None
    inputs_as_nchw: Sequence[str] | None = None
    outputs_as_nchw: Sequence[str] | None = None
    extra_opset: Sequence[OperatorSetIdProto] | None = None
    shape_override: Mapping[str, Sequence[int | None]] | None = None
    target: Sequence[str] | None = None
    large_model: bool = False
    optimizers: Mapping[str, Any] | None = None
    ignore_default: Sequence[str] | None = None
    use_default: Sequence[str] | None = None
    dequantize: bool = False
    continue_on_error: bool = False

    @property
    def as_nchw(self) -> list[str]:
        """The inputs and outputs that have their channels first in the ONNX model."""
        return [*(self.inputs_as_nchw or ()), *(self.outputs_as_nchw or ())]

    @property
    def ops_of_the_user(self) -> list[str]:
        """The ops that the user keeps as they are, or converts with a handler of their own."""
        return [*(self.custom_ops or ()), *(self.custom_op_handlers or ())]
