"""Running tf2onnx for our own calls: with our opset, one at a time, and with every failure surfaced."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import onnx
import tensorflow as tf
import tf2onnx.convert
from onnx import ModelProto

from tf2onnx_ctpad.common.constants import DOMAIN, DOMAIN_VERSION, STRATEGY_NAMES
from tf2onnx_ctpad.common.files import PathLike, write_atomically
from tf2onnx_ctpad.errors import CtpadError, require_choice, summary, warn
from tf2onnx_ctpad.graph.nodes import STANDARD_DOMAINS, all_nodes, label, standard_opset
from tf2onnx_ctpad.passes.pipeline import Outcome
from tf2onnx_ctpad_handlers import large_model
from tf2onnx_ctpad_handlers import state as context
from tf2onnx_ctpad_handlers.compatibility import internal, moved
from tf2onnx_ctpad_handlers.freezing import FrozenGraph
from tf2onnx_ctpad_handlers.patches import table as hooks
from tf2onnx_ctpad_handlers.patches import workarounds

StockCall = Callable[..., tuple[ModelProto, Any]]


@dataclass(frozen=True)
class ConvertedModel:
    model: ModelProto
    storage: Any  # tf2onnx's table of weights with `large_model`, else None
    outcomes: list[Outcome]

    def embedded(self) -> ModelProto:
        """The model with all of its weights inside."""
        return self.model if self.storage is None else large_model.embedded(self.model, self.storage)

    def save(self, path: PathLike) -> None:
        if self.storage is None:
            write_atomically(path, self.model.SerializeToString())
        else:
            large_model.save_zip(self.model, self.storage, path)


@contextmanager
def calling_tf2onnx(doing: str) -> Iterator[None]:
    """tf2onnx and TensorFlow raise anything at all on a model that they cannot take."""
    with workarounds.one_at_a_time, workarounds.numpy_product(), workarounds.private_custom_ops():
        try:
            yield
        except CtpadError:
            raise
        except Exception as error:
            raise CtpadError(f"cannot {doing}: {summary(error)}") from error


def run(stock: StockCall, arguments: dict[str, Any], strategy: str) -> ConvertedModel:
    """Call one of tf2onnx's converting functions with our handlers on. Nothing is written."""
    require_choice("strategy", strategy, STRATEGY_NAMES)
    hooks.install()
    opsets = list(arguments.get("extra_opset") or ())
    if all(opset.domain != DOMAIN for opset in opsets):
        opsets.append(onnx.helper.make_opsetid(DOMAIN, DOMAIN_VERSION))
    handlers = dict(arguments.get("custom_op_handlers") or {})  # stock adds to the caller's own dictionary
    conversion = context.Conversion(strategy, bool(arguments.get("continue_on_error")))
    token = context.current.set(conversion)
    try:
        with calling_tf2onnx("convert the model"), workarounds.constants_left_alone():
            model, storage = stock(**arguments | {"extra_opset": opsets, "custom_op_handlers": handlers})
    finally:
        context.current.reset(token)
    if conversion.outcomes is None:
        raise moved("it built the model without running our pass")
    if problem := _unsupported_ops(model):
        if not conversion.continue_on_error:
            raise CtpadError(f"{problem}. Try a newer --opset, or map each op with --custom-ops")
        warn(f"{problem}. The file will not load")
    _import_custom_domains(model)
    return ConvertedModel(model, storage, conversion.outcomes)


def from_frozen(frozen: FrozenGraph) -> StockCall:
    """Stock's last step as a function of its remaining arguments. It serves our conversions and stock's own."""

    def convert(tensors_to_rename: dict[str, str] | None = None, **arguments: Any) -> tuple[ModelProto, Any]:
        common = internal(tf2onnx.convert, "_convert_common", "frozen_graph", "large_model")
        graph_def = frozen.graph_def
        if graph_def is not None and arguments.get("large_model"):  # stock empties its weights
            graph_def = tf.compat.v1.GraphDef()
            graph_def.CopyFrom(frozen.graph_def)
        with tf.device("/cpu:0"):
            model, storage = common(
                graph_def,
                name=frozen.name,
                input_names=frozen.inputs and list(frozen.inputs),
                output_names=frozen.outputs and list(frozen.outputs),
                tensors_to_rename=frozen.renames | (tensors_to_rename or {}),
                **frozen.arguments | arguments,
            )
        return model, storage

    return convert


def run_stock(frozen: FrozenGraph, arguments: dict[str, Any]) -> ModelProto:
    """What stock's handlers make of the same frozen graph."""
    opsets = [opset for opset in arguments.get("extra_opset") or () if opset.domain != DOMAIN]
    with calling_tf2onnx("convert the model"):
        return from_frozen(frozen)(**arguments | {"extra_opset": opsets, "large_model": False})[0]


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
