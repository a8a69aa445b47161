"""`audit`: what is wrong with a model or keeps it off the GPU, and which command fixes it."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace

from onnx import ModelProto, TensorProto, helper

from tf2onnx_ctpad.common.constants import DOMAIN
from tf2onnx_ctpad.common.options import (
    CUDA_GRAPH,
    FOLD_QUANTIZED_WEIGHTS,
    TF32,
    GivenOptions,
    Options,
    RefusedOption,
    as_options,
    is_on,
)
from tf2onnx_ctpad.common.programs import shell_word
from tf2onnx_ctpad.conv_transpose.cuda_rules import TOO_MANY_AXES, why_dropped, why_misplaced, why_unsafe
from tf2onnx_ctpad.conv_transpose.geometry import Windows, flat
from tf2onnx_ctpad.conv_transpose.kernel_op import misleads_tensorrt, uses_kernel
from tf2onnx_ctpad.conv_transpose.layer import Layer, read_layers, validate
from tf2onnx_ctpad.conv_transpose.windows import resolve, tensorflow_disagreement
from tf2onnx_ctpad.data.axes import with_channels
from tf2onnx_ctpad.errors import CtpadError, warn_no_effect
from tf2onnx_ctpad.ir import state
from tf2onnx_ctpad.ir.damage import blaming_damage
from tf2onnx_ctpad.ir.editor import graph_of
from tf2onnx_ctpad.ir.model import OnnxModel
from tf2onnx_ctpad.ir.nodes import STANDARD_DOMAINS, all_nodes, standard_opset
from tf2onnx_ctpad.ir.producers import fix_command
from tf2onnx_ctpad.ir.scope import Scope
from tf2onnx_ctpad.ir.storage import ModelLike, load
from tf2onnx_ctpad.passes.lower import tensorrt
from tf2onnx_ctpad.passes.lower.faults import TF32_FOURIER, find_faults
from tf2onnx_ctpad.passes.serving_record import ServingRecord, recorded, write_record
from tf2onnx_ctpad.placement import probe
from tf2onnx_ctpad.placement.copies import Placement, explain
from tf2onnx_ctpad.placement.loading import LoadProblem, problem_by_rule, problem_on_the_cpu, refused
from tf2onnx_ctpad.placement.rules import SAFE_OPSET, at_a_safe_opset, last_release_without
from tf2onnx_ctpad.receptive_field.field import AxisField, receptive_field
from tf2onnx_ctpad.runtime import availability, sessions
from tf2onnx_ctpad.runtime.cuda_graphs import obstacles_in_nodes
from tf2onnx_ctpad.runtime.option_problems import OptionProblem, cuda_graph_problem, faults_when_served, option_problems
from tf2onnx_ctpad.runtime.runnable import fed_inputs
from tf2onnx_ctpad.targets import CPU, CUDA, TENSORRT, Feature, Target, named_target

FORMAT_VERSION = 1
_ONLY_FOR_CUDA = ("off-gpu", "new-opset", "old-kernel", "four-axes")
_NO_PLACEMENT = "build an engine with trtexec, since the CUDA provider's placement says nothing of TensorRT"


@dataclass(frozen=True)
class LayerAudit:
    name: str
    place: str
    op: str
    pads: list[int] | None  # Effective pads in ONNX's order. Negative ones extend. None if known only at run time.
    on_gpu: bool
    reason: str | None
    transfer_bytes: int | None  # Bytes copied both ways in a run, with a dynamic batch as 1. None if unknown.


@dataclass(frozen=True)
class Finding:
    kind: str
    severity: str  # Either "error" or "warning".
    layer: str | None
    message: str
    remedy: str


@dataclass(frozen=True)
class AuditReport:
    layers: tuple[LayerAudit, ...]
    findings: tuple[Finding, ...]
    placement: Placement | None = None  # The device placement of every node.
    placement_problem: str | None = None  # Why there is no placement, if it was asked for.
    model: str | None = None  # The model's path.
    options: dict[str, str] = field(default_factory=dict)  # The serving options that it was audited under.
    target: str = CUDA.name
    receptive_field: tuple[AxisField, ...] = ()  # for each dynamic spatial axis

    @property
    def ok(self) -> bool:
        """True unless a transposed convolution is off the GPU, or something is wrong."""
        return all(finding.severity != "error" for finding in self.findings)

    def to_json(self) -> str:
        header = {"format": "tf2onnx-ctpad audit", "version": FORMAT_VERSION, "ok": self.ok}
        return json.dumps(header | asdict(self), indent=2)


def audit(
    model: ModelLike | OnnxModel, placement: bool = False, *, target: str | None = None, options: GivenOptions = None
) -> AuditReport:
    """Inspect a ModelProto or a file. Judging its nodes by rule needs no onnxruntime.

    With `placement`, onnxruntime-gpu's CUDA provider is also asked where it puts every node. That needs no GPU.
    `options` are those that the model will be served with: the provider's, or session entries where the name has a dot.
    The target, and each option that is not given, default to what the model records.
    """
    loaded = load(model)
    with blaming_damage(loaded.proto):
        report = _audited(loaded, placement, target, options)
        is_whole = not state.state_of(loaded.proto) and all(item.kind != "does-not-load" for item in report.findings)
        return replace(report, receptive_field=tuple(receptive_field(graph_of(loaded)))) if is_whole else report


def _audited(loaded: OnnxModel, placement: bool, target: str | None, options: GivenOptions) -> AuditReport:
    validate(loaded.proto)
    record = recorded(loaded.proto)
    chosen = record.target if target is None else named_target(target)
    command = fix_command(loaded)
    if chosen is not record.target:
        command += f" --target {chosen.name}"
        loaded = loaded.copy()
        write_record(loaded.proto, record := ServingRecord(chosen, chosen.options))
    root = graph_of(loaded)
    layers, findings = _layers(root, chosen, command)
    served = {**record.options, **as_options(options)} if chosen.has(Feature.CUDA) else {}
    findings += _model_findings(loaded.proto, command)
    findings += _state_findings(loaded.proto, chosen, command)
    findings += _fault_findings(root, chosen, served, command)
    findings += _load_findings(problem_by_rule(loaded.proto))
    report = AuditReport(layers, (), model=str(loaded.path) if loaded.path else None, target=chosen.name)
    if not chosen.has(Feature.CUDA):
        if options:
            warn_no_effect("--option", f"for the target {chosen.name}")
        findings = [item for item in findings if item.kind not in _ONLY_FOR_CUDA]
    if chosen is TENSORRT:
        findings = [item for item in findings if item.kind != "release-dependent"]
        findings += _tensorrt_findings(root, command)
    if not chosen.has(Feature.CUDA):
        report = replace(report, findings=tuple(findings))
        reason = _NO_PLACEMENT if chosen is TENSORRT else f"the target is {chosen.name}"
        return _tried_on_the_cpu(report, loaded, reason) if placement else report
    report = replace(report, findings=(*findings, *_option_findings(root, served)), options=served)
    report = _with_placement(report, loaded, command) if placement else report
    obstacles = report.placement.cuda_graph_obstacles if report.placement else obstacles_in_nodes(root)
    if is_on(served, CUDA_GRAPH) and obstacles:
        report = replace(report, findings=(*report.findings, _option_finding(cuda_graph_problem(obstacles))))
    return report


def _layers(root: Scope, target: Target, command: str) -> tuple[tuple[LayerAudit, ...], list[Finding]]:
    layers = []
    findings: list[Finding] = []
    for layer in read_layers(root):
        windows = None if layer.is_same and layer.kernel is None else resolve(layer, "ort")
        reason = tensorrt.why_refused(layer) if target is TENSORRT else why_unsafe(layer)
        moved = _transfer_bytes(layer, windows) if target.has(Feature.CUDA) and why_dropped(layer) else 0
        pads = None if windows is None else flat(windows)
        layers.append(LayerAudit(layer.name, layer.scope.place, layer.node.op_type, pads, not reason, reason, moved))
        findings += _layer_findings(layer, windows, command)
    return tuple(layers), findings


def _state_findings(model: ModelProto, target: Target, command: str) -> Iterator[Finding]:
    for tensor in state.defaults(model):
        message = "this state has a default. TensorRT takes that for a constant, and a session that is not fed it too"
        yield Finding("frozen-state", "error" if target is TENSORRT else "warning", tensor.name, message, command)


def _load_findings(problem: LoadProblem | None) -> list[Finding]:
    if problem is None:
        return []
    return [Finding("does-not-load", "error" if problem.is_error else "warning", None, problem.message, problem.remedy)]


def _without_placement(report: AuditReport, reason: str, problem: LoadProblem | None) -> AuditReport:
    is_known = any(item.kind in ("does-not-load", "negative-pads") for item in report.findings)
    findings = (*report.findings, *_load_findings(None if is_known else problem))
    return replace(report, findings=findings, placement_problem=reason)


def _tried_on_the_cpu(report: AuditReport, loaded: OnnxModel, reason: str) -> AuditReport:
    return _without_placement(report, reason, problem_on_the_cpu(loaded, report.target == CPU.name))


def _tensorrt_findings(root: Scope, command: str) -> Iterator[Finding]:
    for refusal in tensorrt.refusals(root):
        yield Finding("tensorrt-refuses", "error", refusal.node, refusal.message, refusal.remedy or command)


def _with_placement(report: AuditReport, loaded: OnnxModel, command: str) -> AuditReport:
    (answer,) = probe.ask([loaded], options=report.options)
    if isinstance(answer, RefusedOption):
        raise answer
    if isinstance(answer, probe.Unloadable):
        return _without_placement(report, "the model must load", refused(loaded.proto, str(answer)))
    if isinstance(answer, CtpadError):
        return _tried_on_the_cpu(report, loaded, str(answer))
    placement = explain(answer, loaded.proto, availability.version(), command, _pinning(loaded))
    blamed = dict.fromkeys(item.cause for item in placement.transfers)
    known = {layer.name for layer in report.layers if not layer.on_gpu}
    findings = [
        Finding(
            "copy" if cause in blamed else "on-cpu", "warning", cause.node, f"{cause.op}: {cause.reason}", cause.remedy
        )
        for cause in blamed | dict.fromkeys(placement.on_cpu)
        if cause.node not in known
    ]
    findings += _quantization_findings(loaded, placement, report.options)
    layers = tuple(replace(layer, transfer_bytes=_bytes_caused(layer.name, placement)) for layer in report.layers)
    return replace(report, layers=layers, findings=(*report.findings, *findings), placement=placement)


def _pinning(loaded: OnnxModel) -> str:
    """Return commands that fix the inputs' sizes. They need no source, so they serve any producer's file."""
    root, steps, path = graph_of(loaded), [], shell_word(loaded.path or "MODEL.onnx")
    for item in (with_channels(root, item) for item in fed_inputs(loaded.proto)):
        if item.shape and None in (root.shape(item.name) or ()):
            shape = ",".join(str(size or (256 if axis else 1)) for axis, size in enumerate(item.shape))
            flags = f"--input_name {shell_word(item.name)} --input_shape {shape}"
            steps.append(f"python -m onnxruntime.tools.make_dynamic_shape_fixed {flags} {path} pinned.onnx")
            path = "pinned.onnx"
    commands = " && ".join([*steps, f"tf2onnx-ctpad fix {path} -o fixed.onnx --fold"])
    return f"pin the input to your own size: {commands}" if steps else f"fold the sizes: {commands}"


def _quantization_findings(loaded: OnnxModel, placement: Placement, options: Options) -> Iterator[Finding]:
    """Advise the session entry for quantized weights, but only once the provider has shown that it saves copies."""
    if placement.copies and sessions.is_quantized(loaded) and not is_on(options, FOLD_QUANTIZED_WEIGHTS):
        (answer,) = probe.ask([loaded], options={**options, FOLD_QUANTIZED_WEIGHTS: "1"})
        if isinstance(answer, probe.Answer) and answer.copies < placement.copies:
            message = (
                f"the CUDA provider computes a quantized model in float. The session entry {FOLD_QUANTIZED_WEIGHTS}=1 "
                f"takes this one from {placement.copies} copies to {answer.copies}"
                + ("" if answer.copies else ", and so they no longer prevent a CUDA graph")
            )
            remedy = (
                f'add_session_config_entry("{FOLD_QUANTIZED_WEIGHTS}", "1"), as tf2onnx_ctpad.session and Runner do'
            )
            yield Finding("quantized", "warning", None, message, remedy)


def _fault_findings(root: Scope, target: Target, options: Options, command: str) -> Iterator[Finding]:
    for scope, node, fault in find_faults(root, faults_when_served(target, options)):
        remedy = f"{command} --strategy kernel" if node.domain == DOMAIN else command
        if fault is TF32_FOURIER and target.has(Feature.CUDA):
            remedy += f" (or serve it with the provider option {TF32}=0)"
        elif fault.where is Feature.CHANNELS_LAST and not target.has(Feature.CHANNELS_LAST):
            remedy += " --target cuda-nhwc"
        severity = "error" if fault.is_error else "warning"
        yield Finding(fault.kind, severity, scope.name_of(node), fault.message, fault.remedy or remedy)


def _option_findings(root: Scope, options: Options) -> Iterator[Finding]:
    yield from map(_option_finding, option_problems(root, options))
    if is_on(options, CUDA_GRAPH) and any(None in (root.shape(name) or ()) for name in root.inputs):
        message = f"with {CUDA_GRAPH}=1, a run at another input size replays the first size's graph without an error"
        yield Finding("option", "warning", None, message, "serve it with Runner, which captures a graph for each size")


def _option_finding(problem: OptionProblem) -> Finding:
    return Finding("option", "error", None, problem.message, problem.remedy)


def _bytes_caused(name: str, placement: Placement) -> int | None:
    sizes = [item.bytes for item in placement.transfers if item.cause.node == name]
    return None if None in sizes else sum(filter(None, sizes))


def _layer_findings(layer: Layer, windows: Windows | None, command: str) -> Iterator[Finding]:
    def error(kind: str, message: str, remedy: str = command) -> Finding:
        return Finding(kind, "error", layer.name, message, remedy)

    if disagreement := tensorflow_disagreement(layer):
        yield error("wrong-side", disagreement, command)
    if layer.rank > 3:
        yield error("four-axes", TOO_MANY_AXES, f"serve it on the CPU, after {command} --target cpu")
    if reason := why_misplaced(layer):
        is_repairable = layer.dtype != TensorProto.BFLOAT16
        yield error("off-gpu", reason, command if is_repairable else "convert the model in float16 or float32")
    if layer.is_same and (windows is None or windows != resolve(layer, "ort-1.12")):
        verb = "may give" if windows is None else "gives"
        message = f"auto_pad={layer.auto_pad} {verb} another result in onnxruntime 1.12 and older (onnxruntime#9740)"
        yield error("release-dependent", message, f"{command} (or --match ort-1.12, to keep the old result)")
    if layer.has_negative_pads:
        yield error("negative-pads", f"its pads {flat(layer.pads)} are negative, which onnxruntime no longer loads")
    if layer.has_oversized_output_padding and not layer.is_ours:
        yield error("output-padding", "its output_padding is not below its stride, which onnxruntime refuses to run")


def _model_findings(model: ModelProto, command: str) -> Iterator[Finding]:
    opset = standard_opset(model)
    present = {node.op_type for node in all_nodes(model) if node.domain in STANDARD_DOMAINS}
    gaps = [f"{op} up to {release}" for op in sorted(present) if (release := last_release_without(op, opset))]
    if gaps and opset > SAFE_OPSET:
        message = f"at opset {opset}, some onnxruntime releases have no CUDA kernel and use the CPU: {'; '.join(gaps)}"
        remedy = f"serve it with a newer onnxruntime-gpu, or {at_a_safe_opset(model)}"
        yield Finding("new-opset", "warning", None, message, remedy)
    if misleads_tensorrt(model):
        message = "TensorRT misreads this form of our op, and builds an engine with a wrong output without complaint"
        yield Finding("old-kernel", "warning", None, message, f"{command} --strategy kernel (or --target tensorrt)")
    if any(item.domain == DOMAIN for item in model.opset_import) and not uses_kernel(model):
        message = f"the model imports {DOMAIN} and no node uses it: `--extra ctpad:1` ran without our package installed"
        yield Finding("leftover-import", "error", None, message, command)


def _transfer_bytes(layer: Layer, windows: Windows | None) -> int | None:
    """A node on the CPU has its input copied to the host, and its output copied back."""
    shape = layer.scope.shape(layer.node.input[0])
    weights = layer.scope.shape(layer.node.input[1])
    sizes = [size for size in layer.sizes if size is not None]
    if not (shape and weights and weights[0] and layer.channels and layer.kernel and windows and layer.dtype):
        return None
    if len(sizes) < layer.rank:
        return None
    out = [window.output_size(axis, size) for window, axis, size in zip(windows, layer.axes, sizes, strict=True)]
    item = 2 if layer.dtype == TensorProto.BFLOAT16 else helper.tensor_dtype_to_np_dtype(layer.dtype).itemsize
    return (shape[0] or 1) * (weights[0] * math.prod(sizes) + layer.channels * math.prod(out)) * item
