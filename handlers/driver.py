"""Running tf2onnx for our own calls: with our opset, one at a time, and with every failure surfaced."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import onnx
import tensorflow as tf
import tf2onnx.convert
from onnx import ModelProto

from tf2onnx_ctpad.common.constants import DOMAIN, PLUGIN_VERSION
from tf2onnx_ctpad.common.files import PathLike
from tf2onnx_ctpad.conv_transpose.outcome import LayerOutcome
from tf2onnx_ctpad.errors import CtpadError, summary, warn, warn_no_effect
from tf2onnx_ctpad.graph import external
from tf2onnx_ctpad.graph.nodes import STANDARD_DOMAINS, all_nodes, all_tensors, label, standard_opset
from tf2onnx_ctpad.graph.storage import OnnxFile, save
from tf2onnx_ctpad.graph.weights import WeightStore
from tf2onnx_ctpad_handlers import large_model, state
from tf2onnx_ctpad_handlers.compatibility import internal, moved
from tf2onnx_ctpad_handlers.freezing.loaders import FrozenGraph
from tf2onnx_ctpad_handlers.logs import warnings_passed_on
from tf2onnx_ctpad_handlers.patches.installing import during_our_call

_MOST_BYTES_FOR_STOCK = 1 << 29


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


def run(frozen: FrozenGraph, arguments: dict[str, Any], strategy: str, runs_passes: bool = True) -> ConvertedModel:
    """Convert with our handlers on. `arguments` are tf2onnx's. Nothing is written."""
    opsets = list(arguments.get("extra_opset") or ())
    if all(opset.domain != DOMAIN for opset in opsets):
        opsets.append(onnx.helper.make_opsetid(DOMAIN, PLUGIN_VERSION))
    weights = WeightStore()
    conversion = state.Conversion(
        strategy=strategy,
        is_strict=not arguments.get("continue_on_error"),
        runs_passes=runs_passes,
        frozen=frozen.values,
        weights=weights,
    )
    with state.our_call(conversion), warnings_passed_on():
        # As in stock's Python API, a rewriter that fails is passed over. A handler that fails is ours to judge.
        model = _call_stock(frozen, frozen.graph_def, arguments | {"extra_opset": opsets, "continue_on_error": True})
    if conversion.outcomes is None:
        raise moved("it built the model without running our passes")
    if problem := _unsupported_ops(model):
        if conversion.is_strict:
            raise CtpadError(f"{problem}. Try a newer --opset, or map each op with --custom-ops")
        warn(f"{problem}. The file will not load")
    _import_custom_domains(model)
    _warn_of_idle_names(frozen, model, arguments)
    size = sum(map(external.byte_count, all_tensors(model)))
    if arguments.get("large_model"):
        return ConvertedModel(model, large_model.from_store(model, weights), conversion.outcomes, size)
    weights.embed(model)
    return ConvertedModel(model, None, conversion.outcomes, size)


def run_stock(frozen: FrozenGraph, arguments: dict[str, Any]) -> ModelProto:
    """What stock's handlers make of the same frozen graph."""
    opsets = [opset for opset in arguments.get("extra_opset") or () if opset.domain != DOMAIN]
    if sum(value.nbytes for value in frozen.values.weights.values()) > _MOST_BYTES_FOR_STOCK:
        raise CtpadError("not tried: stock needs some 35 times the weights in memory")
    return _call_stock(frozen, frozen.whole_graph_def(), arguments | {"extra_opset": opsets})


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


def _unsupported_ops(model: ModelProto) -> str | None:
    """Stock copies an op that it does not know into the model, and reports success."""
    users = defaultdict(list)
    for node in all_nodes(model):
        if node.domain in STANDARD_DOMAINS:
            users[node.op_type].append(label(node))
    opset = standard_opset(model)
    unknown = [f"{op} (node {names[0]!r})" for op, names in sorted(users.items()) if not _is_onnx_op(op, opset)]
    return f"tf2onnx cannot convert these ops at opset {opset}: {', '.join(unknown)}" if unknown else None


def _is_onnx_op(op_type: str, opset: int) -> bool:
    try:
        onnx.defs.get_schema(op_type, opset)
    except onnx.defs.SchemaError:
        return False
    return True


def _import_custom_domains(model: ModelProto) -> None:
    """Stock puts custom ops in their domain without importing it, and no runtime loads that."""
    imported = {*STANDARD_DOMAINS, *(item.domain for item in model.opset_import)}
    for domain in sorted({node.domain for node in all_nodes(model)} - imported):
        model.opset_import.add(domain=domain, version=1)
