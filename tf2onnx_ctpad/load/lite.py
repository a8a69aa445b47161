"""TFLite models, run by TFLite's own interpreter."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from tf2onnx_ctpad.errors import CtpadError
from tf2onnx_ctpad.ir.nodes import Array
from tf2onnx_ctpad.load.opened import OpenedSource
from tf2onnx_ctpad.load.spec import SourceFile
from tf2onnx_ctpad.runtime.endings import Ending, Step, affine, ending_of
from tf2onnx_ctpad.runtime.runnable import Feed, InputSpec, Inspector, OutputTraits, Runnable, Trace, TracedValue
from tf2onnx_ctpad_handlers.freezing.loaders import (
    FrozenGraph,
    match_input,
    spellings_of,
    tflite_custom_ops,
    tflite_links,
    tflite_tensor_names,
)
from tf2onnx_ctpad_handlers.freezing.side_effects import writes_files

_KERNEL_SETS = tf.lite.experimental.OpResolverType
_MOST_KEPT_ELEMENTS = 1 << 28
_LAST_AXIS = (  # These have their channels or classes there.
    *("CONV_2D", "CONV_3D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "CONV_3D_TRANSPOSE", "FULLY_CONNECTED"),
    *("BATCH_MATMUL", "SOFTMAX", "LOG_SOFTMAX"),
)


def open_tflite(source: SourceFile) -> OpenedSource:
    real, others = tflite_tensor_names(str(source.path))
    spellings = {name: spellings_of(name) for name in real}
    named = [name if name in others else match_input(name, spellings) for name in source.options.inputs or ()]
    is_cut = not set(named) <= set(real)
    inputs = named if is_cut or len(named) == len(real) else real
    frozen = FrozenGraph(
        source.path.stem, None, inputs, source.options.outputs, arguments={"tflite_path": str(source.path)}
    )
    return OpenedSource(frozen, lambda: _runnable(source, inputs))


def _runnable(source: SourceFile, given: list[str], kernels: Any = _KERNEL_SETS.AUTO) -> Runnable:
    content = source.path.read_bytes()
    probe = tf.lite.Interpreter(model_content=content)
    details = {item["name"]: item for item in probe.get_tensor_details()}
    inputs = {item["name"]: item for item in probe.get_input_details()}
    own_outputs = [item["name"] for item in probe.get_output_details()]
    if unknown := set(given) - set(inputs) or set(source.options.outputs or ()) - set(details):
        raise CtpadError(f"TFLite cannot run {source.path} from or to {', '.join(sorted(unknown))}")

    links = tflite_links(str(source.path))

    if writers := [name for name in tflite_custom_ops(content) if writes_files(name.removeprefix("Flex"))]:
        raise CtpadError(f"{source.path} is not run, since its {writers[0]} can write a file")
    if custom := tflite_custom_ops(content):
        _require_kernels(source, content, custom)

    def invoked(feeds: Sequence[Feed], kernels: Any, keeps_all: bool = False) -> Iterator[Any]:
        interpreter = tf.lite.Interpreter(
            model_content=content, experimental_preserve_all_tensors=keeps_all, experimental_op_resolver_type=kernels
        )
        for feed in feeds:
            for name, value in feed.items():
                interpreter.resize_tensor_input(inputs[name]["index"], value.shape)
            interpreter.allocate_tensors()
            for name, value in feed.items():
                interpreter.set_tensor(inputs[name]["index"], value)
            interpreter.invoke()
            yield interpreter

    def fetch(names: Sequence[str], feeds: Sequence[Feed]) -> list[list[Array]]:
        runs = invoked(feeds, kernels, keeps_all=bool(set(names) - set(own_outputs)))
        return [[interpreter.get_tensor(details[name]["index"]) for name in names] for interpreter in runs]

    def ops(feed: Feed) -> Trace:
        varying = set(feed)
        steps = []
        for op, reads, (result, *others) in links:
            if op != "SHAPE" and not varying.isdisjoint(reads):
                varying.update([result, *others])
                steps.append(TracedValue(result, result, op, tuple(reads)))
        return Trace(steps, {name: name for name in outputs})

    def measured_sizes(feed: Feed) -> dict[str, int]:
        interpreter = next(invoked([feed], _KERNEL_SETS.BUILTIN_WITHOUT_DEFAULT_DELEGATES))  # A delegate hides sizes.
        shapes = {item["name"]: item["shape"] for item in interpreter.get_tensor_details()}
        return {item.tensor: math.prod(map(int, shapes[item.tensor])) for item in ops(feed).values}

    def read(names: Sequence[str], feed: Feed) -> dict[str, Array]:
        if sum(measured_sizes(feed).values()) > _MOST_KEPT_ELEMENTS:
            raise CtpadError("TFLite shows an inner tensor only by keeping all, which is too much memory at this size")
        return {name: _real(details[name], value) for name, value in zip(names, fetch(names, [feed])[0], strict=True)}

    described = [InputSpec(name, np.dtype(item["dtype"]), _shape(item)) for name, item in inputs.items()]
    outputs = source.options.outputs or own_outputs
    op_types = {op for op, _, _ in links}

    traits = OutputTraits(
        is_random=not op_types.isdisjoint(("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL", "MULTINOMIAL")),
        is_quantized=any(item["quantization_parameters"]["scales"].size for item in details.values()),
    )
    return Runnable(
        f"TFLite {tf.__version__}",
        described,
        outputs,
        lambda feeds: fetch(outputs, feeds),
        {name: replace(traits, ending=own) for name, own in _endings(probe, links, outputs).items()},
        is_stateful="READ_VARIABLE" in op_types,
        inspector=Inspector(ops, measured_sizes, read=read),
        with_other_kernels=lambda: _runnable(source, given, _KERNEL_SETS.BUILTIN_REF),
    )


def _require_kernels(source: SourceFile, content: bytes, custom: list[str]) -> None:
    """Only some builds of TensorFlow have the kernels for Flex ops, and the interpreter tells that as it runs."""
    try:
        interpreter = tf.lite.Interpreter(model_content=content)
        interpreter.allocate_tensors()
        interpreter.invoke()
    except RuntimeError as error:
        if re.search("Select TensorFlow op|unresolved custom op", str(error)):
            raise CtpadError(
                f"this TensorFlow's TFLite interpreter has no {', '.join(custom)}, so it cannot run {source.path}. "
                "Only the model that it was made from can serve as a reference"
            ) from error


def _endings(probe: Any, links: Sequence[Any], outputs: Sequence[str]) -> dict[str, Ending]:
    details = {item["name"]: item for item in probe.get_tensor_details()}
    inputs = {item["name"] for item in probe.get_input_details()}
    makers = {name: (op, reads) for op, reads, results in links for name in results}

    def step(name: str) -> Step | None:
        if name not in makers:
            return None
        op, reads = makers[name]
        shape = _shape(details[name]) or None  # The file stores no shape where it does not know the rank.
        found = Step(
            op, [item for item in reads if item in makers or item in inputs], shape, -1 if op in _LAST_AXIS else None
        )
        if len(reads) != 2 or len(found.inputs) != 1 or op not in ("TRANSPOSE", "ADD", "SUB", "MUL", "DIV"):
            return found
        is_first = reads[1] in found.inputs
        constant = _real(details[reads[not is_first]], probe.get_tensor(details[reads[not is_first]]["index"]))
        if op == "TRANSPOSE":
            return replace(found, perm=constant.tolist())
        return replace(found, affine=affine(op, constant.item(), is_first)) if constant.size == 1 else found

    def ending(name: str) -> Ending:
        scale, zero = details[name]["quantization"]
        return replace(ending_of(name, step), quantization=(scale, zero) if scale else None)

    return {name: ending(name) for name in outputs}


def _shape(detail: dict[str, Any]) -> tuple[int | None, ...]:
    return tuple(int(size) if size >= 0 else None for size in detail["shape_signature"])


def _real(detail: dict[str, Any], value: Array) -> Array:
    scale, zero = detail["quantization"]
    return (value.astype(np.float32) - zero) * np.float32(scale) if scale else value
