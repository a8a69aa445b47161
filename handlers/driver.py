"""Calling tf2onnx from our own functions: with our opset, one call at a time, and with every failure raised."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import onnx
import tensorflow as tf
import tf2onnx.convert
from onnx import ModelProto
from tf2onnx import constants

from tf2onnx_ctpad.common.constants import DOMAIN, PLUGIN_VERSION, STATE_SUFFIX
from tf2onnx_ctpad.common.switch_names import is_training_switch
from tf2onnx_ctpad.errors import CtpadError, LayerError, UnsupportedOps, summary, warn, warn_no_effect
from tf2onnx_ctpad.ir.nodes import STANDARD_DOMAINS, all_nodes, standard_opset
from tf2onnx_ctpad.ir.state import store_first_values
from tf2onnx_ctpad.ir.weights import WeightStore
from tf2onnx_ctpad_handlers import refusals, state
from tf2onnx_ctpad_handlers.compatibility import internal, moved
from tf2onnx_ctpad_handlers.freezing.functions import TF1_REMEDY, refuse_to_freeze_state
from tf2onnx_ctpad_handlers.freezing.graph_defs import node_of
from tf2onnx_ctpad_handlers.freezing.loaders import FrozenGraph
from tf2onnx_ctpad_handlers.freezing.pinning import pinned
from tf2onnx_ctpad_handlers.logs import warnings_passed_on
from tf2onnx_ctpad_handlers.lowering.graph_rewrites import lowered
from tf2onnx_ctpad_handlers.options import Tf2onnxOptions
from tf2onnx_ctpad_handlers.patches.building import clean_up
from tf2onnx_ctpad_handlers.patches.installing import during_our_call

_MOST_BYTES_FOR_STOCK = 1 << 29
_ADVISED_OPSETS = (13, 15, 18)


@dataclass(frozen=True)
class Draft:
    """tf2onnx's model before our passes. It only refers to its large weights, which are in `weights`."""

    model: ModelProto
    weights: WeightStore
    frozen: FrozenGraph
    options: Tf2onnxOptions
    conversion: state.Conversion


@contextmanager
def calling_tf2onnx(doing: str) -> Iterator[None]:
    """Patch tf2onnx for our call, and turn whatever it or TensorFlow raises into a `CtpadError`."""
    with during_our_call():
        try:
            yield
        except CtpadError:
            raise
        except Exception as error:
            raise CtpadError(f"cannot {doing}: {summary(error)}") from error


def translate(frozen: FrozenGraph, options: Tf2onnxOptions, state_as_io: bool, is_stream: bool = False) -> Draft:
    """Lower the graph's complex numbers, match its idioms, and turn each of its ops into ONNX nodes."""
    if state_as_io and not frozen.values.state_io:
        refuse_to_freeze_state(frozen.values.state, TF1_REMEDY)
    try:
        return _translate(frozen, options, state_as_io, is_stream)
    except LayerError as error:
        sentences = [error.reason]
        if layer := refusals.keras_layer_of(error.layer, frozen):
            sentences.append(f"It is in {layer}")
        if advice := _better_opset(frozen, options, state_as_io):
            sentences.append(advice)
        raise LayerError(error.layer, ". ".join(sentences)) from error


def refuse_unsupported_ops(draft: Draft) -> None:
    """Raise if an op was not converted. This comes after the passes, which drop such an op if nothing needs it."""
    unknown = refusals.unsupported_ops(draft.model)
    if not unknown:
        return
    problem = refusals.describe(unknown, standard_opset(draft.model), draft.frozen)
    if draft.options.continue_on_error:
        warn(f"{problem}. The file will not load")
        return
    advice = _better_opset(draft.frozen, draft.options, draft.conversion.state_as_io)
    raise UnsupportedOps(f"{problem}. {advice or refusals.advice(unknown)}")


def _translate(source: FrozenGraph, options: Tf2onnxOptions, state_as_io: bool, is_stream: bool = False) -> Draft:
    with calling_tf2onnx("pin the shapes"):
        frozen, shapes = pinned(source, options.shape_override or {})
    frozen = _with_state_io(_lowered(frozen, options, is_stream))
    weights = WeightStore()
    conversion = state.Conversion(
        is_strict=not options.continue_on_error,
        state_as_io=state_as_io,
        pinned_shapes=shapes,
        frozen=frozen.values,
        weights=weights,
    )
    opsets = list(options.extra_opset or ())
    if all(opset.domain != DOMAIN for opset in opsets):
        opsets.append(onnx.helper.make_opsetid(DOMAIN, PLUGIN_VERSION))
    # As in stock's Python API, a rewriter that fails is passed over. `is_strict` decides on a handler that fails.
    ours = replace(options, extra_opset=opsets, continue_on_error=True, shape_override=shapes)
    # Stock would say that it removes this input, and leave it there unread.
    phases = [node_of(name) for name in frozen.inputs or () if node_of(name).endswith("keras_learning_phase")]
    ours = replace(
        ours, ignore_default=[*(options.ignore_default or ()), *set(phases) - set(options.use_default or ())]
    )
    with state.our_call(conversion), warnings_passed_on():
        model = _call_stock(frozen, frozen.graph_def, ours)
    if not conversion.has_matched_idioms:
        raise moved("it converted the graph without our handlers")
    clean_up(model)
    _import_custom_domains(model)
    _warn_of_unused_names(source, model, options)
    store_first_values(model, {item.name: item.first_value for item in conversion.frozen.state_io})
    return Draft(model, weights, source, options, conversion)


def _lowered(frozen: FrozenGraph, options: Tf2onnxOptions, is_stream: bool) -> FrozenGraph:
    if frozen.graph_def is None:
        return frozen
    weights = dict(frozen.values.weights)
    with calling_tf2onnx("rewrite the ops that ONNX lacks"):
        graph_def = lowered(frozen.graph_def, weights, frozen.io_tensors, options.ops_of_the_user, is_stream)
    return replace(frozen, graph_def=graph_def, values=replace(frozen.values, weights=weights))


def _with_state_io(frozen: FrozenGraph) -> FrozenGraph:
    """Return the graph with one more input and one more output for each variable that carries state."""
    variables = frozen.values.state_io
    if not variables:
        return frozen
    names = {item.input: item.name for item in variables}
    names |= {item.output: item.name + STATE_SUFFIX for item in variables}
    return replace(
        frozen,
        inputs=[*(frozen.inputs or ()), *(item.input for item in variables)],
        outputs=[*(frozen.outputs or ()), *(item.output for item in variables)],
        renames=frozen.renames | names,
    )


def _better_opset(frozen: FrozenGraph, options: Tf2onnxOptions, state_as_io: bool) -> str | None:
    """Return the advice to use a later opset, if the model has been seen to convert at one."""
    given = options.opset or constants.PREFERRED_OPSET
    for opset in (opset for opset in _ADVISED_OPSETS if opset > given):
        with suppress(CtpadError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if not refusals.unsupported_ops(_translate(frozen, replace(options, opset=opset), state_as_io).model):
                return f"The model converts with --opset {opset}"
    return None


def run_stock(frozen: FrozenGraph, options: Tf2onnxOptions) -> ModelProto:
    """Return what stock's handlers make of the same frozen graph."""
    opsets = [opset for opset in options.extra_opset or () if opset.domain != DOMAIN]
    if sum(value.nbytes for value in frozen.values.weights.values()) > _MOST_BYTES_FOR_STOCK:
        raise CtpadError("not tried: stock needs some 35 times the weights in memory")
    frozen, shapes = pinned(frozen, options.shape_override or {})
    return _call_stock(frozen, frozen.whole_graph_def(), replace(options, extra_opset=opsets, shape_override=shapes))


def _call_stock(frozen: FrozenGraph, graph_def: Any, options: Tf2onnxOptions) -> ModelProto:
    common = internal(tf2onnx.convert, "_convert_common", "frozen_graph", "large_model")
    arguments = frozen.arguments | vars(options) | {"large_model": False}
    arguments["shape_override"] = {name: list(shape) for name, shape in (options.shape_override or {}).items()}
    arguments["custom_op_handlers"] = dict(options.custom_op_handlers or {})  # Stock adds to this dictionary.
    with calling_tf2onnx("convert the model"), tf.device("/cpu:0"):
        model: ModelProto = common(
            graph_def,
            name=frozen.name,
            input_names=frozen.inputs and list(frozen.inputs),
            output_names=frozen.outputs and list(frozen.outputs),
            tensors_to_rename=dict(frozen.renames),
            **arguments,
        )[0]
    return model


def _warn_of_unused_names(frozen: FrozenGraph, model: ModelProto, options: Tf2onnxOptions) -> None:
    for op_type in set(options.custom_ops or ()) - {node.op_type for node in all_nodes(model)}:
        warn_no_effect("--custom-ops", f"on {op_type}, which the model does not hold")
    if frozen.graph_def is not None:
        optional = [node.name for node in frozen.graph_def.node if node.op == "PlaceholderWithDefault"]
        inputs = [name.partition(":")[0] for name in frozen.inputs or ()]
        for flag, names in (("ignore_default", options.ignore_default), ("use_default", options.use_default)):
            for name in set(names or ()) - {*optional, *inputs, *filter(is_training_switch, names or ())}:
                warn_no_effect(f"--{flag}", f"on {name!r}. The optional inputs are: {', '.join(optional) or 'none'}")


def _import_custom_domains(model: ModelProto) -> None:
    """Stock puts custom ops in their domain without importing it, and no runtime loads that."""
    imported = {*STANDARD_DOMAINS, *(item.domain for item in model.opset_import)}
    for domain in sorted({node.domain for node in all_nodes(model)} - imported):
        model.opset_import.add(domain=domain, version=1)
