"""Where we plug into tf2onnx. Every hook passes straight through unless the conversion has our opset."""

from __future__ import annotations

import functools
import inspect
import logging
import threading
from collections.abc import Callable, Iterator
from typing import Any

import tf2onnx.onnx_opset  # noqa: F401  (the domain registered last wins, so stock's must come first)
from onnx import ModelProto
from tf2onnx import graph as tf2onnx_graph
from tf2onnx import handler, tfonnx
from tf2onnx.optimizer import transpose_optimizer

from tf2onnx_ctpad import __version__
from tf2onnx_ctpad.common.constants import DOMAIN, DOMAIN_VERSION
from tf2onnx_ctpad.errors import CtpadError, LayerError, printable, summary
from tf2onnx_ctpad.graph.nodes import all_nodes, is_op, label
from tf2onnx_ctpad.passes.pipeline import RewriteOptions, repair
from tf2onnx_ctpad_handlers import Graph, Node, large_model
from tf2onnx_ctpad_handlers import state as context
from tf2onnx_ctpad_handlers.compatibility import internal, moved, warn_if_untested
from tf2onnx_ctpad_handlers.ops.conv_transpose import ConvTranspose
from tf2onnx_ctpad_handlers.ops.shape_n import ShapeN
from tf2onnx_ctpad_handlers.patches import reading as tf_graph
from tf2onnx_ctpad_handlers.patches.workarounds import numpy_product
from tf2onnx_ctpad_handlers.patterns import bias, tflite
from tf2onnx_ctpad_handlers.patterns.layer_plan import SPATIAL_RANKS, attach_plan
from tf2onnx_ctpad_handlers.patterns.sizes import SymbolicSizes

_logger = logging.getLogger("tf2onnx.ctpad")
_install_lock = threading.Lock()


def install() -> None:
    with _install_lock:
        _install_once()


@functools.cache
def _install_once() -> None:
    hooks: list[tuple[Any, str, tuple[str, ...], Callable[..., Any]]] = [
        (tfonnx, "graphs_from_tf", ("tf_graph", "input_names", "output_names", "shape_override"), _read_tf_graph),
        (tfonnx, "graphs_from_tflite", ("tflite_path",), _remember_tflite_path),
        (tfonnx, "rewrite_biasadd_with_conv2d", ("g", "ops"), _keep_bias_separate),
        (tfonnx, "tensorflow_onnx_mapping", ("g", "ops_mapping", "is_tflite"), _map_nodes),
        (transpose_optimizer.TransposeOptimizer, "post_optimize_action", (), _keep_transposes),
        (tf2onnx_graph.Graph, "make_model", ("external_tensor_storage",), _make_model),
    ]
    originals = [internal(owner, name, *parameters) for owner, name, parameters, _ in hooks]  # all of them, or none
    register = internal(handler, "tf_op", "domain")
    register(list(SPATIAL_RANKS), domain=DOMAIN)(ConvTranspose)
    register("ShapeN", domain=DOMAIN)(ShapeN)
    for (owner, name, _, hook), original in zip(hooks, originals, strict=True):
        setattr(owner, name, _around(original, hook))
    warn_if_untested()


def _around(original: Callable[..., Any], hook: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    return hooked


def _argument(name: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return inspect.signature(function).bind(*args, **kwargs).arguments.get(name)


def _is_active(graph: Graph) -> bool:
    versions = {opset.version for opset in graph.extra_opset or () if opset.domain == DOMAIN}
    if unknown := versions - {DOMAIN_VERSION}:
        raise CtpadError(f"there is no opset {DOMAIN}:{unknown.pop()}. Use {DOMAIN}:{DOMAIN_VERSION}")
    return bool(versions)


# While a model is being read, the graphs do not know their opsets yet. So, outside our own calls, these two hooks only
# leave notes that stock never looks at.


def _read_tf_graph(
    original: Any, graph: Any, inputs: Any, outputs: Any, shapes: Any = None, *args: Any, **kwargs: Any
) -> Any:
    rankless = tf_graph.rankless_inputs(graph) if context.current.get() else {}
    shapes = {name: shape for name, shape in rankless.items() if shape} | (shapes or {})
    try:
        main, others = original(graph, inputs, outputs, shapes, *args, **kwargs)
    except ValueError as error:
        if unknown := sorted(set(rankless) - set(shapes)):
            example = f"--inputs '{unknown[0]}[-1,-1,-1,3]'"
            raise CtpadError(f"input {unknown[0]!r} has an unknown rank. Give its shape, as in {example}") from error
        raise
    main.ctpad_bfloat16_layers = tf_graph.bfloat16_layers(graph)
    return main, others


def _remember_tflite_path(original: Any, tflite_path: str, *args: Any, **kwargs: Any) -> Any:
    main, others = original(tflite_path, *args, **kwargs)
    for graph in (main, *others):
        graph.ctpad_tflite_path = tflite_path
    return main, others


def _keep_bias_separate(original: Any, g: Graph, ops: list[Node]) -> Any:
    with bias.hidden_from_fusion(ops if _is_active(g) else []):
        return original(g, ops)


def _keep_transposes(original: Any, optimizer: Any) -> Any:
    """Stock respells some Transposes as Reshapes, which hides them from us and can use stale shapes."""
    root = optimizer._g
    while root.parent_graph:
        root = root.parent_graph
    if _is_active(root) and any(node.type == "ConvTranspose" for graph in _graphs(root) for node in graph.get_nodes()):
        return None
    return original(optimizer)


def _map_nodes(original: Any, g: Graph, ops_mapping: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
    if not _is_active(g):
        return original(g, ops_mapping, *args, **kwargs)
    if _argument("is_tflite", original, g, ops_mapping, *args, **kwargs):
        tflite.prepare(g)
    else:
        _plan_layers(g, ops_mapping)
    conversion = context.current.get()
    strict = conversion is not None and not conversion.continue_on_error
    if strict:
        ops_mapping = {op: (_naming_failures(function), options) for op, (function, options) in ops_mapping.items()}
    result = original(g, ops_mapping, *args, **kwargs)
    # tf2onnx's Python API drops these errors, and returns a model with the node half converted.
    for error in result[2]:
        if strict or isinstance(error, LayerError):
            raise error
    return result


def _naming_failures(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def convert_node(ctx: Graph, node: Node, **kwargs: Any) -> Any:
        name, op_type = node.name, node.type
        try:
            return function(ctx, node, **kwargs)
        except CtpadError:
            raise
        except Exception as error:
            raise LayerError(name, f"tf2onnx cannot convert this {op_type}: {summary(error)}") from error

    return convert_node


def _graphs(graph: Graph) -> Iterator[Graph]:
    yield graph
    for bodies in graph.contained_graphs.values():
        for body in bodies.values():
            yield from _graphs(body)


def _plan_layers(root: Graph, ops_mapping: dict[str, Any]) -> None:
    """Plan subgraphs now as well: by their turn, the nodes that they read from `root` are no longer TensorFlow's."""
    planned = False
    for graph in _graphs(root):
        sizes = SymbolicSizes(graph)
        for node in list(graph.get_nodes()):
            if node.type not in SPATIAL_RANKS or hasattr(node, "ctpad_plan"):
                continue
            module = ops_mapping[node.type][0].__module__ if node.type in ops_mapping else "tf2onnx.onnx_opset"
            if module.startswith("tf2onnx.onnx_opset"):
                raise moved(f"it does not choose our handler for {node.type}")
            if module != ConvTranspose.__module__:
                continue  # the user brought a handler of their own
            if node.name in getattr(root, "ctpad_bfloat16_layers", ()):
                raise LayerError(node.name, "onnxruntime has no bfloat16 ConvTranspose: use float16 or float32")
            attach_plan(graph, node, sizes)
            planned = True
    if planned:
        for graph in _graphs(root):
            bias.broadcast_computed_biases(graph)
        root.delete_unused_nodes(root.outputs)  # dead shape arithmetic could still fail to convert
        tfonnx.topological_sort(root, True)  # deleting loses the order that the handlers count on


def _make_model(original: Any, graph: Graph, *args: Any, **kwargs: Any) -> Any:
    if not _is_active(graph):
        return original(graph, *args, **kwargs)
    storage = _argument("external_tensor_storage", original, graph, *args, **kwargs)
    with numpy_product():
        model: ModelProto = original(graph, *args, **kwargs)
    for node in all_nodes(model):
        if is_op(node, *SPATIAL_RANKS):
            raise LayerError(label(node), "tf2onnx left it unconverted: its log has the reason")
    conversion = context.current.get() or context.Conversion()
    options = RewriteOptions(conversion.strategy, fold=True, converting=True)
    conversion.outcomes = repair(model, options, large_model.reader(storage))
    if storage is not None:
        large_model.update_storage(model, storage)
    _logger.info("tf2onnx-ctpad %s converted %d transposed convolution(s)", __version__, len(conversion.outcomes))
    for outcome in conversion.outcomes:
        _logger.info("%s", printable(f"  {outcome.name}: pads {outcome.pads or 'at run time'}, {outcome.action}"))
    return model
