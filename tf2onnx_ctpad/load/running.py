"""Running TensorFlow graphs and functions on the CPU, through XLA where the plain kernels refuse."""

from __future__ import annotations

import copy
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from tf2onnx_ctpad.errors import summary
from tf2onnx_ctpad.ir.nodes import Array
from tf2onnx_ctpad.load import cudnn
from tf2onnx_ctpad.runtime.endings import Step, affine, ending_of
from tf2onnx_ctpad.runtime.runnable import Feed, InputSpec, Inspector, OutputTraits, Runnable, Trace, TracedValue
from tf2onnx_ctpad.shapes.traits import PRODUCTS, TENSORFLOW_OPS, UNKNOWN_OP, Kind
from tf2onnx_ctpad_handlers.freezing import graph_defs, random_seeds
from tf2onnx_ctpad_handlers.freezing.graph_defs import data_inputs
from tf2onnx_ctpad_handlers.freezing.loaders import FrozenGraph
from tf2onnx_ctpad_handlers.kernel_quirks import quirks_in

# These errors are a kernel's own limits. After any other, XLA would accept an input that TensorFlow rejects.
_KERNEL_LIMITS = re.compile(r"(?i)support|implement|no (op)?kernel|no registered|find device|depth|channels")
_SMALL_INTEGERS = (tf.uint8, tf.int8, tf.uint16, tf.int16)
_SHAPE_OPS = ("Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike")


def cpu_session(graph: Any) -> Any:
    config = tf.compat.v1.ConfigProto(device_count={"GPU": 0}, allow_soft_placement=True)
    return tf.compat.v1.Session(graph=graph, config=config)


def _plain_or_xla(plain: Callable[[], Any], compiled: Callable[[], Any], prefers_xla: bool) -> list[Array]:
    """Run `plain`, or XLA if the CPU kernels refuse, as they do dilation, groups and channels first in various ways."""
    with tf.device("/cpu:0"):
        try:
            results = plain()
        except tf.errors.OpError as refusal:
            is_missing = isinstance(refusal, tf.errors.UnimplementedError | tf.errors.NotFoundError)
            if not is_missing and not _KERNEL_LIMITS.search(summary(refusal, 2000)):
                raise
            try:
                results = compiled()
            except (tf.errors.OpError, ValueError):
                raise refusal from None
        else:
            if prefers_xla:  # The plain kernels still ran first, since XLA takes some sizes that TensorFlow rejects.
                results = compiled()
    return [np.asarray(result) for result in tf.nest.flatten(results) if result is not None]


def _imported(graph_def: Any) -> Any:
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(graph_def, name="")
    return graph


class _GraphRunner:
    """A GraphDef that is ready to run. Feeds are keyed by tensor name."""

    def __init__(self, graph_def: Any, weights: Feed) -> None:
        self.graph = _imported(graph_def)
        self._graph_def = graph_def
        self._weights = weights
        self._session = cpu_session(self.graph)
        self._prefers_xla = bool(quirks_in(self.graph))

    def fetch(self, names: Sequence[str], feed: Feed) -> list[Array]:
        values = self._weights | feed

        @tf.function(jit_compile=True, autograph=False)  # type: ignore[untyped-decorator]
        def compiled(*arguments: Any) -> Any:
            return tf.import_graph_def(self._graph_def, dict(zip(values, arguments, strict=True)), names, name="")

        return _plain_or_xla(
            lambda: self._session.run(names, values),
            lambda: compiled(*map(tf.constant, values.values())),
            self._prefers_xla,
        )

    def inspector(self, outputs: dict[str, str]) -> Inspector:
        def ops(feed: Feed) -> Trace:
            steps = [
                TracedValue(tensor.name, tensor.op.name, tensor.op.type, tuple(item.name for item in tensor.op.inputs))
                for tensor, _ in _computed_from(self.graph, set(feed))
            ]
            return Trace(steps, outputs)

        def read(names: Sequence[str], feed: Feed) -> dict[str, Array]:
            return dict(zip(names, self.fetch(names, feed), strict=True))

        return Inspector(ops, self._measured_sizes, self._inferred_sizes, read)

    def _measured_sizes(self, feed: Feed) -> dict[str, int]:
        tensors = [tensor for tensor, is_shown in _computed_from(self.graph, set(feed)) if is_shown]
        graph_def = copy.deepcopy(self._graph_def)
        probes = [graph_def.node.add(name=f"ctpad_measured/{number}") for number in range(len(tensors))]
        for node, tensor in zip(probes, tensors, strict=True):
            graph_defs.become(node, "Shape", [tensor.name], T=tensor.dtype.as_datatype_enum)
        found = _GraphRunner(graph_def, self._weights).fetch([f"{node.name}:0" for node in probes], feed)
        shapes = {tensor.name: tuple(map(int, shape)) for tensor, shape in zip(tensors, found, strict=True)}
        shapes |= {name: value.shape for name, value in feed.items()}
        return {
            tensor.name: 0 if _should_be_empty(tensor, shapes) else math.prod(shapes[tensor.name]) for tensor in tensors
        }

    def _inferred_sizes(self, feed: Feed) -> dict[str, int] | None:
        with tf.Graph().as_default() as sized:
            fed = {
                name: tf.compat.v1.placeholder(self.graph.get_tensor_by_name(name).dtype, value.shape, "ctpad_fed")
                for name, value in feed.items()
            }
            try:
                tf.import_graph_def(self._graph_def, fed, name="")
            except ValueError:
                return None
        computed = (tensor for tensor, _ in _computed_from(sized, {tensor.name for tensor in fed.values()}))
        return {tensor.name: tensor.shape.num_elements() for tensor in computed if tensor.shape.is_fully_defined()}


def graph_runnable(frozen: FrozenGraph, graph_def: Any = None) -> Runnable:
    """Run `graph_def`, which has `frozen`'s tensor names and defaults to `frozen`'s own graph."""
    weights = {f"{name}:0": value for name, value in frozen.values.weights.items()} if graph_def is None else {}
    graph_def = frozen.graph_def if graph_def is None else graph_def
    engine = f"TensorFlow {tf.__version__}"
    if cudnn.uses_cudnn(graph_def):
        graph_def, engine = cudnn.written_out(graph_def), f"{engine} with cuDNN's op written out"
    runner = _GraphRunner(graph_def, weights)
    tensors = {frozen.renames.get(name, name): runner.graph.get_tensor_by_name(name) for name in frozen.inputs or ()}
    outputs = {frozen.renames.get(name, name): name for name in frozen.outputs or ()}

    def by_tensor(feed: Feed) -> Feed:
        return {tensors[name].name: value for name, value in feed.items()}

    def run_calls(feeds: Sequence[Feed]) -> list[list[Array]]:
        variables, calls = frozen.values.state_io, []
        state: Feed = {}
        for feed in feeds:
            results = runner.fetch([*outputs.values(), *(item.output for item in variables)], state | by_tensor(feed))
            state = {item.input: value for item, value in zip(variables, results[len(outputs) :], strict=True)}
            calls.append(results[: len(outputs)])
        return calls

    inputs = [
        InputSpec(name, _dtype(tensor), _shape(tensor), optional=tensor.op.type == "PlaceholderWithDefault")
        for name, tensor in tensors.items()
    ]
    fed = {tensor.op.name for tensor in tensors.values()}
    return Runnable(
        engine,
        inputs,
        list(outputs),
        run_calls,
        {name: _traits(graph_def, runner.graph, tensor, fed) for name, tensor in outputs.items()},
        inspector=runner.inspector(outputs).translated({name: name for name in outputs}, by_tensor),
        is_stateful=bool(frozen.values.state_io),
    )


def _should_be_empty(tensor: Any, shapes: dict[str, tuple[int, ...]]) -> bool:
    """Detect a VALID convolution whose window does not fit, where oneDNN returns garbage in the input's shape."""
    op = tensor.op
    if op.type not in ("Conv2D", "Conv3D", "DepthwiseConv2dNative") or op.get_attr("padding") != b"VALID":
        return False
    has_window = (op.inputs[1].shape[:-2].num_elements() or 1) > 1
    return has_window and shapes.get(op.inputs[0].name) == shapes[tensor.name]


def _dtype(tensor: Any) -> np.dtype[Any]:
    return np.dtype(tensor.dtype.as_numpy_dtype)  # type: ignore[no-any-return]


def _shape(tensor: Any) -> tuple[int | None, ...] | None:
    return None if tensor.shape.rank is None else tuple(tensor.shape.as_list())


def _traits(graph_def: Any, graph: Any, tensor: str, fed: set[str]) -> OutputTraits:
    nodes = graph_defs.by_name(graph_def)
    by_value = graph_defs.upstream(nodes, [tensor], lambda node: [] if node.op in _SHAPE_OPS else data_inputs(node))
    used = list(graph_defs.ops_within(graph_def, (nodes[name] for name in graph_defs.upstream(nodes, [tensor]))))
    float16_ops = [node.op for node in used if "T" in node.attr and node.attr["T"].type == tf.float16]
    varying = fed | {item.op.name for item, _ in _computed_from(graph, {f"{name}:0" for name in fed})}
    layers = sum("Conv" in op or "MatMul" in op for op in float16_ops)
    return OutputTraits(
        is_random=any(random_seeds.is_random_op(node.op) for node in used),
        is_quantized=any("Quant" in node.op for node in used),
        narrows=any(node.op == "Cast" and node.attr["DstT"].type in _SMALL_INTEGERS for node in used),
        is_from_values=not fed.isdisjoint(by_value),
        float16_layers=max(layers, bool(float16_ops)),
        ending=ending_of(tensor, partial(_step, graph, varying)),
    )


def _step(graph: Any, varying: set[str], name: str) -> Step | None:
    tensor = graph.get_tensor_by_name(name)
    op = tensor.op
    if not op.inputs:
        return None
    inputs = [item.name for item in op.inputs if item.op.name in varying]
    step = Step(op.type, inputs, _shape(tensor))
    if TENSORFLOW_OPS.get(op.type, UNKNOWN_OP).kind in (*PRODUCTS, Kind.SOFTMAX):
        is_first = "data_format" in op.node_def.attr and op.get_attr("data_format").startswith(b"NC")
        return replace(step, axis=1 if is_first else -1)
    if len(op.inputs) != 2 or len(inputs) != 1:
        return step
    is_first = op.inputs[1].name in inputs
    constant = tf.get_static_value(op.inputs[not is_first])
    if constant is None or not np.issubdtype(np.asarray(constant).dtype, np.number):
        return step
    if op.type == "Transpose":
        return replace(step, perm=list(constant))
    return replace(step, affine=affine(op.type, np.real(constant).item(), is_first)) if np.size(constant) == 1 else step


def _computed_from(graph: Any, inputs: set[str]) -> list[tuple[Any, bool]]:
    """Return the tensors that depend on the values of `inputs`, in execution order, and whether each is fetchable."""
    depths = dict.fromkeys(inputs, 0)  # Inside a TensorFlow 1 branch or loop, a tensor may never be computed.
    found = []
    for node in graph_defs.in_topological_order(graph.as_graph_def()):
        op = graph.get_operation_by_name(node.name)
        known = [depths[tensor.name] for tensor in op.inputs if tensor.name in depths]
        if not known or op.type in _SHAPE_OPS:
            continue
        depth = max(known) + (op.type in ("Switch", "Enter")) - (op.type in ("Merge", "Exit"))
        if op.type == "Merge" and any(tensor.op.type == "Enter" for tensor in op.inputs):
            depth += 1
        for tensor in op.outputs[:1] if op.type.startswith(("FusedBatchNorm", "Merge")) else op.outputs:
            depths[tensor.name] = max(depth, 0)
            found.append(
                (tensor, depth <= 0 and (tensor.dtype.is_floating or tensor.dtype.is_integer or tensor.dtype.is_bool))
            )
    return found


def function_runnable(
    frozen: FrozenGraph, call: Callable[..., Any], eager: Callable[..., Any] | None = None
) -> Runnable:
    """Run `eager`, or else `call`, on the inputs in order. Only the trace comes from the frozen graph."""
    runnable = graph_runnable(frozen)
    if cudnn.uses_cudnn(frozen.graph_def) or frozen.values.writes_files:
        return runnable  # The source itself would need a GPU, or would overwrite the user's files.
    compiled = tf.function(call, jit_compile=True, autograph=False)
    prefers_xla = bool(quirks_in(_imported(frozen.graph_def))) and not frozen.values.state

    def run(feed: Feed) -> list[Array]:
        with tf.device("/cpu:0"):
            arguments = [tf.constant(feed[item.name]) for item in runnable.inputs]
        return _plain_or_xla(lambda: (eager or call)(*arguments), lambda: compiled(*arguments), prefers_xla)

    def run_calls(feeds: Sequence[Feed]) -> list[list[Array]]:
        """Run the calls, and then restore the variables, which are the user's own."""
        before = [variable.read_value() for variable in frozen.values.assigned]
        try:
            return [run(feed) for feed in feeds]
        finally:
            for variable, value in zip(frozen.values.assigned, before, strict=True):
                variable.assign(value)

    return replace(runnable, run_calls=run_calls, is_stateful=bool(frozen.values.state))
