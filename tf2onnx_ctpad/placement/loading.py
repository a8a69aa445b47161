"""Whether a model loads. One that lacks only the library of its custom ops is not at fault."""

from __future__ import annotations

from dataclasses import dataclass

import onnx
from onnx import ModelProto

from tf2onnx_ctpad.common.constants import DOMAIN
from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.ir import external
from tf2onnx_ctpad.ir.model import OnnxModel
from tf2onnx_ctpad.ir.nodes import STANDARD_DOMAINS, all_nodes, names_defined_in, nodes_in, standard_opset
from tf2onnx_ctpad.ir.producers import from_its_source
from tf2onnx_ctpad.runtime import availability, sessions

# onnxruntime has these in the standard domain, beyond ONNX's own.
_RUNTIMES_OWN = {
    *("Affine", "Crop", "DynamicSlice", "GRUUnit", "GivenTensorFill", "ImageScaler", "MeanVarianceNormalization"),
    *("LayerNormalization", "SimplifiedLayerNormalization", "ParametricSoftplus", "Scale", "ScaledTanh"),
    *("ThresholdedRelu", "MemcpyFromHost", "MemcpyToHost"),
}
_KNOWN_DOMAINS = (*STANDARD_DOMAINS, DOMAIN, "ai.onnx.ml", "com.microsoft")


@dataclass(frozen=True)
class LoadProblem:
    message: str
    remedy: str
    is_error: bool = True


def problem_by_rule(model: ModelProto) -> LoadProblem | None:
    defined = {"", *names_defined_in(model.graph), *(item.values.name for item in model.graph.sparse_initializer)}
    if missing := [name for node in nodes_in(model.graph) for name in node.input if name not in defined]:
        return refused(model, f"the model cannot load, since nothing defines {missing[0]!r}")
    for tensor in model.graph.initializer:
        if tensor.HasField("raw_data") and len(tensor.raw_data) < external.byte_count(tensor):
            return refused(model, f"the model cannot load, since the weights {tensor.name!r} are cut off")
    return _unknown_ops(model)


def _unknown_ops(model: ModelProto) -> LoadProblem | None:
    """Find the ops that claim to be standard and are not, as a converter leaves those that it does not know."""
    opset = standard_opset(model)
    if opset > onnx.defs.onnx_opset_version():
        return None
    local = {function.name for function in model.functions if function.domain in STANDARD_DOMAINS}
    present = {node.op_type for node in all_nodes(model) if node.domain in STANDARD_DOMAINS} - local - _RUNTIMES_OWN
    unknown = sorted(op_type for op_type in present if not op_type.endswith("_TRT") and not _exists(op_type, opset))
    if not unknown:
        return None
    message = f"the model cannot load, since ONNX has no {', '.join(unknown)} at opset {opset}"
    return LoadProblem(
        message, from_its_source(model, "", "export it again, without those ops or at an opset that has them")
    )


def _exists(op_type: str, opset: int) -> bool:
    try:
        onnx.defs.get_schema(op_type, opset)
    except onnx.defs.SchemaError:
        return False
    return True


def problem_on_the_cpu(loaded: OnnxModel, is_for_the_cpu: bool) -> LoadProblem | None:
    try:
        availability.version()
    except CtpadError:
        return None
    try:
        sessions.open_session(loaded, sessions.SessionSettings("cpu", uses_library=False))
    except CtpadError as error:
        may_load_elsewhere = not is_for_the_cpu and any(text in str(error) for text in ("NOT_IMPLEMENTED", "_TRT"))
        return None if may_load_elsewhere else refused(loaded.proto, str(error))
    return None


def refused(model: ModelProto, message: str) -> LoadProblem:
    """Describe a runtime's refusal."""
    local = {(function.domain, function.name) for function in model.functions}
    custom = {(node.domain, node.op_type) for node in all_nodes(model) if node.domain not in _KNOWN_DOMAINS} - local
    if any(domain in message or op_type in message for domain, op_type in custom):
        return LoadProblem(message, "serve it with the library of its custom ops", is_error=False)
    return LoadProblem(message, "fix the errors above, if any, or else export the model again")
