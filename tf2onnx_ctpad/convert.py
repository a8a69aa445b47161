"""tf2onnx's conversion functions, with our handlers on.

Each takes the arguments of its namesake in `tf2onnx.convert`, plus the keyword `strategy`, and returns the same pair:
the ModelProto, and the external tensor storage of a `large_model` (otherwise None). Unlike stock, each raises
`CtpadError` rather than return a model with a node that was not converted, and writes `output_path` atomically.
"""

from __future__ import annotations

import os
from typing import Any

from onnx import ModelProto

from tf2onnx_ctpad.common.files import PathLike, refuse_overwrite
from tf2onnx_ctpad.errors import require
from tf2onnx_ctpad.sources.spec import SourceSpec, locate

__all__ = ["from_function", "from_graph_def", "from_keras", "from_saved_model", "from_tflite"]

_Names = list[str] | None
_Result = tuple[ModelProto, Any]

# fmt: off


def from_keras(
    model: Any, input_signature: Any = None, opset: int | None = None, custom_ops: Any = None,
    custom_op_handlers: Any = None, custom_rewriter: Any = None, inputs_as_nchw: _Names = None,
    outputs_as_nchw: _Names = None, extra_opset: Any = None, shape_override: Any = None, target: Any = None,
    large_model: bool = False, output_path: PathLike | None = None, optimizers: Any = None, *, strategy: str = "crop",
) -> _Result:
    """Convert a Keras 2 or Keras 3 model, keeping its input and output names."""
    arguments = _without(locals(), "model", "input_signature")
    driver = _driver()
    from tf2onnx_ctpad.sources.functions import open_keras

    with driver.calling_tf2onnx("trace the Keras model"):
        frozen = open_keras(model, input_signature, large_model).frozen
    return _run(driver.from_frozen(frozen), **arguments)


def from_function(
    function: Any, input_signature: Any = None, opset: int | None = None, custom_ops: Any = None,
    custom_op_handlers: Any = None, custom_rewriter: Any = None, inputs_as_nchw: _Names = None,
    outputs_as_nchw: _Names = None, extra_opset: Any = None, shape_override: Any = None, target: Any = None,
    large_model: bool = False, output_path: PathLike | None = None, *, strategy: str = "crop",
) -> _Result:
    """Convert a `tf.function`."""
    arguments = _without(locals())
    return _run(_stock().from_function, **arguments)


def from_graph_def(
    graph_def: Any, name: str | None = None, input_names: _Names = None, output_names: _Names = None,
    opset: int | None = None, custom_ops: Any = None, custom_op_handlers: Any = None, custom_rewriter: Any = None,
    inputs_as_nchw: _Names = None, outputs_as_nchw: _Names = None, extra_opset: Any = None, shape_override: Any = None,
    target: Any = None, large_model: bool = False, tensors_to_rename: dict[str, str] | None = None,
    output_path: PathLike | None = None, *, strategy: str = "crop",
) -> _Result:
    """Convert a frozen GraphDef."""
    arguments = _without(locals())
    return _run(_stock().from_graph_def, **arguments)


def from_tflite(
    tflite_path: PathLike, input_names: _Names = None, output_names: _Names = None, opset: int | None = None,
    custom_ops: Any = None, custom_op_handlers: Any = None, custom_rewriter: Any = None, inputs_as_nchw: _Names = None,
    outputs_as_nchw: _Names = None, extra_opset: Any = None, shape_override: Any = None, target: Any = None,
    large_model: bool = False, output_path: PathLike | None = None, *, strategy: str = "crop",
) -> _Result:
    """Convert a `.tflite` file."""
    arguments = _without(locals(), "tflite_path")
    refuse_overwrite(output_path, [tflite_path])
    return _run(_stock().from_tflite, tflite_path=os.fspath(locate(tflite_path, "tflite")[1]), **arguments)


def from_saved_model(
    saved_model_path: PathLike, input_names: _Names = None, output_names: _Names = None, opset: int | None = None,
    custom_ops: Any = None, custom_op_handlers: Any = None, custom_rewriter: Any = None, inputs_as_nchw: _Names = None,
    outputs_as_nchw: _Names = None, extra_opset: Any = None, shape_override: Any = None, target: Any = None,
    large_model: bool = False, output_path: PathLike | None = None, *, tag: str | None = None,
    signature_def: str | None = None, concrete_function: int | None = None, strategy: str = "crop",
) -> _Result:
    """Convert a SavedModel, given as its folder or its `saved_model.pb`. Stock has this only as a command."""
    chosen = ("saved_model_path", "input_names", "output_names", "tag", "signature_def", "concrete_function")
    arguments = _without(locals(), "chosen", *chosen)
    kind, folder = locate(saved_model_path, "saved-model")
    source = SourceSpec(kind, folder, input_names, output_names, tag, signature_def, concrete_function, False, large_model)
    refuse_overwrite(output_path, source.files())
    driver = _driver()
    from tf2onnx_ctpad.sources.loading import open_source

    return _run(driver.from_frozen(open_source(source).frozen), **arguments)


# fmt: on


def _without(arguments: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if name not in names}


def _driver() -> Any:
    require("tensorflow")
    from tf2onnx_ctpad_handlers import driver

    return driver


def _stock() -> Any:
    return _driver().tf2onnx.convert


def _run(stock: Any, output_path: PathLike | None, strategy: str, **arguments: Any) -> _Result:
    converted = _driver().run(stock, arguments, strategy)
    if output_path:
        converted.save(output_path)
    return converted.model, converted.storage
