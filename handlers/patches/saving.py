"""Where a conversion through the plugin writes its file."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from onnx import ModelProto

from tf2onnx_ctpad_handlers.converted_model import ConvertedModel
from tf2onnx_ctpad_handlers.patches.patch import stock_argument

# The stock command adds its verification here. Each takes the model and that command's arguments, and may raise.
before_saving: list[Callable[[ConvertedModel, Any], None]] = []


def save_protobuf(original: Any, path: str, message: Any, *args: Any, **kwargs: Any) -> None:
    if isinstance(message, ModelProto) and not any([*args, *kwargs.values()]):
        save_zip(None, path, message, None)
    else:
        original(path, message, *args, **kwargs)


def save_zip(original: Any, target_path: str, model_proto: ModelProto, external_tensor_storage: Any) -> None:
    converted = ConvertedModel(model_proto, external_tensor_storage)
    for step in before_saving:
        step(converted, stock_argument("args"))
    converted.save(target_path)
