"""Patches for how tf2onnx reads a model. They keep what it would otherwise lose."""

from __future__ import annotations

import inspect
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import tensorflow as tf
from tensorflow.python.saved_model import loader_impl

from tf2onnx_ctpad.errors import CtpadError, warn
from tf2onnx_ctpad.shapes.traits import TENSORFLOW_OPS, UNKNOWN_OP, Kind
from tf2onnx_ctpad_handlers import state
from tf2onnx_ctpad_handlers.freezing import (
    functions,
    old_loops,
    pinning,
    random_seeds,
    tflite_variables,
    variables,
    weight_placeholders,
)
from tf2onnx_ctpad_handlers.idioms.conv_transpose import SPATIAL_RANKS
from tf2onnx_ctpad_handlers.kernel_quirks import quirks_in
from tf2onnx_ctpad_handlers.lowering.graph_rewrites import lowered
from tf2onnx_ctpad_handlers.patches.patch import stock_argument
from tf2onnx_ctpad_handlers.patches.weights import replace_weight_placeholders
from tf2onnx_ctpad_handlers.patches.workarounds import numpy_product

_MOST_FOLLOWED = 100


def freeze_function(
    original: Any, func: Any, input_names: list[str], output_names: list[str], large_model: bool = False
) -> Any:
    if not functions.can_freeze(func):
        return original(func, input_names, output_names, large_model)
    captured = {inner.name for _, inner in func.graph.captures}
    input_names[:] = [name for name in input_names if name not in captured]  # The caller goes on with this list.
    conversion = state.of_our_call()
    graph_def, values = functions.freeze(func, input_names, output_names, bool(conversion and conversion.state_as_io))
    if conversion:
        conversion.frozen = values
        return graph_def
    functions.refuse_to_freeze_state(values.state, functions.PLUGIN_REMEDY)
    return _for_stock(graph_def, values.weights, [*input_names, *output_names])


def freeze_session(original: Any, sess: Any, input_names: Any = None, output_names: Any = None, **kwargs: Any) -> Any:
    if not state.of_our_call():
        carriers = variables.assigned_in_graph(sess.graph_def, list(output_names or ()))
        functions.refuse_to_freeze_state(carriers, functions.TF1_REMEDY)
    return original(sess, input_names, output_names, **kwargs)


def choose_signature(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Take `serving_default` or the only signature, unless the caller has chosen."""
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    if not given["signature_def"] and given["concrete_function_index"] is None:
        tags = ["serve"] if given["tag"] is None else tf.nest.flatten(given["tag"])
        graphs = loader_impl.parse_saved_model(given["model_path"]).meta_graphs
        tagged = [graph for graph in graphs if len(graphs) == 1 or set(graph.meta_info_def.tags) == set(tags)]
        names = sorted(name for graph in tagged for name in graph.signature_def if not name.startswith("_"))
        if len(names) > 1 and "serving_default" not in names:
            raise CtpadError(
                f"the SavedModel has several signatures, and none is serving_default: {', '.join(names)}. "
                "Choose one with --signature_def"
            )
        given["signature_def"] = ["serving_default"] if "serving_default" in names else names
    return original(**given)


def optimise_graph(original: Any, input_names: list[str], output_names: list[str], graph_def: Any) -> Any:
    return _for_stock(*functions.freeze_graph(graph_def, input_names, output_names), [*input_names, *output_names])


def _for_stock(graph_def: Any, weights: weight_placeholders.Weights, io_tensors: list[str]) -> Any:
    if not state.of_our_call():  # Our own call does this later, once the shapes are pinned.
        own = [*(stock_argument("custom_ops") or ()), *(stock_argument("custom_op_handlers") or ())]
        graph_def = lowered(graph_def, weights, io_tensors, own)
    return weight_placeholders.with_weights(graph_def, weights)


def fold_all_but_random_ops(original: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
    operations = [op for op in graph.get_operations() if not random_seeds.is_random_op(op.type)]
    return original(SimpleNamespace(get_operations=lambda: operations), *args, **kwargs)


def read_tensorflow(
    original: Any, graph: Any, inputs: Any, outputs: Any, shapes: Any = None, *args: Any, **kwargs: Any
) -> Any:
    conversion = state.begin_reading()
    old_loops.refuse_unordered_writes(graph)
    conversion.bfloat16_layers = _bfloat16_layers(graph)
    for name, quirk in quirks_in(graph).items():
        warn(f"{name!r} is converted as XLA computes it. TensorFlow's plain CPU kernel {quirk}")
    rankless = _rankless_inputs(graph) if conversion.is_our_call else {}
    shapes = {name: shape for name, shape in rankless.items() if shape} | (shapes or {})
    try:
        main, others = original(graph, inputs, outputs, shapes, *args, **kwargs)
    except ValueError as error:
        if unknown := sorted(set(rankless) - set(shapes)):
            shape = ",".join(map(str, _likely_shape(graph.get_tensor_by_name(unknown[0]))))
            example = f'--inputs "{unknown[0]}[{shape}]"'
            raise CtpadError(f"input {unknown[0]!r} has an unknown rank. Give its shape, as in {example}") from error
        raise
    replace_weight_placeholders(main, conversion)
    return main, others


def read_tflite(original: Any, tflite_path: str, input_names: Any = None, output_names: Any = None) -> Any:
    conversion = state.begin_reading()
    conversion.tflite_path = tflite_path
    content = Path(tflite_path).read_bytes()
    with tempfile.TemporaryDirectory() as folder:
        if tflite_variables.has_variables(content):
            content, conversion.frozen = tflite_variables.without_variables(content, conversion.state_as_io)
            tflite_path = str(Path(folder, "plain.tflite"))
            Path(tflite_path).write_bytes(content)
            variables = conversion.frozen.state_io
            input_names = input_names and [*input_names, *(item.input for item in variables)]
            output_names = output_names and [*output_names, *(item.output for item in variables)]
            if not conversion.is_our_call:
                functions.refuse_to_freeze_state(conversion.frozen.state, functions.PLUGIN_REMEDY)
        main, others = original(tflite_path, input_names, output_names)
        if not conversion.is_our_call:
            conversion.pinned_shapes = pinning.tflite_inputs(main, stock_argument("shape_override") or {})
        if conversion.pinned_shapes:
            pinning.pin_tflite(main, tflite_path, conversion.pinned_shapes)
    return main, others


def read_tfjs(original: Any, *args: Any, **kwargs: Any) -> Any:
    state.begin_reading()
    with numpy_product():
        return original(*args, **kwargs)


def _bfloat16_layers(graph: Any) -> set[str]:
    """Return the layers that compute in bfloat16. tf2onnx silently reads it as float16, with a smaller range."""
    return {op.name for op in graph.get_operations() if op.type in SPATIAL_RANKS and op.outputs[0].dtype == tf.bfloat16}


def _likely_shape(tensor: Any) -> list[int]:
    """Return the shape that the first convolution behind `tensor` takes, or else that of any batch of pictures."""
    pending = [(tensor, 0)]
    for tensor, added in pending:
        for op in tensor.consumers():
            kind = TENSORFLOW_OPS.get(op.type, UNKNOWN_OP).kind
            if kind in (Kind.CONVOLUTION, Kind.TRANSPOSED_CONVOLUTION) and (filters := op.inputs[1].shape).rank:
                sizes = [-1] * (filters.rank - 1 - added)
                channels = filters[-2 if kind is Kind.CONVOLUTION else -1] or -1
                sizes.insert(1 if op.get_attr("data_format").startswith(b"NC") else len(sizes), channels)
                return sizes
            if kind in (Kind.ELEMENTWISE, Kind.PAD, Kind.UNSQUEEZE) and len(pending) < _MOST_FOLLOWED:
                pending.append((op.outputs[0], added + (kind is Kind.UNSQUEEZE)))
    return [-1] * 4


def _rankless_inputs(graph: Any) -> dict[str, list[None] | None]:
    """Return the inputs of unknown rank, with any shape that a layer implies. tf2onnx takes them for scalars."""
    shapes: dict[str, list[None] | None] = {}
    for op in graph.get_operations():
        if op.type == "Placeholder" and op.outputs[0].shape.rank is None:
            shapes.setdefault(op.outputs[0].name, None)
        if op.type in SPATIAL_RANKS and (data := op.inputs[2]).op.type == "Placeholder" and data.shape.rank is None:
            shapes[data.name] = [None] * (SPATIAL_RANKS[op.type] + 2)
    return shapes
