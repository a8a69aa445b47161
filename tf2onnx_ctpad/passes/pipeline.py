"""The passes behind `convert` and `fix`, in order."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from onnx import ModelProto, numpy_helper

from tf2onnx_ctpad.conv_transpose import kernel_op
from tf2onnx_ctpad.conv_transpose.layer import validate
from tf2onnx_ctpad.conv_transpose.outcome import LayerOutcome
from tf2onnx_ctpad.graph.build import MakeTensor
from tf2onnx_ctpad.graph.editor import ModelEditor
from tf2onnx_ctpad.graph.scope import ReadExternal, Scope
from tf2onnx_ctpad.passes import (
    constant_folding,
    cuda_faults,
    dense_layout,
    device_placement,
    fold,
    layers,
    layout,
    pads,
    quantized_layout,
    scale_shift,
    stored_shapes,
)
from tf2onnx_ctpad.passes.job import Goal, Job, RewriteOptions


@dataclass(frozen=True)
class Pass:
    run: Callable[[Scope, Job], None]  # it queues edits on the main graph's scope, or on those inside it
    goals: Goal
    until_settled: bool = False  # it runs again for as long as it edits


ALWAYS = Goal.FIX | Goal.FIX_AND_FOLD | Goal.CONVERT

PASSES = [
    Pass(constant_folding.tidy, Goal.CONVERT, until_settled=True),
    Pass(layout.cancel_transposes, Goal.CONVERT),
    Pass(quantized_layout.transpose_before_dequantizing, Goal.CONVERT),
    Pass(constant_folding.tidy, Goal.CONVERT),
    Pass(pads.fold_pads_into_convolutions, Goal.CONVERT),
    Pass(dense_layout.absorb_transposes, Goal.CONVERT),
    Pass(fold.fold_into_forward_convolutions, Goal.CONVERT),
    Pass(layers.spell_out_pads, ALWAYS, until_settled=True),
    Pass(layers.drop_zero_biases_of_our_op, ALWAYS),
    Pass(fold.fold_into_layers, Goal.CONVERT | Goal.FIX_AND_FOLD),
    Pass(scale_shift.merge_scales_and_shifts, Goal.CONVERT),
    Pass(layers.resolve_run_time_windows, ALWAYS),
    Pass(stored_shapes.correct_stored_shapes, ALWAYS),
    Pass(layers.choose_matmul_for_float64, Goal.CONVERT),
    Pass(layers.apply_strategy, ALWAYS),
    Pass(layers.apply_strategy_inside_extensions, ALWAYS),
    Pass(cuda_faults.replace_faulty_nodes, ALWAYS, until_settled=True),
    Pass(device_placement.keep_data_on_the_gpu, Goal.CONVERT),
]


def run_passes(
    model: ModelProto,
    options: RewriteOptions,
    read_external: ReadExternal | None = None,
    make_tensor: MakeTensor = numpy_helper.from_array,
) -> list[LayerOutcome]:
    """Rewrite `model` in place."""
    validate(model)
    editor = ModelEditor(model, read_external, make_tensor)
    job = Job(options)
    for step in PASSES:
        while options.goal in step.goals:
            step.run(editor.root, job)
            if not (editor.commit() and step.until_settled):
                break
    kernel_op.update_imports(model)
    return job.outcomes
