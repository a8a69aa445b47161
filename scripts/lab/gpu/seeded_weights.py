"""Leaving a model's large weights out of a bundle, and drawing them from a seed where the model runs."""

from __future__ import annotations

import numpy as np
from onnx import ModelProto, TensorProto, numpy_helper

from tf2onnx_ctpad.ir.nodes import all_tensors, copied

_LARGE = 4096  # elements
_NOTE = "seeded, with deviation "


def without_large_weights(model: ModelProto) -> ModelProto:
    """Each large tensor keeps its shape and its deviation, so that the values in the model keep their range."""
    result = copied(model)
    for tensor in all_tensors(result):
        if tensor.data_type == TensorProto.FLOAT and np.prod(tensor.dims) > _LARGE:
            tensor.doc_string = f"{_NOTE}{float(numpy_helper.to_array(tensor).std())}"
            tensor.ClearField("raw_data")
            tensor.ClearField("float_data")
    return result


def with_seeded_weights(model: ModelProto) -> ModelProto:
    result = copied(model)
    random = np.random.default_rng(0)
    for tensor in all_tensors(result):
        if tensor.doc_string.startswith(_NOTE):
            deviation = np.float32(tensor.doc_string.removeprefix(_NOTE))
            tensor.raw_data = (random.standard_normal(tuple(tensor.dims), np.float32) * deviation).tobytes()
    return result
