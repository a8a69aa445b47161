"""NVIDIA's TensorRT-RTX parser and builder, which need no GPU. An engine that builds has not been run."""

from __future__ import annotations

import ctypes
import functools
import importlib
import importlib.metadata
from collections.abc import Sequence
from typing import Any

from onnx import ModelProto

from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.ir.nodes import copied


@functools.cache
def _bindings() -> tuple[Any, Any]:
    """The module and its logger. The bindings come without the libraries, which onnxruntime's plugin has."""
    files = importlib.metadata.files("onnxruntime-ep-nv-tensorrt-rtx-cu13") or []
    for stem in ("libcudart.so", "libtensorrt_rtx.so", "libtensorrt_onnxparser_rtx.so"):
        path = max(str(file.locate()) for file in files if file.name.startswith(stem))
        ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
    module = importlib.import_module("tensorrt_rtx_bindings")
    return module, module.Logger(module.Logger.INTERNAL_ERROR)


def built_shape(model: ModelProto, input_shape: Sequence[int]) -> tuple[int, ...]:
    """The first output's shape, in an engine for that first input. `CtpadError` means that TensorRT refuses."""
    pinned = copied(model)
    for axis, size in enumerate(input_shape):
        pinned.graph.input[0].type.tensor_type.shape.dim[axis].dim_value = size
    builder, network, _parser = _parsed(pinned)
    if not builder.build_serialized_network(network, builder.create_builder_config()):
        raise CtpadError("TensorRT builds no engine for it")
    return tuple(network.get_output(0).shape)


def input_names(model: ModelProto) -> list[str]:
    _builder, network, _parser = _parsed(model)
    return [network.get_input(index).name for index in range(network.num_inputs)]


def _parsed(model: ModelProto) -> tuple[Any, Any, Any]:
    """Return the builder, the network, and the parser, which owns the network's weights."""
    module, logger = _bindings()
    builder = module.Builder(logger)
    network = builder.create_network(0)
    parser = module.OnnxParser(network, logger)
    if not parser.parse(model.SerializeToString()):
        raise CtpadError(f"TensorRT cannot parse it: {parser.get_error(0)}")
    return builder, network, parser
