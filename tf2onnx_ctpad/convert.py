"""tf2onnx's conversion functions, with our handlers on.

Each takes the arguments of its namesake in `tf2onnx.convert`, plus a few keywords, and returns the same pair:
the ModelProto, and the external tensor storage of a `large_model` (otherwise None). Unlike stock, each raises
`CtpadError` rather than return a model with a node that was not converted, and writes `output_path` atomically.

`target` also takes "cuda" (the default), "cuda-nhwc", "tensorrt" and "cpu". It picks the `strategy`, unless that is
given. `float16` needs `float16_data` or `float16_range`. `state_as_io=False` freezes a streaming model's state.
`normalize` records how files are scaled for the model, as in "percentile:1,99.8". `stream` makes an offline
model take that many steps in each call.

Unless `verify` is false, each runs its result beside the source. A model that differs, or does not load or run, gives a
`CtpadError` and is not written. One that cannot be verified gives a `CtpadWarning`.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from onnx import ModelProto

from tf2onnx_ctpad.common.files import PathLike
from tf2onnx_ctpad.common.outputs import guard_outputs
from tf2onnx_ctpad.converting import ConvertOptions, convert_source
from tf2onnx_ctpad.errors import CtpadError, tell
from tf2onnx_ctpad.float16.step import Ranges, float16_inputs
from tf2onnx_ctpad.load.spec import Source, SourceFile, SourceObject, SourceOptions, locate
from tf2onnx_ctpad.pipeline import Request
from tf2onnx_ctpad.validate.inputs import Data, InputOptions, parsed_normalizations
from tf2onnx_ctpad_handlers.options import Tf2onnxOptions

__all__ = ["from_function", "from_graph_def", "from_keras", "from_saved_model", "from_tflite"]

_Names = list[str] | None
_Normalize = str | Mapping[str, str] | None
_Result = tuple[ModelProto, Any]


# fmt: off


def from_keras(
    model: Any, input_signature: Any = None, opset: int | None = None, custom_ops: Any = None,
    custom_op_handlers: Any = None, custom_rewriter: Any = None, inputs_as_nchw: _Names = None,
    outputs_as_nchw: _Names = None, extra_opset: Any = None, shape_override: Any = None, target: Any = None,
    large_model: bool = False, output_path: PathLike | None = None, optimizers: Any = None, *,
    strategy: str | None = None, verify: bool = True, float16: bool = False, float16_data: Data | None = None,
    float16_range: Ranges | None = None, normalize: _Normalize = None, state_as_io: bool = True, any_size: bool = False,
    stream: int | None = None,
) -> _Result:
    """Convert a Keras 2 or Keras 3 model, keeping its input and output names.

    `any_size` frees the batch and spatial axes of a model that was built at one size.
    """
    stock = Tf2onnxOptions(
        opset, custom_ops, custom_op_handlers, custom_rewriter, inputs_as_nchw, outputs_as_nchw, extra_opset,
        shape_override, target, large_model, optimizers,
    )
    choice = SourceOptions(state_as_io=state_as_io, any_size=any_size)
    source = SourceObject("keras object", model, choice, input_signature)
    request = _request(strategy, verify, float16_inputs(float16, float16_data, float16_range), normalize, stream)
    return _convert(source, ConvertOptions(request, stock, output_path))


def from_function(
    function: Any, input_signature: Any = None, opset: int | None = None, custom_ops: Any = None,
    custom_op_handlers: Any = None, custom_rewriter: Any = None, inputs_as_nchw: _Names = None,
    outputs_as_nchw: _Names = None, extra_opset: Any = None, shape_override: Any = None, target: Any = None,
    large_model: bool = False, output_path: PathLike | None = None, *, strategy: str | None = None,
    verify: bool = True, float16: bool = False, float16_data: Data | None = None,
    float16_range: Ranges | None = None, normalize: _Normalize = None, state_as_io: bool = True,
    stream: int | None = None,
) -> _Result:
    """Convert a `tf.function`."""
    stock = Tf2onnxOptions(
        opset, custom_ops, custom_op_handlers, custom_rewriter, inputs_as_nchw, outputs_as_nchw, extra_opset,
        shape_override, target, large_model,
    )
    source = SourceObject("function", function, SourceOptions(state_as_io=state_as_io), input_signature)
    request = _request(strategy, verify, float16_inputs(float16, float16_data, float16_range), normalize, stream)
    return _convert(source, ConvertOptions(request, stock, output_path))


def from_graph_def(
    graph_def: Any, name: str | None = None, input_names: _Names = None, output_names: _Names = None,
    opset: int | None = None, custom_ops: Any = None, custom_op_handlers: Any = None, custom_rewriter: Any = None,
    inputs_as_nchw: _Names = None, outputs_as_nchw: _Names = None, extra_opset: Any = None, shape_override: Any = None,
    target: Any = None, large_model: bool = False, tensors_to_rename: dict[str, str] | None = None,
    output_path: PathLike | None = None, *, strategy: str | None = None,
    verify: bool = True, float16: bool = False, float16_data: Data | None = None,
    float16_range: Ranges | None = None, normalize: _Normalize = None,
    stream: int | None = None, values: Mapping[str, Any] | None = None,
) -> _Result:
    """Convert a frozen GraphDef. `values` fixes inputs, as in {"is_training": False}."""
    stock = Tf2onnxOptions(
        opset, custom_ops, custom_op_handlers, custom_rewriter, inputs_as_nchw, outputs_as_nchw, extra_opset,
        shape_override, target, large_model,
    )
    if not input_names or not output_names:
        raise CtpadError("from_graph_def needs input_names and output_names")
    choice = SourceOptions(input_names, output_names, values=values)
    source = SourceObject("graphdef", graph_def, choice, name=name or "unknown")
    request = _request(strategy, verify, float16_inputs(float16, float16_data, float16_range), normalize, stream)
    return _convert(source, ConvertOptions(request, stock, output_path, renames=tensors_to_rename or {}))


def from_tflite(
    tflite_path: PathLike, input_names: _Names = None, output_names: _Names = None, opset: int | None = None,
    custom_ops: Any = None, custom_op_handlers: Any = None, custom_rewriter: Any = None, inputs_as_nchw: _Names = None,
    outputs_as_nchw: _Names = None, extra_opset: Any = None, shape_override: Any = None, target: Any = None,
    large_model: bool = False, output_path: PathLike | None = None, *, strategy: str | None = None,
    verify: bool = True, float16: bool = False, float16_data: Data | None = None,
    float16_range: Ranges | None = None, normalize: _Normalize = None, state_as_io: bool = True,
    stream: int | None = None,
) -> _Result:
    """Convert a `.tflite` file."""
    stock = Tf2onnxOptions(
        opset, custom_ops, custom_op_handlers, custom_rewriter, inputs_as_nchw, outputs_as_nchw, extra_opset,
        shape_override, target, large_model,
    )
    choice = SourceOptions(input_names, output_names, state_as_io=state_as_io)
    source = SourceFile(*locate(tflite_path, "tflite"), choice)
    request = _request(strategy, verify, float16_inputs(float16, float16_data, float16_range), normalize, stream)
    return _convert(source, ConvertOptions(request, stock, output_path))


def from_saved_model(
    saved_model_path: PathLike, input_names: _Names = None, output_names: _Names = None, opset: int | None = None,
    custom_ops: Any = None, custom_op_handlers: Any = None, custom_rewriter: Any = None, inputs_as_nchw: _Names = None,
    outputs_as_nchw: _Names = None, extra_opset: Any = None, shape_override: Any = None, target: Any = None,
    large_model: bool = False, output_path: PathLike | None = None, *, tag: str | None = None,
    signature_def: str | None = None, concrete_function: int | None = None, strategy: str | None = None,
    verify: bool = True, float16: bool = False, float16_data: Data | None = None,
    float16_range: Ranges | None = None, normalize: _Normalize = None, state_as_io: bool = True,
    stream: int | None = None, values: Mapping[str, Any] | None = None,
) -> _Result:
    """Convert a SavedModel, given as its folder or its `saved_model.pb`. Stock has this only as a command."""
    stock = Tf2onnxOptions(
        opset, custom_ops, custom_op_handlers, custom_rewriter, inputs_as_nchw, outputs_as_nchw, extra_opset,
        shape_override, target, large_model,
    )
    choice = SourceOptions(
        input_names, output_names, tag, signature_def, concrete_function, state_as_io=state_as_io, values=values
    )
    source = SourceFile(*locate(saved_model_path, "saved-model"), choice)
    request = _request(strategy, verify, float16_inputs(float16, float16_data, float16_range), normalize, stream)
    return _convert(source, ConvertOptions(request, stock, output_path))


# fmt: on


def _request(
    strategy: str | None, verify: bool, float16: InputOptions | None, normalize: _Normalize, stream: int | None
) -> Request:
    return Request(
        strategy=strategy, float16=float16, normalize=parsed_normalizations(normalize), stream=stream, verify=verify
    )


def _convert(source: Source, options: ConvertOptions) -> _Result:
    guard_outputs(options.outputs, [*source.files(), *options.request.inputs.files()])
    result = convert_source(source, options)
    if result.verification:
        result.verification.tell_python_caller()
    result.write(options)
    tell(result.notices)
    return result.converted.model, result.converted.storage
