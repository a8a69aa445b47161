"""Running tf2onnx for our own calls: with our opset, one at a time, and with every failure surfaced."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import onnx
import tensorflow as tf
import tf2onnx.convert
from onnx import ModelProto, numpy_helper
from tf2onnx import constants

from tf2onnx_ctpad.common.constants import DOMAIN, PLUGIN_VERSION, STATE_SUFFIX
from tf2onnx_ctpad.common.files import PathLike
from tf2onnx_ctpad.conv_transpose.outcome import LayerOutcome
from tf2onnx_ctpad.errors import CtpadError, LayerError, UnsupportedOps, summary, warn, warn_no_effect
from tf2onnx_ctpad.graph import external
from tf2onnx_ctpad.graph.nodes import STANDARD_DOMAINS, Shape, all_nodes, all_tensors, standard_opset
from tf2onnx_ctpad.graph.storage import OnnxFile, save
from tf2onnx_ctpad.graph.weights import WeightStore
from tf2onnx_ctpad_handlers import large_model, refusals, state
from tf2onnx_ctpad_handlers.compatibility import internal, moved
from tf2onnx_ctpad_handlers.freezing.functions import warn_of_frozen_state
from tf2onnx_ctpad_handlers.freezing.loaders import FrozenGraph
from tf2onnx_ctpad_handlers.freezing.pinning import pinned
from tf2onnx_ctpad_handlers.logs import warnings_passed_on
from tf2onnx_ctpad_handlers.lowering.complex_numbers import without_complex_numbers
from tf2onnx_ctpad_handlers.patches.installing import during_our_call

_MOST_BYTES_FOR_STOCK = 1 << 29
_ADVISED_OPSETS = (13, 15, 18)


@dataclass(frozen=True)
class ConvertedModel:
    model: ModelProto
    storage: Any  # tf2onnx's table of weights with `large_model`, else None
    outcomes: list[LayerOutcome]
    weight_bytes: int

    def embedded(self) -> ModelProto:
        """The model with all of its weights inside."""
        return self.model if self.storage is None else large_model.embedded(self.model, self.storage)

    def save(self, path: PathLike) -> None:
        if self.storage is None:
            save(OnnxFile(self.model), path)
        else:
            large_model.save_zip(self.model, self.storage, path)


@dataclass(frozen=True)
class Draft:
    """A converted model whose large weights are still beside it."""

    model: ModelProto
    weights: WeightStore
    outcomes: list[LayerOutcome]

    def finished(self, large: bool) -> ConvertedModel:
        size = sum(map(external.byte_count, all_tensors(self.model)))
        if large:
            return ConvertedModel(self.model, large_model.from_store(self.model, self.weights), self.outcomes, size)
        self.weights.embed(self.model)
        return ConvertedModel(self.model, None, self.outcomes, size)


@contextmanager
def calling_tf2onnx(doing: str) -> Iterator[None]:
    """tf2onnx and TensorFlow raise anything at all on a model that they cannot take."""
    with during_our_call():
        try:
            yield
        except CtpadError:
            raise
        except Exception as error:
            raise CtpadError(f"cannot {doing}: {summary(error)}") from error


def run(frozen: FrozenGraph, arguments: dict[str, Any], conversion: state.Conversion) -> Draft:
    """Convert with our handlers on. `arguments` are tf2onnx's. Nothing is written."""
    conversion = replace(conversion, is_strict=not arguments.get("continue_on_error"), weights=WeightStore())
    assert conversion.weights is not None
    try:
        model = _convert(frozen, arguments, conversion)
    except LayerError as error:
        sentences = [error.reason]
        if layer := refusals.keras_layer_of(error.layer, frozen):
            sentences.append(f"It is in {layer}")
        if advice := _better_opset(frozen, arguments, conversion):
            sentences.append(advice)
        raise LayerError(error.layer, ". ".join(sentences)) from error
    if unknown := refusals.unsupported_ops(model):
        problem = refusals.describe(unknown, standard_opset(model), frozen)
        if conversion.is_strict:
            raise UnsupportedOps(
                f"{problem}. {_better_opset(frozen, arguments, conversion) or refusals.way_out(unknown)}"
            )
        warn(f"{problem}. The file will not load")
    _import_custom_domains(model)
    _warn_of_idle_names(frozen, model, arguments)
    _settle_state(model, conversion)

    return Draft(model, conversion.weights, conversion.outcomes or [])


def _convert(frozen: FrozenGraph, arguments: dict[str, Any], conversion: state.Conversion) -> ModelProto:
    opsets = list(arguments.get("extra_opset") or ())
    if all(opset.domain != DOMAIN for opset in opsets):
        opsets.append(onnx.helper.make_opsetid(DOMAIN, PLUGIN_VERSION))
    with calling_tf2onnx("pin the shapes"):
        frozen, conversion.pinned_shapes = pinned(frozen, arguments.get("shape_override") or {})
    frozen = _without_complex_numbers(frozen, arguments)
    conversion.frozen = frozen.values
    ends = frozen.values.state_ends
    if ends:
        names = {item.input: item.name for item in ends} | {item.output: item.name + STATE_SUFFIX for item in ends}
        frozen = replace(
            frozen,
            inputs=[*(frozen.inputs or ()), *(item.input for item in ends)],
            outputs=[*(frozen.outputs or ()), *(item.output for item in ends)],
            renames=frozen.renames | names,
        )
    # As in stock's Python API, a rewriter that fails is passed over. A handler that fails is ours to judge.
    ours = {"extra_opset": opsets, "continue_on_error": True, "shape_override": _as_lists(conversion.pinned_shapes)}
    with state.our_call(conversion), warnings_passed_on():
        model = _call_stock(frozen, frozen.graph_def, arguments | ours)
    if conversion.outcomes is None:
        raise moved("it built the model without running our passes")
    return model


def _without_complex_numbers(frozen: FrozenGraph, arguments: dict[str, Any]) -> FrozenGraph:
    if frozen.graph_def is None:
        return frozen
    own = [*(arguments.get("custom_ops") or ()), *(arguments.get("custom_op_handlers") or ())]
    weights = dict(frozen.values.weights)
    with calling_tf2onnx("convert its complex numbers"):
        graph_def = without_complex_numbers(frozen.graph_def, weights, frozen.ends, own)
    return replace(frozen, graph_def=graph_def, values=replace(frozen.values, weights=weights))


def _as_lists(shapes: Mapping[str, Shape]) -> dict[str, list[int | None]]:
    return {name: list(shape) for name, shape in shapes.items()}


def _better_opset(frozen: FrozenGraph, arguments: dict[str, Any], conversion: state.Conversion) -> str | None:
    """Advice that has been tried."""
    given = arguments.get("opset") or constants.PREFERRED_OPSET
    for opset in (opset for opset in _ADVISED_OPSETS if opset > given):
        attempt = replace(conversion, weights=WeightStore(), runs_passes=False)
        with suppress(CtpadError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if not refusals.unsupported_ops(_convert(frozen, arguments | {"opset": opset}, attempt)):
                return f"The model converts with --opset {opset}"
    return None


def _settle_state(model: ModelProto, conversion: state.Conversion) -> None:
    """The first values come only now, since a pass would take them for constants at the oldest opsets."""
    ends = conversion.frozen.state_ends
    if not ends:
        warn_of_frozen_state(conversion.frozen.state)
        if conversion.state_as_io and not conversion.frozen.state:
            warn_no_effect("--state-as-io", "on a model whose outputs depend on no variable that it assigns")
    elif model.ir_version < 4:
        raise CtpadError("--state-as-io needs opset 9 or later, since an input cannot have a default before that")
    model.graph.initializer.extend(numpy_helper.from_array(item.first_value, item.name) for item in ends)


def run_stock(frozen: FrozenGraph, arguments: dict[str, Any]) -> ModelProto:
    """What stock's handlers make of the same frozen graph."""
    opsets = [opset for opset in arguments.get("extra_opset") or () if opset.domain != DOMAIN]
    if sum(value.nbytes for value in frozen.values.weights.values()) > _MOST_BYTES_FOR_STOCK:
        raise CtpadError("not tried: stock needs some 35 times the weights in memory")
    frozen, shapes = pinned(frozen, arguments.get("shape_override") or {})
    stocks = {"extra_opset": opsets, "shape_override": _as_lists(shapes)}
    return _call_stock(frozen, frozen.whole_graph_def(), arguments | stocks)


def _call_stock(frozen: FrozenGraph, graph_def: Any, arguments: dict[str, Any]) -> ModelProto:
    common = internal(tf2onnx.convert, "_convert_common", "frozen_graph", "large_model")
    arguments = frozen.arguments | arguments | {"large_model": False}
    arguments["custom_op_handlers"] = dict(arguments.get("custom_op_handlers") or {})  # stock adds to this dictionary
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


def _warn_of_idle_names(frozen: FrozenGraph, model: ModelProto, arguments: dict[str, Any]) -> None:
    for op_type in set(arguments.get("custom_ops") or ()) - {node.op_type for node in all_nodes(model)}:
        warn_no_effect("--custom-ops", f"on {op_type}, which the model does not hold")
    if frozen.graph_def is not None:
        optional = [node.name for node in frozen.graph_def.node if node.op == "PlaceholderWithDefault"]
        inputs = [name.partition(":")[0] for name in frozen.inputs or ()]
        for flag in ("ignore_default", "use_default"):
            for name in set(arguments.get(flag) or ()) - {*optional, *inputs}:
                warn_no_effect(f"--{flag}", f"on {name!r}. The optional inputs are: {', '.join(optional) or 'none'}")


def _import_custom_domains(model: ModelProto) -> None:
    """Stock puts custom ops in their domain without importing it, and no runtime loads that."""
    imported = {*STANDARD_DOMAINS, *(item.domain for item in model.opset_import)}
    for domain in sorted({node.domain for node in all_nodes(model)} - imported):
        model.opset_import.add(domain=domain, version=1)
